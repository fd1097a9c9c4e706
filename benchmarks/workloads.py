"""The examples' jobs, and the MLP."""

import functools
from pathlib import Path

import torch
from torch import nn

import hogwild
from benchmarks.measuring import REPOSITORY
from hogwild.cli import jobs


@functools.cache
def example(name, data):
    folder = {"mnist": "mnist", "ratings": "ml-latest-small", "trees": "sst"}[name]
    return jobs.call(REPOSITORY / "examples" / name / "job.py", ["--data-dir", str(Path(data) / folder)], {})


def cnn(data):
    return example("mnist", data)


def mlp(data):
    def model():
        layers = [nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)]
        return nn.Sequential(nn.Flatten(), *layers)

    return {**cnn(data), "model": model, "loss": nn.CrossEntropyLoss(), "optimizer": torch.optim.Adam}


def train(job, **options):
    """With two workers and, unless it is asked for, no evaluator, as the baselines have none."""
    quiet = {"workers": 2, "progress": False, "evaluate": None, "maximize": None, "minimize": None, "epochs": None}
    return hogwild.train(**{**job, **quiet, **options})


def rate(job, **options):
    result = train(job, **options)
    return result.samples / result.seconds


def score(job, model):
    with torch.no_grad():
        return job["evaluate"](model.eval())
