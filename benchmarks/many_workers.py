"""Quality on big machines. A sleep before each update gives real processes the staleness of as many cores."""

import functools
import math
import time
from statistics import mean
from unittest import mock

import torch

import hogwild
from benchmarks import staleness_jobs, workloads
from benchmarks.measuring import heading, row
from hogwild.runtime.process.launcher import fork_server
from hogwild.worker.step import LossStep

CORES = (2, 4, 8, 16, 64)
GIVEN = (16, 64)
SLEEP_SECONDS = 0.001


def emulated(job, build, cores, **options):
    """The speed-ups change no result, and are off because all workers would have to generate code on the real cores."""

    def optimizer(params):
        finish = LossStep.finish
        LossStep.finish = lambda *arguments: time.sleep(SLEEP_SECONDS) or finish(*arguments)
        return build(params)

    options = {"workers": None, "epochs": job["epochs"], "tune": False, **options}
    with mock.patch("hogwild.distributed.cluster.available_cpus", lambda: cores):
        return workloads.train(job, optimizer=optimizer, **options)


def plain(job, build, **options):
    return workloads.train(job, optimizer=build, **{"workers": 0, "epochs": job["epochs"], **options})


def means(job, train, repeats):
    """The score and the number of workers. A run that diverges makes the score NaN."""
    scores, workers = [], []
    for seed in range(repeats):
        try:
            result = train(seed=seed)
        except (FloatingPointError, hogwild.WorkerError) as error:
            if "was not applied" not in str(error):
                raise
            return math.nan, math.nan
        [score] = [value for name, value in workloads.score(job, result.model).items() if name != "loss"]
        scores.append(score)
        workers.append(result.workers)
    return mean(scores), mean(workers)


def compare(name, job, build, repeats, cores=CORES):
    alone, _ = means(job, functools.partial(plain, job, build), repeats)
    cells = [means(job, functools.partial(emulated, job, build, count), repeats) for count in cores]
    row(name, f"{alone:.4f}", *(f"{score:.4f} ({workers:.1f})" for score, workers in cells))


def by_default(data, repeats, cores=CORES, jobs=tuple(staleness_jobs.RATES)):
    heading("error or accuracy (mean workers)", "plain loop", *(f"{count} cores" for count in cores))
    for make in jobs:
        job = make(data)
        for name, rates in staleness_jobs.RATES[make].items():
            for rate in rates:
                build = functools.partial(staleness_jobs.optimizer, make, name, rate)
                compare(f"{make.__name__}, {name} {rate}", job, build, repeats, cores)
        if make is staleness_jobs.ratings:
            compare("ratings, its own optimizer", job, job["optimizer"], repeats, cores)


def long_run(data, repeats):
    heading("accuracy (mean workers)", "plain loop", "16 cores")
    compare("MNIST, Adam, 20 epochs", {**workloads.mlp(data), "epochs": 20}, torch.optim.Adam, repeats, [16])


def given_counts(data):
    job = {**workloads.mlp(data), "epochs": 4}
    heading("4 epochs of MNIST", "workers", "`stabilize=False`", "with the correction")
    for name, rate in (("momentum", 0.02), ("Adam", 0.001)):
        build = functools.partial(staleness_jobs.optimizer, staleness_jobs.mnist, name, rate)
        for workers in GIVEN:
            runs = [
                functools.partial(emulated, job, build, workers, workers=workers, stabilize=on) for on in (False, True)
            ]
            row(f"{name} {rate}", workers, *(f"{means(job, train, 1)[0]:.3f}" for train in runs))


def run(data, repeats):
    with fork_server(1, [__name__]):  # or all workers would import its libraries on the few real cores
        by_default(data, repeats)
        long_run(data, repeats)
        given_counts(data)
