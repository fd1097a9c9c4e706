"""What a later call in one process costs, with and without `keep_warm`."""

import time
from functools import partial
from statistics import median

import torch

import hogwild
from benchmarks.measuring import fresh, heading, row


def two_steps(keep_warm):
    data = torch.randn(128, 4), torch.randn(128, 1)
    hogwild.train(torch.nn.Linear(4, 1), data, torch.nn.MSELoss(), workers=2, progress=False, keep_warm=keep_warm)


def first_answer():
    """It uses the process that `train` has kept."""
    with hogwild.Pool(workers=2) as pool:
        pool.map(torch.neg, list(torch.randn(2, 4)))


def later_calls(keep_warm, repeats):
    medians = []
    for call in (partial(two_steps, keep_warm), first_answer):
        call()
        seconds = []
        for _ in range(repeats):
            started = time.monotonic()
            call()
            seconds.append(time.monotonic() - started)
        medians.append(median(seconds))
    return medians


def run(data, repeats):
    heading("a later call in one process", "`train` of two steps, seconds", "`Pool` to its first answer")
    for keep_warm in (False, True):
        row(f"`keep_warm={keep_warm}`", *(f"{seconds:.2f}" for seconds in fresh(later_calls, keep_warm, repeats)))
