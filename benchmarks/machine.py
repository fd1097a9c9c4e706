"""python -m benchmarks.machine: how three kinds of model scale on this machine. It needs no data and no network."""

import argparse
import functools
import platform
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from torch import nn

import hogwild
from benchmarks import baselines, ensemble, trees, workloads
from benchmarks.measuring import REPOSITORY, fresh, heading, in_turns, ratio, row
from hogwild.runtime.process.cpus import available_cpus
from hogwild.runtime.process.launcher import fork_server
from hogwild.worker import WORKER_MODULES

SECONDS = 2


def dense():
    return {**workloads.small_mlp(), "batch_size": 64}


class Liking(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table = nn.Embedding(rows, 32, sparse=True)
        nn.init.normal_(self.table.weight, std=0.05)

    def forward(self, pairs):
        score = (self.table(pairs[:, 0]) * self.table(pairs[:, 1])).sum(1)
        return torch.stack([-score, score], 1)


def sparse():
    """Whether two of 20,000 hidden vectors point the same way."""
    draws = torch.Generator().manual_seed(0)
    hidden, pairs = torch.randn(20_000, 4, generator=draws), torch.randint(20_000, (1_020_000, 2), generator=draws)
    labels = (hidden[pairs].prod(1).sum(1) > 0).long()
    return {
        "model": lambda: Liking(len(hidden)),
        "data": (pairs[20_000:], labels[20_000:]),
        "loss": nn.CrossEntropyLoss(),
        "optimizer": lambda params: hogwild.optim.RowAdagrad(params, 0.3),
        "evaluate": hogwild.accuracy((pairs[:20_000], labels[:20_000])),
        "batch_size": 512,
    }


def tree():
    """The trees example, on trees in which a phrase's class is the higher of its children's, or one less."""
    draw = random.Random(0)

    def grow(words):
        if words == 1:
            word = draw.randrange(200)
            return word % 5, f"({word % 5} w{word})"
        (left, first), (right, second) = grow(cut := draw.randrange(1, words)), grow(words - cut)
        label = max(0, max(left, right) - (left >= right))
        return label, f"({label} {first} {second})"

    with tempfile.TemporaryDirectory() as folder:
        for name, count in (("train", 4000), ("dev", 1), ("test", 1000)):
            Path(folder, f"{name}.txt").write_text("\n".join(grow(draw.randint(5, 25))[1] for _ in range(count)))
        job = workloads.job_of("trees")(Path(folder))
    return {**job, "evaluate": lambda model: {"accuracy": job["evaluate"](model)["test_accuracy"]}}


MODELS = {"dense": (dense, 4000), "sparse": (sparse, 6000), "tree": (tree, 200)}


def batches_of(job, rank=0, count=1):
    if isinstance(job["data"], tuple):
        return baselines.batches(job["data"], job["batch_size"], 0, rank, count)
    return trees.tree_batches({"data": job["data"][rank::count]})


def with_data_parallel(name, count):
    """Each rank takes whole batches, and all together take as many as the serial loop."""
    job, steps = MODELS[name][0](), MODELS[name][1]
    rate, model = baselines.data_parallel(job, functools.partial(batches_of, job), max(6, steps // count))
    return rate, workloads.score(job, model)["accuracy"]


def compare(name, counts, repeats):
    job, steps = MODELS[name][0](), MODELS[name][1]
    accuracies = []

    def loop(turn):
        model = job["model"]()
        optimizer = job["optimizer"](list(model.parameters()))
        rate = baselines.plain_loop(model, optimizer, job["loss"], batches_of(job), steps, 1)
        accuracies.append(workloads.score(job, model)["accuracy"])
        return rate

    ours = {count: lambda turn, count=count: workloads.rate(job, workers=count, seconds=SECONDS) for count in counts}
    rates = in_turns({"loop": loop, **ours}, repeats)
    heading(f"{name} model, workers", "samples/s", "times the loop", "accuracy")
    row("plain loop", f"{median(rates['loop']):,.0f}", "", f"{median(accuracies):.1%}")
    for count in counts:
        accuracy = workloads.score(job, workloads.train(job, workers=count, steps=steps, seed=0).model)["accuracy"]
        row(count, f"{median(rates[count]):,.0f}", ratio(rates[count], rates["loop"]), f"{accuracy:.1%}")
    if counts[-1] > 1:
        rate, accuracy = fresh(with_data_parallel, name, counts[-1], nodes=counts[-1])
        title = f"DistributedDataParallel, {counts[-1]} processes"
        row(title, f"{rate:,.0f}", f"{rate / median(rates['loop']):.2f}", f"{accuracy:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.machine", description=__doc__)
    parser.add_argument("--workers", type=int, default=available_cpus(), help="the most to try (default: all cores)")
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median (default: 3)")
    options = parser.parse_args()
    counts = sorted({options.workers, *(2**power for power in range(options.workers.bit_length()))})
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {available_cpus()} CPUs")
    print("Accuracy is after as many samples as the plain loop took.")
    from benchmarks import machine  # by name, so that fresh processes find its functions

    with fork_server(1, WORKER_MODULES):
        for kind in MODELS:
            machine.compare(kind, counts, options.repeats)
        if torch.cuda.is_available():
            ensemble.on_gpu(workloads.small_mlp(), options.repeats)
    if torch.cuda.is_available():
        sys.exit(
            subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/test_cuda.py"], cwd=REPOSITORY).returncode
        )
