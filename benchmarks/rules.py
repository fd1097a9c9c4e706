"""Rules against staleness, compared in one process: workers take turns, each from the weights that it last read."""

import itertools

import torch
from torch.nn.utils import parameters_to_vector

from benchmarks import baselines, workloads
from benchmarks.many_workers import EPOCHS, OPTIMIZERS
from benchmarks.measuring import heading, row
from hogwild.worker.stabilizer import Stabilizer

RULES = (
    "scale by 4/workers",
    "and a ramp",
    "and a penalty on movement",
    "and 4 local steps",
    "hogwild's scale",
    "and extrapolation",
)


def simulate(job, build, workers, rule):
    torch.manual_seed(0)
    model = job["model"]()
    shared = parameters_to_vector(model.parameters()).detach()
    own, start = torch.nn.Parameter(shared.clone()), 0
    for parameter in model.parameters():  # the model computes with `own`
        parameter.data, start = (
            own.data[start : start + parameter.numel()].view_as(parameter),
            start + parameter.numel(),
        )
    seats = [(build([own]), Stabilizer(workers), shared.clone()) for _ in range(workers)]
    stream, local_steps = baselines.batches(job["data"], 64), 4 if "local" in rule else 1
    turns, usual = EPOCHS * 938 // local_steps, torch.zeros_like(shared)
    for turn, (optimizer, stabilizer, read) in zip(range(turns), itertools.cycle(seats), strict=False):
        scale = stabilizer.damping(optimizer.param_groups[0]) if rule in RULES[-2:] else min(1, 4 / workers)
        own.data.copy_(read)
        for images, labels in itertools.islice(stream, local_steps):
            gradients = torch.autograd.grad(job["loss"](model(images), labels), list(model.parameters()))
            own.grad = parameters_to_vector(gradients)
            if "extrapolation" in rule:
                stabilizer.extrapolate([own], scale)
            optimizer.step()
        change = own.data - read
        if "penalty" in rule:  # by how far each weight has moved since it was read, in usual steps
            usual.lerp_(change.abs(), max(0.01, 1 / (turn + 1)))
            change /= 1 + (shared - read).abs() / (4 * usual + 1e-12)
        read.copy_(shared.add_(change, alpha=scale * (min(1, (turn + 1) / (10 * workers)) if "ramp" in rule else 1)))
    own.data.copy_(shared)
    return workloads.score(job, model)["accuracy"]


def run(data, repeats):
    torch.set_num_threads(1)
    cases = list(itertools.product(OPTIMIZERS, (16, 64)))
    heading("MLP, one seed", *(f"{name.split()[0]}, {workers}" for name, workers in cases))
    for rule in RULES:
        row(
            rule,
            *(f"{100 * simulate(workloads.mlp(data), OPTIMIZERS[name], workers, rule):.1f}" for name, workers in cases),
        )
