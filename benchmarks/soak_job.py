"""The jobs of the soak test. Each notes the samples that it trains on, and who trains and evaluates."""

import os
import time
from pathlib import Path
from typing import Literal

import torch
from torch import nn

import hogwild
from hogwild.driver import saving

SAMPLES, EPOCHS, BATCH_SIZE = 1200, 2, 8
RATES = 0.01, 0.003, 0.001
Kind = Literal["eager", "measured", "replayed-own-step", "own-step", "sweep", "replayed", "one-worker"]


def note(notes, samples):
    with (notes / f"worker-{os.getpid()}").open("a") as file:
        file.write(" ".join(map(str, samples)) + "\n")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4))

    def forward(self, inputs):
        return self.layers(inputs)


class CountingNetwork(Network):
    """A replayed step cannot write notes. So each update adds 1 to its samples' rows of `counts`."""

    def __init__(self):
        super().__init__()
        self.counts = nn.Embedding.from_pretrained(torch.zeros(SAMPLES, 1), freeze=False, sparse=True)


class NotedReads(torch.utils.data.Dataset):
    def __init__(self, notes, columns):
        self.notes, self.columns = notes, columns

    def __len__(self):
        return SAMPLES

    def __getitem__(self, sample):
        note(self.notes, [sample])
        time.sleep(0.004 / BATCH_SIZE)
        return tuple(column[sample] for column in self.columns)


def classify(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def counting_loss(model, batch):
    return classify(model, batch) - model.counts(batch[2]).sum()


def counting_step(model, batch, optimizers):
    model.zero_grad()
    loss = counting_loss(model, batch)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.item()


def job(notes: Path, kind: Kind = "eager") -> dict:
    # Save all the time, so that faults land in the middle of saves.
    saving.FIRST_CHECKPOINT_SECONDS = saving.CHECKPOINT_SECONDS = 0.05
    saving.SAVING_SHARE = 0.3
    inputs = torch.randn(SAMPLES, 64, generator=torch.Generator().manual_seed(0))
    labels = inputs[:, :4].argmax(1)
    score, columns = hogwild.accuracy((inputs, labels)), (inputs, labels, torch.arange(SAMPLES))

    def loss(model, batch):
        note(notes, (batch[2] + SAMPLES * hogwild.current_worker().member).tolist())
        time.sleep(0.004 / (len(RATES) if kind == "sweep" else 1))
        return classify(model, batch)

    def step(model, batch, optimizer):
        optimizer.zero_grad()
        for half in zip(*(column.chunk(2) for column in batch), strict=True):
            loss(model, half).backward()
        optimizer.step()

    def evaluate(model):
        (notes / f"evaluator-{os.getpid()}").touch()
        return score(model)

    kinds = {
        "eager": {"loss": loss},
        "own-step": {"step": step},
        "sweep": {
            "loss": loss,
            "mode": "independent",
            "members": [{"lr": rate} for rate in RATES],
            "optimizer": lambda params: torch.optim.Adam(params, hogwild.current_worker().settings["lr"]),
        },
        "measured": {"loss": loss, "workers": None},
        "replayed": {
            "model": CountingNetwork,
            "data": NotedReads(notes, columns),
            "loss": counting_loss,
            "optimizer": lambda params: [torch.optim.Adam(params[:-1]), torch.optim.SGD(params[-1:], 1.0)],
            "stabilize": False,
            "compile": True,
        },
    }
    kinds["replayed-own-step"] = kinds["replayed"] | {"loss": None, "step": counting_step, "workers": None}
    kinds["one-worker"] = {
        "model": lambda: nn.Sequential(nn.Dropout(0.1), Network()),
        "data": NotedReads(notes, columns),
        "loss": classify,
        "schedule": lambda progress: 1 - progress,
        "workers": 1,
        "seed": 0,
        "eval_every": "10 steps",
    }
    common = {"model": Network, "data": columns, "batch_size": BATCH_SIZE, "epochs": EPOCHS, "workers": 2}
    return common | {"evaluate": evaluate, "eval_every": 0.05, "maximize": "accuracy"} | kinds[kind]
