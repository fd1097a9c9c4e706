"""Jobs on which staleness can do harm, each with optimizers at a usual rate and at the highest that a loop bears."""

import functools

import torch
from sklearn.datasets import make_friedman1
from sklearn.preprocessing import scale
from torch import nn

import hogwild
from benchmarks import workloads


def friedman(rows):
    return [torch.tensor(scale(part)).float() for part in make_friedman1(rows, noise=1, random_state=0)]


def layers(inputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))


def squared_error(model, batch):
    return (model(*batch[:-1])[:, 0] - batch[-1]).square().mean()


def with_error(model, columns, epochs):
    held_out = [column[:5000] for column in columns]
    return {
        "model": model,
        "data": tuple(column[5000:] for column in columns),
        "loss": squared_error,
        "epochs": epochs,
        "evaluate": lambda model: {"error": squared_error(model, held_out).item()},
    }


def regression(data):
    return with_error(functools.partial(layers, 10), friedman(25_000), 5)


class WithTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.shops = nn.Embedding(1000, 8, sparse=True)
        self.layers = layers(18)

    def forward(self, features, shops):
        return self.layers(torch.cat([features, self.shops(shops)], 1))


def table(data):
    features, targets = friedman(65_000)
    return with_error(WithTable, [features, torch.arange(len(features)) % 1000, targets], 1)


def mnist(data):
    return {**workloads.mlp(data), "epochs": 1}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(8, 16)
        self.positions = nn.Parameter(torch.randn(6, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(16, 8)

    def forward(self, tokens):
        return self.head(self.layer(self.tokens(tokens) + self.positions)[:, 0])


def transformer(data):
    """The first token names the position of the answer. A tenth of the answers are drawn at random."""
    tokens = torch.randint(8, (69_000, 6), generator=torch.Generator().manual_seed(0))
    answers = tokens.gather(1, 1 + tokens[:, :1] % 5)[:, 0]
    answers[::10] = torch.randint(8, answers[::10].shape, generator=torch.Generator().manual_seed(1))
    return {
        "model": Transformer,
        "data": (tokens[5000:], answers[5000:]),
        "loss": nn.CrossEntropyLoss(),
        "epochs": 1,
        "evaluate": hogwild.accuracy((tokens[:5000], answers[:5000])),
    }


def ratings(data):
    return workloads.example("ratings", data)


def optimizer(job, name, rate, params):
    """Torch's Adam takes no sparse gradient, and its momentum gets slower with each one."""
    is_sparse = job in (table, ratings)
    if name == "Adam":
        return (hogwild.optim.Adam if is_sparse else torch.optim.Adam)(params, rate)
    built = torch.optim.SGD(params, rate, 0.9 if name == "momentum" else 0)
    if is_sparse and name == "momentum":
        built.register_step_pre_hook(lambda *_: make_gradients_dense(params))
    return built


def make_gradients_dense(params):
    for parameter in params:
        parameter.grad = parameter.grad.to_dense()


RATES = {
    regression: {"SGD": (0.02, 0.2), "momentum": (0.01, 0.1), "Adam": (0.001, 0.03)},
    table: {"SGD": (0.05, 0.2), "momentum": (0.01, 0.1), "Adam": (0.001, 0.03)},
    mnist: {"SGD": (0.1, 0.2), "momentum": (0.02, 0.05), "Adam": (0.001, 0.01)},
    transformer: {"SGD": (0.1, 0.8), "momentum": (0.02, 0.1), "Adam": (0.001, 0.01)},
    ratings: {"SGD": (5, 20), "momentum": (0.5, 2), "Adam": (0.003, 0.01)},
}
"""At about twice the second rate a plain loop ends clearly worse, or diverges."""
