"""Sync mode gives the serial loop's update."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import Recursive, assert_same, blobs, in_order, mlp, ragged, serial, sgd, size, train

import hogwild


def mean_size(model, samples):
    return torch.stack([size(model, sample) for sample in samples]).mean()


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_seven_trees_over_three_workers(dtype, workers):
    def optimizer(params):
        return [hogwild.optim.Adagrad(params[:1], 0.1), torch.optim.AdamW(params[1:], 0.01, weight_decay=0.5)]

    model, samples = Recursive().to(dtype), ragged(random.Random(0), 17)
    unused = model.unused.weight.clone()
    expected = serial(model, [samples[:7], samples[7:14], samples[14:]] * 2, optimizer, mean_size)
    options = {"batch_size": 7, "collate": list, "shuffle": False, "epochs": 2, "optimizer": optimizer}
    result = train(model, samples, mean_size, mode="sync", workers=workers, **options)
    assert_same(model, expected, 1e-4 if dtype == torch.float32 else 1e-10)
    assert torch.equal(model.unused.weight, unused) and (result.steps, result.samples) == (6, 34)


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(reduction="sum"),
        nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]), ignore_index=2),
    ],
)
@pytest.mark.parametrize("form", ["tensors", "function", "loader in a function"])
def test_tensor_batches_with_clipping_and_a_schedule(form, criterion):
    model, batches = mlp(), in_order(blobs(95), 7)
    data = {
        "tensors": {"data": blobs(95), "batch_size": 7, "shuffle": False},
        "function": {"data": lambda worker: batches},
        "loader in a function": {"data": lambda worker: DataLoader(TensorDataset(*blobs(95)), 7)},
    }[form]
    options = {"optimizer": sgd, "schedule": lambda progress: 1 - progress}
    expected = serial(model, batches, loss=lambda model, batch: criterion(model(batch[0]), batch[1]), clip=2, **options)
    train(model, loss=criterion, mode="sync", workers=3, clip_grad_norm=2, **data, **options)
    assert_same(model, expected)


def test_a_seeded_run_with_dropout_is_repeatable():
    def run():
        return train(
            lambda: mlp(nn.Dropout()), list(blobs()[0]), mean_size, mode="sync", workers=3, collate=list, epochs=3
        )

    assert_same(run().model, run().model, 0)


def test_evaluation_callback_and_failure():
    options = {"mode": "sync", "seconds": 60, "evaluate": hogwild.accuracy(blobs()), "eval_every": 0.05}
    assert train(mlp(), callback=lambda evaluation: evaluation.step > 3, **options).stopped == "callback"
    with pytest.raises(hogwild.WorkerError, match=r"worker 0 failed on the batch's samples range\(0, 32\) with Zero"):
        train(mlp(), loss=lambda model, batch: 1 / 0, **options)
