"""The job of the soak test. It notes each sample that it trains on, and who trains and evaluates."""

import os
import time
from pathlib import Path

import torch
from torch import nn

import hogwild
from hogwild.driver import supervisor

SAMPLES, EPOCHS, BATCH_SIZE = 1200, 2, 8


def job(notes: Path) -> dict:
    # Save all the time, so that faults land in the middle of saves.
    supervisor.FIRST_CHECKPOINT_SECONDS = supervisor.CHECKPOINT_SECONDS = 0.05
    supervisor.SAVING_SHARE = 0.3
    inputs = torch.randn(SAMPLES, 64, generator=torch.Generator().manual_seed(0))
    labels = inputs[:, :4].argmax(1)
    score = hogwild.accuracy((inputs, labels))

    def loss(model, batch):
        with (notes / f"worker-{os.getpid()}").open("a") as file:
            file.write(" ".join(map(str, batch[2].tolist())) + "\n")
        time.sleep(0.004)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def evaluate(model):
        (notes / f"evaluator-{os.getpid()}").touch()
        return score(model)

    return {
        "model": lambda: nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4)),
        "data": (inputs, labels, torch.arange(SAMPLES)),
        "loss": loss,
        "batch_size": BATCH_SIZE,
        "epochs": EPOCHS,
        "workers": 2,
        "evaluate": evaluate,
        "eval_every": 0.05,
        "maximize": "accuracy",
    }
