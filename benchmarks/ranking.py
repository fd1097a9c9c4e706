"""Bayesian personalised ranking (BPR) on MovieLens, trained again from a warm start."""

import functools
import tempfile
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import hogwild
from benchmarks import workloads
from benchmarks.measuring import column, heading, row

FACTORS = 64
OURS = {"lr": 0.12, "decay": 0.01, "epochs": 20, "batch_size": 1024}


@functools.cache
def ratings(data):
    """Users and items, oldest rating first. Both are numbered as they first appear, so later tables only grow."""
    table = np.loadtxt(Path(data) / "ml-latest-small" / "ratings.csv", delimiter=",", skiprows=1)
    columns, numbers = table[table[:, 3].argsort(kind="stable"), :2].T.tolist(), ({}, {})
    pairs = zip(columns, numbers, strict=True)
    return torch.tensor([[own.setdefault(each, len(own)) for each in column] for column, own in pairs])


def split(data, share=1.0):
    """The oldest `share` of all ratings, of which the same random fifth is always held out."""
    pairs = ratings(data)
    count = int(share * pairs.shape[1])
    held = (torch.rand(pairs.shape[1], generator=torch.Generator().manual_seed(0)) < 0.2)[:count]
    return pairs[:, :count][:, ~held], pairs[:, :count][:, held], (pairs[:, :count].amax(1) + 1).tolist()


def recall(scores, train, test):
    """The held-out items among each user's ten best, as a share of the most that there could be."""
    scores, liked = scores.clone(), torch.zeros_like(scores)
    scores[train[0], train[1]], liked[test[0], test[1]] = -torch.inf, 1
    return (liked.gather(1, scores.topk(10).indices).sum() / liked.sum(1).clamp(max=10).sum()).item()


class Ranker(nn.Module):
    def __init__(self, users, items):
        super().__init__()
        self.users, self.items = (nn.Embedding(count, FACTORS, sparse=True) for count in (users, items))
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.01)

    def scores(self):
        return (self.users.weight @ self.items.weight.T).detach()


def fit(train, sizes, seed, settings, **options):
    own = OURS | settings

    def loss(model, batch):
        users, liked = model.users(batch[0]), model.items(batch[1])
        others = model.items(torch.randint_like(batch[1], model.items.num_embeddings))
        penalty = (users.square() + liked.square() + others.square()).sum(1)
        return (F.softplus((users * (others - liked)).sum(1)) + own["decay"] * penalty).mean()

    job = {
        "model": lambda: Ranker(*sizes),
        "data": tuple(train),
        "loss": loss,
        "optimizer": lambda params: hogwild.optim.RowAdagrad(params, own["lr"]),
        "schedule": lambda progress: 1 - progress,
    }
    return workloads.train(job, seed=seed, epochs=own["epochs"], batch_size=own["batch_size"], **options)


def retraining(data, seed, epochs=30, warm_epochs=3):
    """Yesterday's model knows the oldest 95% of the ratings. Today's has all, and new users and items."""
    (old_train, old_test, old_sizes), (train, test, sizes) = split(data, 0.95), split(data)

    def scored(result):
        scores = result.model.scores()
        old = recall(scores[: old_sizes[0], : old_sizes[1]], old_train, old_test)
        today = recall(scores, train, test) if len(scores) == sizes[0] else None
        return {"seconds": result.seconds, "old": old, "today": today}

    with tempfile.TemporaryDirectory() as folder:
        yesterday = fit(old_train, old_sizes, seed, {"epochs": epochs}, run_dir=folder)
        warm = fit(train, sizes, seed, {"epochs": warm_epochs}, warm_start=folder)
    runs = {
        f"yesterday's model, {epochs} epochs": yesterday,
        f"from nothing, {epochs} epochs": fit(train, sizes, seed, {"epochs": epochs}),
        f"from nothing, {warm_epochs} epochs": fit(train, sizes, seed, {"epochs": warm_epochs}),
        f"warm start, {warm_epochs} epochs": warm,
    }
    return {name: scored(result) for name, result in runs.items()}


def run(data, repeats):
    rounds = [retraining(data, seed) for seed in range(repeats)]
    heading("", "seconds", "recall on yesterday's ratings", "recall on all")
    for name in rounds[0]:
        seconds, old, today = (column([each[name] for each in rounds], key) for key in ("seconds", "old", "today"))
        row(name, f"{median(seconds):.2f}", f"{mean(old):.3f}", f"{mean(today):.3f}" if today[0] else "")
