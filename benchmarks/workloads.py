"""The examples' jobs, and small models on generated data."""

import functools
import importlib.util
import itertools
import sys
from pathlib import Path

import cloudpickle
import torch
from torch import nn

import hogwild
from benchmarks.measuring import REPOSITORY


@functools.cache
def example(name, data):
    folder = {"mnist": "mnist", "ratings": "ml-latest-small", "trees": "sst"}[name]
    return job_of(name)(data_dir=Path(data) / folder)


@functools.cache
def job_of(name):
    """An example's `job` function. It is loaded by public means only, so that the last release can run it too."""
    sys.path.insert(0, str(REPOSITORY / "examples" / name))
    spec = importlib.util.spec_from_file_location(f"{name}_job", REPOSITORY / "examples" / name / "job.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)
    return module.job


def larger_factorisation(job, rows):
    """The ratings example's model, with this many users and as many items."""
    small = job["model"]()
    ids = list(map(str, range(rows)))
    return type(small)(ids, ids, small.user_factors.embedding_dim, small.mean.item(), small.scale)


def cnn(data):
    return example("mnist", data)


def mlp(data):
    def model():
        layers = [nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)]
        return nn.Sequential(nn.Flatten(), *layers)

    return {**cnn(data), "model": model, "loss": nn.CrossEntropyLoss(), "optimizer": torch.optim.Adam}


def generated(model, *shape, adjust=None):
    """Two classes that depend on a few inputs, with noise. The last 10,000 samples are held out."""
    draws = torch.Generator().manual_seed(0)
    x = torch.randn(74_000, *shape, generator=draws)
    if adjust:
        adjust(x)
    flat = x.flatten(1)
    y = (flat[:, -1] * flat[:, -2] + flat[:, -3] + 0.3 * torch.randn(len(x), generator=draws) > 0).long()
    job = {"model": model, "data": (x[:64_000], y[:64_000]), "loss": nn.CrossEntropyLoss()}
    return {**job, "optimizer": torch.optim.Adam, "evaluate": hogwild.accuracy((x[64_000:], y[64_000:]))}


def small_mlp(data=None):
    return generated(
        lambda: nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)), 20
    )


def tabular(data=None):
    def model():
        first = [nn.Linear(30, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1)]
        return nn.Sequential(*first, nn.Linear(128, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 2))

    return generated(model, 30)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 2)

    def forward(self, sequences):
        return self.head(self.gru(sequences)[0][:, -1])


def gru(data=None):
    return generated(Recurrent, 12, 8)


class WithCategory(nn.Module):
    """The first column holds a category."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(100, 8)
        first = [nn.Linear(38, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1)]
        second = [nn.Linear(128, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1)]
        self.net = nn.Sequential(*first, *second, nn.Linear(64, 2))

    def forward(self, rows):
        return self.net(torch.cat([self.table(rows[:, 0].long()), rows[:, 1:]], 1))


def tabular_with_embedding(data=None):
    def categories(rows):
        rows[:, 0] = torch.arange(len(rows)) % 100

    return generated(WithCategory, 31, adjust=categories)


def padded_gru(data=None):
    """1,000 ready batches, each of one of 25 lengths."""
    job = generated(Recurrent, 29, 8)
    pairs = zip(*(column.split(64) for column in job["data"]), strict=True)
    batches = [(inputs[:, place % 25 :].clone(), labels) for place, (inputs, labels) in enumerate(pairs)]
    return {**job, "data": lambda worker: itertools.cycle(batches[worker.rank :: worker.count]), "batches": batches}


def layer_norm(data=None):
    def model():
        layers = [nn.Linear(20, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(64, 2))

    return generated(model, 20)


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(8, 32)
        self.head = nn.Linear(32, 2)

    def forward(self, sequences):
        state = None
        for inputs in sequences.unbind(1):
            state = self.cell(inputs, state)
        return self.head(state[0])


def lstm_cell(data=None):
    return generated(Unrolled, 12, 8)


def train(job, **options):
    """With two workers and, unless it is asked for, no evaluator, as the baselines have none."""
    quiet = {"workers": 2, "progress": False, "evaluate": None, "maximize": None, "minimize": None, "epochs": None}
    arguments = {name: value for name, value in job.items() if name != "batches"}
    return hogwild.train(**{**arguments, **quiet, **options})


def rate(job, **options):
    result = train(job, **options)
    return result.samples / result.seconds


def score(job, model):
    with torch.no_grad():
        return job["evaluate"](model.eval())
