"""Independent mode against training the members in turn."""

import importlib.util
import sys
import time
from statistics import mean

import cloudpickle
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import baselines, workloads
from benchmarks.measuring import fresh, in_turns, rates_table


def in_turn(job, members, steps, threads):
    rates = [baselines.job_loop(job, steps, threads, seed)[0] for seed in range(members)]
    return members / sum(1 / rate for rate in rates)


def torchensemble_rate(data, kind, members, samples):
    """Its second fit is timed, so that its processes have started."""
    from torchensemble import VotingClassifier

    job = getattr(workloads, kind)(data)
    cloudpickle.register_pickle_by_value(sys.modules["hogwild_job"])  # joblib's workers cannot import a job file
    ensemble = VotingClassifier(estimator=job["model"](), n_estimators=members, cuda=False, n_jobs=2)
    ensemble.set_criterion(job["loss"])
    ensemble.set_optimizer("Adam") if kind == "mlp" else ensemble.set_optimizer("SGD", lr=0.01, momentum=0.5)
    for count in (64, samples):
        loader = DataLoader(TensorDataset(*(column[:count].clone() for column in job["data"])), 64, shuffle=True)
        started = time.monotonic()
        ensemble.fit(loader, epochs=1, log_interval=10**9, save_model=False)
    return members * samples / (time.monotonic() - started)


def on_gpu(job, repeats):
    def loop(turn):
        data, model = [column.cuda() for column in job["data"]], job["model"]().cuda()
        stream = ([column[rows] for column in data] for rows in torch.randperm(len(data[0]), device="cuda").split(64))
        return baselines.plain_loop(model, torch.optim.Adam(model.parameters()), job["loss"], stream, 900, 1)

    def ours(turn):
        return 64 * workloads.rate(job, mode="independent", members=64, workers=None, device="cuda", epochs=5)

    rates_table(in_turns({"hogwild, 64 MLPs on a GPU": ours, "in turn": loop}, repeats), "hogwild, 64 MLPs on a GPU")


def compare(data, kind, members, baseline_steps, repeats):
    job, name, trained = getattr(workloads, kind)(data), f"hogwild, {members} {kind.upper()}s", []

    def ours(turn):
        trained.append(workloads.train(job, mode="independent", members=members, epochs=1, seed=turn))
        return members * trained[-1].samples / trained[-1].seconds

    contenders = {
        "in turn, 1 thread": lambda turn: in_turn(job, members, baseline_steps, 1),
        name: ours,
        "in turn, 2 threads": lambda turn: in_turn(job, members, baseline_steps, 2),
    }
    if importlib.util.find_spec("torchensemble"):
        contenders["torchensemble, n_jobs=2"] = lambda turn: fresh(torchensemble_rate, data, kind, members, 12_800)
    rates_table(in_turns(contenders, repeats), name, "samples/s of all members")
    whole = mean(workloads.score(job, result.model)["accuracy"] for result in trained)
    each = mean(workloads.score(job, member)["accuracy"] for result in trained for member in result.model)
    print(f"\nAfter one epoch the ensemble scores {whole:.2%}, and its mean member {each:.2%}.")


def run(data, repeats):
    compare(data, "mlp", 16, 150, repeats)
    compare(data, "cnn", 4, 70, repeats)
    if torch.cuda.is_available():
        on_gpu(workloads.mlp(data), repeats)
