"""`hogwild.jit` and an own `step`, in CPU time on one core, and a whole script against its twin in JAX."""

import itertools
import time
import warnings
from functools import partial
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F

import hogwild
from benchmarks import baselines, workloads
from benchmarks.measuring import heading, in_turns, python, ratio, row

SCRIPT_STEPS = 45_000


def readme_mlp():
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))


def readme_data():
    inputs = torch.randn(19_200, 16)
    return inputs, inputs[:, :4].argmax(1)


def loop(decorate, optimizer_class, also=lambda: None):
    """A contender, which gives the seconds of a step with clipping and a scheduler."""
    model = readme_mlp()
    optimizer = optimizer_class(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)
    batches = list(zip(*(column.split(64) for column in readme_data()), strict=True))

    @decorate
    def step(inputs, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        also()
        return loss

    def seconds(turn):
        started = time.process_time()
        for batch in batches:
            step(*batch).item()
        return (time.process_time() - started) / len(batches)

    seconds(0)
    seconds(0)
    return seconds


def own_step(model, batch, optimizer):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss


def in_train(turn, **options):
    started = time.process_time()
    hogwild.train(readme_mlp, readme_data(), steps=40_000, workers=0, progress=False, **options)
    return (time.process_time() - started) / 40_000


def script():
    """The twin of `peers.with_jax`."""
    job = workloads.small_mlp()
    model = job["model"]()
    optimizer = torch.optim.Adam(model.parameters())
    step = hogwild.jit(lambda batch: own_step(model, batch, optimizer))
    for batch in itertools.islice(baselines.batches(job["data"], 64), SCRIPT_STEPS):
        step(batch)


def run(data, repeats):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", hogwild.SlowStepWarning)
    heading("work", "against", "our time", "times as fast")
    cases = {
        "the README's MLP under `jit`, with SGD": [torch.optim.SGD],
        "the same with Adam": [torch.optim.Adam],
        "the same with a call that cannot be replayed": [torch.optim.SGD, lambda: time.time()],
    }
    for title, settings in cases.items():
        seconds = in_turns({"ours": loop(hogwild.jit, *settings), "loop": loop(lambda step: step, *settings)}, 21)
        row(title, "a plain loop", f"{1e6 * median(seconds['ours']):.0f} µs", ratio(seconds["loop"], seconds["ours"]))
    sides = {"step": partial(in_train, step=own_step), "loss": partial(in_train, loss=nn.CrossEntropyLoss())}
    seconds = in_turns(sides, 2 * repeats - 1)
    microseconds = f"{1e6 * median(seconds['step']):.0f} µs"
    row("an own `step` in `train`", "the same as `loss`", microseconds, ratio(seconds["loss"], seconds["step"]))
    torch.set_num_threads(threads)
    scripts = {
        "ours": lambda turn: python("-c", "from benchmarks.jitted import script; script()")[0],
        "JAX": lambda turn: python("-m", "benchmarks.peers", "jax", SCRIPT_STEPS)[0],
    }
    seconds = in_turns(scripts, repeats)
    title = f"a whole script of {SCRIPT_STEPS:,} steps"
    row(title, "its twin in JAX", f"{median(seconds['ours']):.1f} s", ratio(seconds["JAX"], seconds["ours"]))
