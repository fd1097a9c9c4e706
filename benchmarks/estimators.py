"""The time of `fit` against scikit-learn's MLPClassifier, and of a sweep against GridSearchCV over skorch."""

import time
import warnings
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV, KFold, ParameterGrid
from sklearn.neural_network import MLPClassifier
from torch import nn

import hogwild
from benchmarks import workloads
from benchmarks.measuring import column, fresh, heading, in_turns, ratio, row
from hogwild.sklearn import Classifier

GRID = {"lr": [3e-4, 1e-3, 3e-3, 1e-2], "width": [32, 64, 128]}
FOLDS = 3
SWEEP_EPOCHS = 8
BATCH_SIZE = 200


def table(data=None):
    """50,000 rows to train on, and 10,000 to score."""
    x, y = make_classification(60_000, 30, n_informative=20, n_classes=3, n_clusters_per_class=4, random_state=0)
    x = (x / x.std(0)).astype(np.float32)
    return x[:50_000], y[:50_000], x[50_000:], y[50_000:]


def mnist(data):
    workloads.cnn(data)
    from mnist_files import load_mnist

    (x, y), (test_x, test_y) = load_mnist(Path(data) / "mnist")
    return x.flatten(1).numpy(), y.numpy(), test_x.flatten(1).numpy(), test_y.numpy()


def fit(name, data, n_jobs, epochs, seed):
    """In a fresh process. `n_jobs` is "peer" for MLPClassifier. Both get float32, on which it is faster."""
    x, y, *test = globals()[name](data)
    settings = {"max_iter": epochs, "n_iter_no_change": epochs, "random_state": seed}
    estimator = MLPClassifier(**settings) if n_jobs == "peer" else Classifier(n_jobs=n_jobs, **settings)
    started = time.monotonic()
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(x, y)
    return {"seconds": time.monotonic() - started, "accuracy": estimator.score(*test)}


class Network(nn.Sequential):
    def __init__(self, width=64):
        super().__init__(nn.Linear(30, width), nn.ReLU(), nn.Linear(width, 3))


def sweep(way, seed):
    """The seconds, and the best setting's accuracy over the folds."""
    from skorch import NeuralNetClassifier

    x, y, _, _ = table()
    started = time.monotonic()
    if way == "members":
        accuracy = _sweep_of_members(x, y, seed)
    else:
        if way == "skorch":
            options = {
                "criterion": nn.CrossEntropyLoss,
                "optimizer": torch.optim.Adam,
                "train_split": None,
                "verbose": 0,
            }
            estimator = NeuralNetClassifier(
                Network, max_epochs=SWEEP_EPOCHS, batch_size=BATCH_SIZE, iterator_train__shuffle=True, **options
            )
            grid = {"lr": GRID["lr"], "module__width": GRID["width"]}
        else:
            estimator = Classifier(max_iter=SWEEP_EPOCHS, alpha=0, random_state=seed)
            grid = {"learning_rate_init": GRID["lr"], "hidden_layer_sizes": GRID["width"]}
        with warnings.catch_warnings(action="ignore"):
            accuracy = GridSearchCV(estimator, grid, cv=KFold(FOLDS), n_jobs=2, refit=False).fit(x, y).best_score_
    return {"seconds": time.monotonic() - started, "accuracy": accuracy}


def _sweep_of_members(x, y, seed):
    folds = list(KFold(FOLDS).split(x))
    members = [{**settings, "fold": fold} for settings in ParameterGrid(GRID) for fold in range(FOLDS)]
    scorers = [hogwild.accuracy((x[held], y[held])) for _, held in folds]

    def setting(name):
        return hogwild.current_worker().settings[name]

    result = hogwild.train(
        lambda: Network(setting("width")),
        (x, y),
        nn.CrossEntropyLoss(),
        optimizer=lambda params: torch.optim.Adam(params, setting("lr")),
        mode="independent",
        members=members,
        subsets=[folds[settings["fold"]][0] for settings in members],
        evaluate=lambda model: {} if hogwild.current_worker().member is None else scorers[setting("fold")](model),
        epochs=SWEEP_EPOCHS,
        batch_size=BATCH_SIZE,
        seed=seed,
        progress=False,
    )
    last = [record["accuracy"] for record in result.records()[-len(members) :]]
    return np.reshape(last, (-1, FOLDS)).mean(1).max()


def _rows(title, contenders, repeats):
    results = in_turns(contenders, repeats)
    peer = column(next(iter(results.values())), "seconds")
    for name, runs in results.items():
        seconds = column(runs, "seconds")
        speed_up = "" if seconds == peer else ratio(peer, seconds)
        row(title, name, f"{median(seconds):.1f}", speed_up, f"{mean(column(runs, 'accuracy')):.1%}")


def run(data, repeats):
    heading("work", "", "seconds", "times as fast", "accuracy")
    for name in ("table", "mnist"):
        epochs = round(60 / (fresh(fit, name, data, "peer", 5, 0)["seconds"] / 5))
        contenders = {
            title: lambda turn, own=(name, data, n_jobs, epochs): fresh(fit, *own, turn)
            for title, n_jobs in (("`MLPClassifier`", "peer"), ("`n_jobs=None`", None), ("`n_jobs=2`", 2))
        }
        _rows(f"{name}, {epochs} epochs", contenders, repeats)
    ways = {
        "`GridSearchCV` over skorch": "skorch",
        "`GridSearchCV` over `Classifier`": "grid",
        "`members=[...]`": "members",
    }
    _rows(
        "12 settings, 3 folds",
        {title: lambda turn, way=way: fresh(sweep, way, turn) for title, way in ways.items()},
        repeats,
    )
