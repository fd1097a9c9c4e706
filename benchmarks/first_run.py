"""Whole processes with default options, each with empty caches, against what else a user could run."""

import tempfile
from statistics import mean, median

import torch

from benchmarks import baselines, workloads
from benchmarks.measuring import column, heading, in_turns, python, ratio, row

CASES = {
    "MLP 20-64-64-2, short": ("small_mlp", 20),
    "MLP 20-64-64-2": ("small_mlp", 90),
    "tabular net": ("tabular_with_embedding", 90),
    "GRU on 25 lengths": ("padded_gru", 60),
}
"""The job, and the seconds for which the plain loop trains it."""


def ours(name, steps):
    job = getattr(workloads, name)()
    print(workloads.score(job, workloads.train(job, steps=steps, workers=None).model)["accuracy"])


def plain(name, steps, threads):
    job = getattr(workloads, name)()
    print(workloads.score(job, baselines.job_loop(job, steps, threads)[1])["accuracy"])


def with_torch_compile(name, steps, threads):
    """Model, loss and optimizer are compiled."""
    job = getattr(workloads, name)()
    model = job["model"]()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step = torch.compile(optimizer.step)
    loss = torch.compile(lambda model, batch: job["loss"](model(batch[0]), batch[1]), dynamic=False)
    baselines.plain_loop(model, optimizer, loss, baselines.batches(job["data"], 64), steps, threads)


def cold(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        seconds, output = python(*arguments, env={"TORCHINDUCTOR_CACHE_DIR": cache})
    return {"seconds": seconds, "accuracy": float(output or "nan")}


def call(function, *arguments):
    return lambda turn: cold("-c", f"from benchmarks.first_run import *; {function.__name__}{arguments}")


def calibrate(name, seconds):
    """The steps that take the plain loop this long, and its faster number of threads."""
    job = getattr(workloads, name)()
    probe = 50 + int(baselines.job_loop(job, 100, 1)[0] / 128)
    contenders = {threads: lambda turn, own=threads: baselines.job_loop(job, probe, own)[0] for threads in (1, 2)}
    rates = {threads: median(own) for threads, own in in_turns(contenders, 3).items()}
    threads = max(rates, key=rates.get)
    return int(round(seconds * rates[threads] / 64, -3)), threads


def compare(title, repeats):
    name, length = CASES[title]
    steps, threads = calibrate(name, length)
    contenders = {"ours": call(ours, name, steps), "plain": call(plain, name, steps, threads)}
    if name == "small_mlp":
        contenders["scikit-learn"] = lambda turn: cold("-m", "benchmarks.peers", "sklearn", steps)
        contenders["JAX"] = lambda turn: cold("-m", "benchmarks.peers", "jax", steps)
    if title.endswith("short"):
        contenders["torch.compile"] = call(with_torch_compile, name, steps, threads)
    results = in_turns(contenders, repeats)
    seconds = {contender: column(runs, "seconds") for contender, runs in results.items()}
    others = ("plain", "torch.compile", "scikit-learn", "JAX")
    row(
        f"{title}, {steps:,} steps",
        f"{median(seconds['ours']):.1f}, {median(seconds['plain']):.1f}",
        *(ratio(seconds[other], seconds["ours"]) if other in seconds else "" for other in others),
        ", ".join(f"{mean(column(results[own], 'accuracy')):.1%}" for own in ("ours", "plain")),
    )


def run(data, repeats):
    times = ("times a plain loop", "`torch.compile`", "scikit-learn", "JAX")
    heading("model", "seconds, and the loop's", *times, "accuracy, and the loop's")
    for title in CASES:
        compare(title, repeats)
