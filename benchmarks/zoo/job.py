"""What a job of the zoo consists of, and the plain loop that trains one."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

ADAM = torch.optim.Adam


@dataclass
class Job:
    model: nn.Module
    data: tuple | dict | list
    loss: Callable | None
    batch_size: int
    optimizer: Callable = ADAM
    step: Callable | None = None
    clip_grad_norm: float | None = None
    shuffle: bool = True
    collate: Callable | None = None

    def batches(self):
        """Endless, and cut straight from the tensors, which is faster than a DataLoader."""
        data = self.data
        columns = data.values() if isinstance(data, dict) else [data] if self.collate else data
        count = len(next(iter(columns)))
        generator = torch.Generator().manual_seed(0)
        while True:
            order = torch.randperm(count, generator=generator) if self.shuffle else torch.arange(count)
            for rows in order[: count // self.batch_size * self.batch_size].view(-1, self.batch_size):
                if self.collate:
                    yield self.collate([data[row] for row in rows.tolist()])
                elif isinstance(data, dict):
                    yield {name: column[rows] for name, column in data.items()}
                else:
                    yield tuple(column[rows] for column in data)


class Loop:
    """`decorate` is applied to its step."""

    def __init__(self, job, decorate=None):
        model = job.model
        optimizer = job.optimizer(model.parameters())

        def step(batch):
            if job.step:
                return job.step(model, batch, optimizer)
            optimizer.zero_grad()
            returned = job.loss(model, batch)
            loss = returned["loss"] if isinstance(returned, dict) else returned
            loss.backward()
            if job.clip_grad_norm:
                nn.utils.clip_grad_norm_(model.parameters(), job.clip_grad_norm)
            optimizer.step()
            return loss.detach()

        self.step = decorate(step) if decorate else step
        self._batches = job.batches()

    def advance(self, steps):
        """Their mean loss."""
        return sum(float(self.step(batch)) for batch in itertools.islice(self._batches, steps)) / steps


def seeded(build, data, shift=0.0):
    """The same job each time. `shift` changes the last digits of its weights."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    job = build(data)
    with torch.no_grad():
        for weight in job.model.parameters():
            weight.mul_(1 + shift * torch.randn_like(weight))
    return job


def adam(rate, **settings):
    return partial(torch.optim.Adam, lr=rate, **settings)


def adamw(rate=1e-3, **settings):
    return partial(torch.optim.AdamW, lr=rate, **settings)


def mlp(*widths, activation=nn.ReLU):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def classification(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def regression(model, batch):
    inputs, targets = batch
    return F.mse_loss(model(inputs), targets)
