"""Bad input gets one error that names the cause."""

import threading

import numpy as np
import pytest
import torch
from torch import nn
from toys import blobs, classify, mlp, sgd, train

import hogwild

LOCK = threading.Lock()


def holding(value):
    return lambda *_: value


class OneShot(torch.utils.data.IterableDataset):
    def __init__(self):
        self.samples = iter(list(zip(*blobs(), strict=True)))

    def __iter__(self):
        return self.samples


def self_scheduling(params):
    optimizer = sgd(params)
    optimizer.register_step_post_hook(lambda each, *_: each.param_groups[0].update(lr=0.01))
    return optimizer


def locked_model():
    model = mlp()
    model.lock = LOCK
    return model


REFUSED = [
    ({"model": "net"}, "`model` must be"),
    ({"model": lambda: 3}, "must return an nn.Module"),
    ({"model": nn.ReLU()}, "nothing to train"),
    ({"model": nn.Sequential(nn.LazyLinear(3))}, "`0.weight` belongs to a lazy layer"),
    ({"model": nn.Linear(6, 3, device="meta")}, "is on meta"),
    ({"model": locked_model()}, "`model` cannot be sent"),
    ({"data": []}, "empty"),
    ({"data": (torch.zeros(0, 6), torch.zeros(0))}, "empty"),
    ({"data": lambda worker: []}, "empty"),
    ({"data": lambda worker: [], "steps": 5}, "empty"),
    ({"data": (torch.zeros(3), torch.zeros(4))}, r"equal lengths.*\[3, 4\]"),
    ({"data": (torch.zeros(3), [1, 2, 3])}, r"`data\[1\]` is a list"),
    ({"data": (np.array(["a"]),)}, "Convert it to numbers"),
    ({"data": list(blobs())}, "pass a tuple"),
    ({"data": (batch for batch in [])}, "`data` cannot be a generator"),
    ({"data": "data.csv"}, "`data` cannot be a str"),
    ({"data": holding(batch for batch in [])}, "`data` cannot be sent"),
    ({"loss": nn.CrossEntropyLoss}, "Pass an instance"),
    ({"loss": nn.functional.cross_entropy}, r"loss\(model, batch\)"),
    ({"loss": nn.CrossEntropyLoss(reduction="none")}, "scalar"),
    ({"loss": holding(LOCK)}, "`loss` cannot be sent"),
    ({"evaluate": holding(LOCK)}, "`evaluate` cannot be sent"),
    ({"optimizer": sgd(mlp().parameters())}, "must be a function"),
    ({"mode": "async"}, "shared, independent, sync"),
    ({"workers": -1}, "`workers` must be at least 0"),
    ({"epochs": 1.5}, "`epochs` must be a whole number"),
    ({"batch_size": 0}, "`batch_size`"),
    ({"seconds": float("nan")}, "`seconds`"),
    ({"members": 3}, "mode='independent'"),
    ({"maximize": "a"}, "pass `evaluate`"),
    ({"maximize": "a", "minimize": "b"}, "not both"),
    ({"maximize": "acc", "evaluate": holding({"accuracy": 1})}, "'acc', but `evaluate` returned accuracy"),
    ({"loss": None}, "`loss` is missing"),
    ({"step": holding(None)}, "not both"),
    ({"loss": None, "step": holding(None), "mode": "sync"}, "needs `loss`"),
    ({"scheduler": holding(None)}, "needs `scheduler_every`"),
    ({"scheduler_every": "step"}, "needs `scheduler`"),
    ({"scheduler": holding(None), "scheduler_every": "evaluation"}, "needs evaluations"),
    ({"patience": 2}, "the metric to watch"),
    ({"eval_every": "hour"}, "5 epochs"),
    ({"subsets": [[0]]}, "needs mode='independent'"),
    ({"model": [mlp()]}, "list of members"),
    ({"model": [mlp()] * 2, "mode": "independent"}, "shares `0.weight`"),
    ({"subsets": [[0], [96]], "mode": "independent"}, "names sample 96"),
    ({"subsets": [[True, False]], "mode": "independent"}, "is a mask"),
    ({"subsets": [([0], [1])], "mode": "independent"}, "one array of sample indices"),
    ({"subsets": [[0]], "members": 2, "mode": "independent"}, "has 1 entries"),
    ({"subsets": [[0]], "data": holding([]), "mode": "independent"}, "whose samples have indices"),
    ({"resume": True}, "needs `run_dir`"),
    ({"tensorboard": True}, "needs `run_dir`"),
    ({"device": "mps"}, "cannot be shared"),
    ({"device": "cuda:99"}, "torch finds"),
    ({"device": "gpu"}, "`device` must be"),
]
FOUND_IN_A_CHILD = [
    ({"loss": lambda model, batch: model(batch[0])}, r"scalar tensor.*\(\d+, 3\)"),
    ({"loss": lambda model, batch: classify(model, batch).item()}, "returned float"),
    ({"data": (*blobs(), blobs()[1])}, "got 3 parts"),
    ({"data": lambda worker: None}, "returned None"),
    ({"data": OneShot(), "epochs": 2}, "empty in epoch 1"),
    ({"data": holding(iter([blobs()])), "epochs": 2}, "used up"),
    ({"optimizer": torch.optim.LBFGS}, "LBFGS needs a closure"),
    ({"optimizer": lambda params: None}, "must return an optimizer"),
    ({"optimizer": lambda params: sgd(mlp().parameters())}, "no parameter of the model"),
    ({"optimizer": self_scheduling, "schedule": lambda progress: 0.5}, "SGD sets its own learning rate"),
    ({"loss": lambda model, batch: torch.ones((), requires_grad=True)}, "reached no parameter"),
    ({"schedule": lambda progress: -1}, "at least 0"),
    ({"schedule": lambda progress: 1, "data": lambda worker: iter([blobs()])}, "Pass `steps`"),
    ({"loss": holding({"total": 1})}, "without the key 'loss'"),
    ({"loss": None, "step": holding([1])}, "`step` must return"),
    ({"scheduler": holding(None), "scheduler_every": "step"}, "must return a learning-rate scheduler"),
    ({"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau, "scheduler_every": "epoch"}, "ReduceLROnPlateau needs"),
    ({"evaluate": holding(0.5)}, "dict of numbers"),
    ({"evaluate": holding({"a": [1]})}, "'a' is"),
]


@pytest.mark.parametrize(("arguments", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**{"model": mlp(), **arguments})


@pytest.mark.parametrize(("arguments", "message"), FOUND_IN_A_CHILD, ids=[message for _, message in FOUND_IN_A_CHILD])
def test_found_in_a_child(arguments, message):
    with pytest.raises(hogwild.WorkerError, match=message):
        train(mlp(), **arguments)


def test_cuda_under_wsl_is_refused(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "5.15.0-microsoft-standard-WSL2")
    with pytest.raises(ValueError, match="arrive as zeros"):
        train(mlp(), device="cuda")


def test_the_public_names():
    names = "train accuracy Result Evaluation Worker WorkerError Ensemble Pool optim current_worker batched"
    names += " validation_loss jit SlowStepWarning"
    assert sorted(dir(hogwild)) == sorted(names.split())
    assert all(getattr(hogwild, name) for name in names.split())
