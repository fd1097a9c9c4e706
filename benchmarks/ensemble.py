"""Independent mode against training the members in turn."""

import importlib.util
import itertools
import time
from statistics import harmonic_mean

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hogwild
from benchmarks import baselines, workloads
from benchmarks.measuring import faster, fresh, heading, in_turns, rates_table, ratio, row


def sweep(data, kind):
    """The job, and the learning rate of each member."""
    if kind == "cnn":
        return workloads.cnn(data), [0.01] * 4
    job = workloads.small_mlp() if kind == "small" else workloads.mlp(data)

    def with_dropout():
        layers = [[each, nn.Dropout(0.1)] if isinstance(each, nn.ReLU) else [each] for each in job["model"]()]
        return nn.Sequential(*itertools.chain(*layers))

    return {**job, "model": with_dropout}, torch.logspace(-3.5, -2, 32).tolist() if kind == "small" else [1e-3] * 16


def optimizer_at(job, rate):
    def build(params):
        optimizer = job["optimizer"](params)
        optimizer.param_groups[0]["lr"] = rate
        return optimizer

    return build


def in_turn(job, rates, steps, threads):
    return harmonic_mean(baselines.job_loop(job, steps, threads, 0, optimizer_at(job, rate))[0] for rate in rates)


def joblib_rate(data, kind, steps):
    """Each process's own loops are timed, so neither starting nor sending the data counts."""
    import joblib

    return sum(joblib.Parallel(2)(joblib.delayed(half_in_turn)(data, kind, steps, half) for half in range(2)))


def half_in_turn(data, kind, steps, half):
    job, rates = sweep(data, kind)
    return in_turn(job, rates[half::2], steps, 1)


def torchensemble_rate(data, kind, steps):
    """Its second fit is timed, so that its processes have started. All its members have one learning rate."""
    from torchensemble import VotingClassifier

    job, rates = sweep(data, kind)
    ensemble = VotingClassifier(estimator=job["model"](), n_estimators=len(rates), cuda=False, n_jobs=2)
    ensemble.set_criterion(job["loss"])
    ensemble.set_optimizer("SGD", lr=0.01, momentum=0.5) if kind == "cnn" else ensemble.set_optimizer("Adam")
    for count in (64, 64 * steps):
        loader = DataLoader(TensorDataset(*(column[:count].clone() for column in job["data"])), 64, shuffle=True)
        started = time.monotonic()
        ensemble.fit(loader, epochs=1, log_interval=10**9, save_model=False)
    return len(rates) * 64 * steps / (time.monotonic() - started)


def on_gpu(job, repeats):
    def loop(turn):
        data, model = [column.cuda() for column in job["data"]], job["model"]().cuda()
        stream = ([column[rows] for column in data] for rows in torch.randperm(len(data[0]), device="cuda").split(64))
        return baselines.plain_loop(model, torch.optim.Adam(model.parameters()), job["loss"], stream, 900, 1)

    def ours(turn):
        return 64 * workloads.rate(job, mode="independent", members=64, workers=None, device="cuda", epochs=5)

    rates_table(in_turns({"hogwild, 64 MLPs on a GPU": ours, "in turn": loop}, repeats), "hogwild, 64 MLPs on a GPU")


def compare(name, data, kind, steps, epochs, repeats):
    job, rates = sweep(data, kind)

    def ours(seed):
        def optimizer(params):
            return optimizer_at(job, rates[hogwild.current_worker().member])(params)

        options = {"mode": "independent", "members": len(rates), "epochs": epochs}
        return len(rates) * workloads.rate(job, optimizer=optimizer, seed=seed, **options)

    contenders = {
        "loop 1": lambda turn: in_turn(job, rates, steps, 1),
        "default": ours,
        "loop 2": lambda turn: in_turn(job, rates, steps, 2),
        "joblib": lambda turn: joblib_rate(data, kind, 2 * steps),
    }
    if importlib.util.find_spec("torchensemble"):
        contenders["torchensemble"] = lambda turn: fresh(torchensemble_rate, data, kind, 2 * steps)
    found = in_turns(contenders, repeats)
    loop, columns = faster(found["loop 1"], found["loop 2"]), ("default", "joblib", "torchensemble")
    row(name, *(ratio(found[own], loop) if own in found else "" for own in columns))


def run(data, repeats):
    heading("times a plain loop", "default", "joblib", "torchensemble")
    compare("32 MLPs of 20-64-64-2", data, "small", 60, 8, repeats)
    compare("16 MLPs of 784-128-64-10", data, "mlp", 60, 3, repeats)
    compare("4 MNIST CNNs", data, "cnn", 70, 1, repeats)
    if torch.cuda.is_available():
        on_gpu(workloads.mlp(data), repeats)
