"""Sync mode gives the serial loop's update."""

import random

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from toys import Recursive, assert_same, blobs, classify, in_order, mlp, ragged, serial, sgd, size, train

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
    with pytest.raises(hogwild.WorkerError, match=r"worker 0 failed on the batch's samples range\(0, 16\) with Zero"):
        train(
            mlp(),
            loss=lambda model, batch: classify(model, batch) * (1 / (hogwild.current_worker().step - 3)),
            **options,
        )


TOKENS = torch.randn(48, 5, 6, generator=torch.Generator().manual_seed(0))
PADDED = (
    TOKENS[..., :3]
    .argmax(2)
    .masked_fill(torch.arange(48 * 5).view(48, 5) % 7 * (torch.arange(48)[:, None] > 15) > 3, -100)
)


def over_tokens(model, batch, **options):
    return F.cross_entropy(model(batch[0]).mT, batch[1], **options)


def masked_mean(model, batch):
    return over_tokens(model, batch, reduction="none").sum() / (batch[1] >= 0).sum()


def contrastive(model, batch):
    return F.cross_entropy(model(batch[0][:, 0]) @ model(batch[0][:, 1]).T, torch.arange(len(batch[0])))


@pytest.mark.parametrize(
    ("middle", "loss", "reason"),
    [
        ([], over_tokens, None),  # the batch that is checked has no padding
        ([], masked_mean, None),
        ([], lambda model, batch: over_tokens(model, batch, reduction="sum") / 50, None),
        ([], lambda model, batch: over_tokens(model, batch) + 0.1 * model[0].weight.square().mean(), None),
        ([], lambda model, batch: over_tokens(model, batch) + model(batch[0]).square().mean(), None),
        ([], contrastive, "the loss is neither a sum nor a mean"),
        ([nn.BatchNorm1d(5)], over_tokens, "a step changes `1.running_mean`"),
        ([nn.BatchNorm1d(5, track_running_stats=False)], over_tokens, "the loss is neither a sum nor a mean"),
    ],
)
def test_every_loss_gives_the_whole_batchs_gradient(middle, loss, reason, capsys):
    model = mlp(*middle)
    expected = serial(model, in_order((TOKENS, PADDED), 8), loss=loss)
    options = {"optimizer": sgd, "batch_size": 8, "shuffle": False, "progress": True}
    train(model, (TOKENS, PADDED), loss, mode="sync", workers=3, **options)
    assert_same(model, expected, 1e-4)
    assert (f"No split batches: {reason}" if reason else ", split batches") in capsys.readouterr().out


@pytest.mark.parametrize(
    "noise",
    [F.dropout, lambda x: x + torch.randn_like(x), lambda x: x * torch.tensor(np.random.rand(len(x), 1)).float()],
)
def test_draws_do_not_stop_the_splitting_and_a_logged_count_is_the_batchs(noise, capsys):
    def loss(model, batch):
        return {"loss": classify(model, (noise(batch[0]), batch[1])), "count": len(batch[0])}

    result = train(mlp(), loss=loss, mode="sync", batch_size=8, eval_every="epoch", progress=True)
    assert ", split batches" in capsys.readouterr().out and result.history[-1].train["count"] == 8


def test_a_killed_worker_is_replaced_and_its_batch_computed_again(server, capsys):
    def schedule(progress):
        if progress == 0.5:
            psutil.Process(server).children()[0].kill()
        return 1

    model = mlp()
    expected = serial(model, in_order(blobs(), 8))
    train(model, mode="sync", restarts=1, schedule=schedule, optimizer=sgd, batch_size=8, shuffle=False)
    assert_same(model, expected)
    assert "It is replaced" in capsys.readouterr().err
