"""Tuning changes the speed and nothing else."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from toys import assert_same, classify, in_order, serial, sgd, train

import hogwild
from hogwild.runtime import randomness
from hogwild.speedups.convolution import layout


def through_view(maps):
    maps.view(len(maps), -1)[:, ::3] *= 0.5
    return maps


def hooked(maps):
    maps.register_hook(lambda gradient: gradient.view(-1).view_as(gradient))
    return maps


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, maps):
        return maps * 2

    @staticmethod
    def backward(context, gradient):
        return (gradient.view(-1) * 2).view_as(gradient)


MIDDLES = {
    "plain": lambda maps: maps,
    "a write through a view": through_view,
    "dropout": lambda maps: F.dropout(F.dropout2d(maps)),
    "noise": lambda maps: maps + torch.randn_like(maps),
    "strides": lambda maps: maps.as_strided(maps.shape, maps.stride()[:2] + maps.stride()[:1:-1]),
    "residual": lambda maps: torch.cat([maps[:, :2], (maps + maps.relu()).add_(1)[:, 2:]], 1),
}


class Convolutional(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 3)
        self.out, self.middle = nn.Linear(12, 3), middle

    def forward(self, images):
        maps = self.middle(self.norm(self.first(images)))
        return self.out(F.relu(F.max_pool2d(self.second(maps), 2)).view(-1, 12))


def pictures():
    return torch.randn(96, 1, 8, 8), torch.randint(3, (96,))


@pytest.mark.parametrize("name", MIDDLES)
def test_channels_last_gives_the_same_gradients_and_draws(name):
    model, batch, outcomes = Convolutional(MIDDLES[name]), pictures(), []
    for mode in (torch.enable_grad(), layout.ChannelsLast()):
        torch.manual_seed(1)
        with mode:
            loss = classify(model, batch)
        outcomes.append((torch.autograd.grad(loss, list(model.parameters())), randomness.get_state()))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], rtol=1e-4, atol=1e-5)
    assert not randomness.drawn_from(outcomes[0][1], outcomes[1][1])


@pytest.mark.parametrize("middle", [torch.tanh, through_view, hooked, Doubling.apply])
def test_a_tuned_run_equals_the_serial_loop_and_leaves_no_trace(middle, ran):
    model, data = Convolutional(middle), pictures()
    expected = serial(model, in_order(data, 16, 2))
    train(model, data, workers=0, optimizer=sgd, batch_size=16, shuffle=False, epochs=2, compile=False)
    assert ran["channels-last"] == (12 if middle is torch.tanh else 0)  # the others need the usual layout
    assert_same(model, expected, 1e-4)
    assert all(each.is_contiguous() and not vars(each) for each in model.parameters())


@pytest.mark.parametrize("tune", [True, False])
def test_tune_fuses_the_optimizer_and_changes_the_layout(tune, capsys):
    optimizer = torch.optim.Adam
    train(
        Convolutional(MIDDLES["plain"]),
        pictures(),
        workers=1,
        optimizer=optimizer,
        tune=tune,
        compile=False,
        steps=3,
        progress=True,
    )
    assert ("fused optimizer, channels-last." in capsys.readouterr().out) == tune


@pytest.mark.parametrize(("penalty", "recomputed"), [(False, False), (True, False), (False, True)])
def test_a_replayed_convolution_equals_the_serial_loop(penalty, recomputed, soon, ran):
    def loss(model, batch):
        if recomputed:
            return checkpoint(classify, model, batch, use_reentrant=False)
        images = batch[0].requires_grad_(penalty)
        value = classify(model, (images, batch[1]))
        return value + torch.autograd.grad(value, images, create_graph=True)[0].square().sum() if penalty else value

    layers = [nn.Conv2d(1, 8, 3), nn.Conv2d(8, 3, 3, padding=1), nn.MaxPool2d(2), nn.MaxPool2d(3), nn.Flatten()]
    model, data = nn.Sequential(*layers), pictures()
    expected = serial(model, in_order(data, 16, 3), loss=loss)
    train(model, data, loss, workers=0, optimizer=sgd, batch_size=16, shuffle=False, epochs=3)
    assert_same(model, expected, 1e-4)
    assert ran["replayed step"] > 10


@pytest.mark.parametrize("compile", [None, False])
def test_the_evaluator_replays_a_convolutional_model_on_the_weights_of_the_moment(compile, ran):
    images = torch.randn(2560, 1, 8, 8)
    data = images, images.flatten(1)[:, 27:30].argmax(1)
    model = Convolutional(MIDDLES["plain"])
    eager = []

    def score_eagerly(evaluation):
        eager.append(hogwild.accuracy(data)(copy.deepcopy(model).eval())["accuracy"])

    options = {"steps": 20, "eval_every": "10 steps", "callback": score_eagerly, "compile": compile}
    result = train(model, data=data, workers=0, evaluate=hogwild.accuracy(data), **options)
    assert [evaluation.metrics["accuracy"] for evaluation in result.history] == pytest.approx(eager, abs=1e-3)
    assert len(set(eager)) == 2 and ran["replayed step"] == (18 if compile is None else 0)
