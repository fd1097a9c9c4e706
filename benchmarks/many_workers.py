"""Accuracy on a big machine. A sleep before each update gives real processes the staleness of as many cores."""

import time
from statistics import mean
from unittest import mock

import torch

import hogwild
from benchmarks import workloads
from benchmarks.measuring import heading, row
from hogwild.driver.run import Run
from hogwild.worker.step import EagerStep

CORES = 64
EPOCHS = (1, 4, 20)
COUNTS = (16, 64)
OPTIMIZERS = {
    "SGD 0.02, momentum 0.9": lambda params: torch.optim.SGD(params, 0.02, 0.9),
    "Adam": torch.optim.Adam,
    "`hogwild.optim.Adam`": hogwild.optim.Adam,
}


def emulated(job, build, step_seconds=0.0005, **options):
    """The trained model, and how many workers it had. `step_seconds` must be more than a step really takes."""

    def optimizer(params):
        finish = EagerStep.finish
        delay = step_seconds * hogwild.current_worker().count
        EagerStep.finish = lambda *arguments: time.sleep(delay) or finish(*arguments)
        return build(params)

    big_machine = mock.patch("hogwild.distributed.cluster.available_cpus", lambda: CORES)
    with big_machine, mock.patch.object(Run, "summarize", autospec=True) as summarize:
        result = workloads.train(job, optimizer=optimizer, **{"workers": None, **options})
    return result.model, summarize.call_args.args[0].plan.processes


def accuracy(job, model):
    return 100 * workloads.score(job, model)["accuracy"]


def serial(job, build, **options):
    return workloads.train(job, optimizer=build, workers=0, **options).model


def by_default(name, job, build, epochs, seeds, step_seconds=0.0005):
    alone = [accuracy(job, serial(job, build, epochs=epochs, seed=seed)) for seed in seeds]
    runs = [emulated(job, build, step_seconds, epochs=epochs, seed=seed) for seed in seeds]
    together = [accuracy(job, model) for model, _ in runs]
    row(name, epochs, runs[0][1], f"{mean(alone):.1f}", f"{mean(together):.1f}", f"{min(together):.1f}")


def defaults(data, repeats):
    heading("", "epochs", "workers chosen", "serial", "hogwild", "worst seed")
    for name, build in OPTIMIZERS.items():
        for epochs in EPOCHS:
            by_default(f"MLP, {name}", workloads.mlp(data), build, epochs, range(repeats if epochs < 20 else 1))
    cnn = workloads.cnn(data)
    for epochs in EPOCHS:
        by_default("the example's CNN", cnn, cnn["optimizer"], epochs, [0], 0.001)


def ratings(data):
    job = workloads.example("ratings", data)
    model, workers = emulated(job, job["optimizer"], 0.002, epochs=job["epochs"], seed=0)
    alone, together = (
        workloads.score(job, own)["rmse"]
        for own in (serial(job, job["optimizer"], epochs=job["epochs"], seed=0), model)
    )
    print(f"\nThe ratings example has an RMSE of {together:.3f} with {workers} workers, and {alone:.3f} with one.")


def with_count(job, build, workers, stabilize):
    try:
        return accuracy(job, emulated(job, build, workers=workers, stabilize=stabilize, epochs=4, seed=0)[0])
    except hogwild.WorkerError as error:
        if "FloatingPointError" not in str(error):
            raise
        return 10.0  # it diverged to NaN, which is no better than chance


def given_counts(data):
    heading("4 epochs", "workers", "`stabilize=False`", "with the correction")
    for name in list(OPTIMIZERS)[:2]:
        for workers in COUNTS:
            scores = (with_count(workloads.mlp(data), OPTIMIZERS[name], workers, on) for on in (False, True))
            row(f"MLP, {name}", workers, *(f"{score:.1f}" for score in scores))


def run(data, repeats):
    defaults(data, repeats)
    ratings(data)
    given_counts(data)
