"""Three models whose time goes into arithmetic, against a plain loop, `torch.compile` and JAX."""

import os
import resource
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import hogwild
from benchmarks.measuring import fresh, heading, in_turns, ratio, row
from benchmarks.zoo import images, sequences
from benchmarks.zoo.job import Job, Loop, seeded
from hogwild.jit.codegen.llvm.arrays import Variable
from hogwild.jit.codegen.llvm.engine import compiler, kernel
from hogwild.jit.codegen.llvm.values import FLOAT, multiply_add

STEPS = 8
SUMS = 12


def lstm(data):
    def loss(model, batch):
        states, _ = model.lstm(batch[0])
        return F.cross_entropy(model.head(states[:, -1]), batch[1])

    model = nn.ModuleDict({"lstm": nn.LSTM(128, 128, batch_first=True), "head": nn.Linear(128, 10)})
    return Job(model, (torch.randn(512, 32, 128), torch.randint(10, (512,))), loss, 32)


MODELS = {
    "GPT": partial(sequences.gpt, layers=4, width=128),
    "CNN": partial(images.example_mnist_cnn, batch_size=64),
    "LSTM": lstm,
}


@kernel
def multiply_adds(code):
    repeats = code.integer()
    factor = code.number(FLOAT).expand(code.lanes(FLOAT))
    sums = [Variable(factor + start) for start in range(SUMS)]
    for _ in code.range(repeats):
        for total in sums:
            total.value = multiply_add(factor, factor, total.value)
    code.finish(sum((total.value for total in sums[1:]), sums[0].value).sum())


def seconds_for_a_flop(turn):
    """At the peak of one core."""
    multiply_adds()(1, 0.0)
    started = time.monotonic()
    multiply_adds()(10**7, 0.0)
    return (time.monotonic() - started) / (2e7 * SUMS * compiler().target.lanes(FLOAT))


def flops_of(job):
    """Of the products in one step. The counter knows neither oneDNN's kernels nor the CPU's fused attention."""
    attention = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    with torch.backends.mkldnn.flags(enabled=False), attention, FlopCounterMode(display=False) as counter:
        Loop(job).advance(1)
    return counter.get_total_flops()


def with_torch_compile(job):
    def optimizer(parameters):
        built = job.optimizer(parameters)
        built.step = torch.compile(built.step)
        return built

    return Loop(replace(job, loss=torch.compile(job.loss, dynamic=False), optimizer=optimizer))


def race(name, data, threads, repeats):
    """Seconds a step, for each round. All sides are held to as many CPUs as threads."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    torch.set_num_threads(threads)
    build = partial(seeded, MODELS[name], Path(data))
    sides = {"loop": Loop(build()).advance, "ours": Loop(build(), partial(hogwild.jit, strict=True)).advance}
    if threads == 1:
        from benchmarks import large_jax

        sides |= {"torch.compile": with_torch_compile(build()).advance, "JAX": large_jax.loop(name, build())}
    sides["ours"](32)  # past its first checks

    def timed(advance, turn):
        advance(3 if turn == 0 else 1)
        started = time.monotonic()
        advance(STEPS)
        return (time.monotonic() - started) / STEPS

    contenders = {side: partial(timed, advance) for side, advance in sides.items()}
    return in_turns({**contenders, "flop": seconds_for_a_flop}, 2 * repeats + 1) | {"flops": flops_of(build())}


def peak_memory(name, data, is_jitted):
    """Of the whole process."""
    torch.set_num_threads(1)
    Loop(seeded(MODELS[name], Path(data)), hogwild.jit if is_jitted else None).advance(36)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run(data, repeats):
    rivals = "times a plain loop", "times `torch.compile`", "times JAX", "on two threads, times a plain loop"
    heading("model", "ms a step", *rivals, "share of the peak", "peak memory, times the loop's")
    for name in MODELS:
        one, two = (fresh(race, name, data, threads, repeats) for threads in (1, 2))
        ratios = [ratio(one[side], one["ours"]) for side in ("loop", "torch.compile", "JAX")]
        share = median(one["flops"] * flop / seconds for flop, seconds in zip(one["flop"], one["ours"], strict=True))
        memory = fresh(peak_memory, name, data, True) / fresh(peak_memory, name, data, False)
        milliseconds = f"{1e3 * median(one['ours']):.1f}"
        row(name, milliseconds, *ratios, ratio(two["loop"], two["ours"]), f"{share:.0%}", f"{memory:.2f}")
