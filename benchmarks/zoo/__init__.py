"""28 jobs as other people write them, against a plain loop on one core. Each has a process of its own."""

import importlib
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean, median

import numpy as np
import torch

import hogwild
from benchmarks.measuring import heading, row
from benchmarks.zoo import images, packaged, sequences, vectors
from benchmarks.zoo.job import Loop, seeded

JOBS = {build.__name__: build for group in (packaged, sequences, images, vectors) for build in group.JOBS}
ROUNDS = 7
TIMED_ROUNDS = 3
ROUND_SECONDS = 0.8
"""Of the plain loop. Batches of many shapes get four times as long, since they take longer to settle."""


def in_rounds(job, side, steps, rounds, after_round=lambda: None):
    """Each round's mean loss, and the share of the steps that were replayed."""
    losses = []

    def is_done(loss):
        losses.append(loss)
        after_round()
        return len(losses) == rounds

    if side in ("loop", "jit"):
        loop = Loop(job, hogwild.jit if side == "jit" else None)
        while not is_done(loop.advance(steps)):
            pass
        return np.array(losses), getattr(loop.step, "replayed_share", 0.0)
    result = hogwild.train(
        **vars(job),
        drop_last=True,
        workers=0,
        seed=0,
        progress=False,
        tune=side == "train",
        steps=10**6,
        eval_every=f"{steps} steps",
        callback=lambda evaluation: is_done(evaluation.train["loss"]),
    )
    return np.array(losses[:rounds]), result.replayed_share


def is_right(build, data, side):
    """Whether 50 steps stay as near the eager ones as a change in the weights' last digits does, times ten."""
    eager_side = "loop" if side == "jit" else "eager train"
    found, _ = in_rounds(seeded(build, data), side, 5, 10)
    eager, _ = in_rounds(seeded(build, data), eager_side, 5, 10)
    shifted, _ = in_rounds(seeded(build, data, 3e-6), eager_side, 5, 10)
    return bool(abs(found - eager).max() <= 1e-3 * abs(eager).mean() + 10 * abs(shifted - eager).max())


def measure(name, data, side, threads):
    """CPU time on one thread, and otherwise the clock's. The two sides take turns."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    clock = time.process_time if threads == 1 else time.monotonic
    build = JOBS[name]
    job = seeded(build, data)
    plain = Loop(job)

    def plain_seconds(steps):
        plain.advance(1)  # its memory has left the caches
        started = clock()
        plain.advance(steps)
        return (clock() - started) / steps

    plain.advance(2)
    steps = max(12, int(ROUND_SECONDS * (4 if job.collate else 1) / plain_seconds(5)))
    ours, theirs = [], []
    job = seeded(build, data)
    started = clock()

    def take_turn():
        nonlocal started
        ours.append((clock() - started) / steps)
        theirs.append(plain_seconds(max(3, steps // 5)))
        started = clock()

    _, share = in_rounds(job, side, steps, ROUNDS, take_turn)
    return {
        "ratio": median(np.divide(theirs, ours)[-TIMED_ROUNDS:]),
        "share": share,
        "first cost": max(0.0, steps * (ours[0] + ours[1] - 2 * median(ours[-TIMED_ROUNDS:]))),
        "is right": is_right(build, data, side),
    }


def table(data, side="train", threads=1, names=()):
    importlib.import_module("torch._dynamo")  # a plain optimizer imports it, so each process would
    heading("job", "times a plain loop", "replayed", "first cost, seconds")
    results = {}
    for name in names or JOBS:
        # In a forked process the kernels could not share torch's threads.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork" if threads == 1 else "spawn")) as process:
            result = results[name] = process.submit(measure, name, data, side, threads).result()
        cells = f"{result['ratio']:.2f}", f"{result['share']:.0%}", f"{result['first cost']:.1f}"
        row(f"`{name}`" + ("" if result["is right"] else " is WRONG"), *cells)
    print(f"\nThe geometric mean is {geometric_mean(result['ratio'] for result in results.values()):.2f}.")
    return results


def run(data, repeats):
    table(data)
