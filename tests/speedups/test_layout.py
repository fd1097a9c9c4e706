"""Tuning changes the speed and nothing else."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from toys import assert_same, classify, in_order, serial, sgd, train

from hogwild.runtime import randomness
from hogwild.speedups.convolution import backward, layout, pooling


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


@pytest.mark.parametrize("middle", [through_view, hooked, Doubling.apply])
def test_a_tuned_run_equals_the_serial_loop_and_leaves_no_trace(middle):
    model, data = Convolutional(middle), pictures()
    expected = serial(model, in_order(data, 16, 2))
    train(model, data, workers=1, optimizer=sgd, batch_size=16, shuffle=False, epochs=2)
    assert_same(model, expected, 1e-4)
    assert all(each.is_contiguous() and not vars(each) for each in model.parameters())


@pytest.mark.parametrize("tune", [True, False])
def test_tune_fuses_the_optimizer_and_changes_the_layout(tune, capsys):
    optimizer = torch.optim.Adam
    train(
        Convolutional(MIDDLES["plain"]), pictures(), workers=1, optimizer=optimizer, tune=tune, steps=3, progress=True
    )
    assert ("fused optimizer, channels-last." in capsys.readouterr().out) == tune


@pytest.mark.parametrize("seed", range(25))
def test_skipping_zeros_gives_torchs_gradients(seed):
    draw = random.Random(seed)
    kernel, padding = (draw.randint(1, 4), draw.randint(3, 5)), (draw.randint(0, 2), draw.randint(0, 1))
    layer = nn.Conv2d(draw.randint(8, 17), draw.randint(1, 9), kernel, padding=padding, bias=draw.random() < 0.7)
    images = torch.randn(
        draw.randint(1, 5), layer.in_channels, draw.randint(4, 9), draw.randint(5, 9), requires_grad=True
    )
    with layout.ChannelsLast(own_kernels=True):
        ours = layer(images)
    assert backward.may_help(layer) and type(ours.grad_fn).__name__ == "_ConvolutionBackward"
    gradient = torch.randn(ours.shape) * (torch.rand(ours.shape) < draw.choice([0, 0.05, 0.1, 1]))
    leaves = [images, *layer.parameters()]
    results = [(each, torch.autograd.grad(each, leaves, gradient)) for each in (ours, layer(images))]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(25))
def test_our_pooling_gives_torchs_values_and_gradients_with_ties_and_nan(seed):
    draw = random.Random(seed)
    shape = draw.randint(1, 4), draw.randint(1, 15), draw.randint(2, 9), draw.randint(2, 40)
    images = torch.tensor([-torch.inf, -1, 0, 0, 1, 2, torch.nan])[torch.randint(7, shape)]
    images = images.contiguous(memory_format=torch.channels_last).requires_grad_()
    ours, theirs = pooling.max_pool(images, 2), F.max_pool2d(images, 2)
    assert type(ours.grad_fn).__name__ == "_MaxPoolBackward"
    gradient = torch.randn(ours.shape)
    results = [(each.add_(1), torch.autograd.grad(each, images, gradient)) for each in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "settings",
    [{}, {"stride": 1}, {"padding": 1}, {"dilation": 2}, {"ceil_mode": True}, {"return_indices": True}],
    ids=str,
)
def test_only_plain_halving_gets_our_pooling(settings):
    layers, images = nn.Sequential(nn.Conv2d(1, 3, 2), nn.MaxPool2d(2, **settings)), pictures()[0]
    with layout.ChannelsLast(own_kernels=True):
        ours = layers(images)
    torch.testing.assert_close(ours, layers(images))
    assert (type(ours[0].grad_fn if type(ours) is tuple else ours.grad_fn).__name__ == "_MaxPoolBackward") != bool(
        settings
    )


@pytest.mark.parametrize(("penalty", "recomputed"), [(False, False), (True, False), (False, True)])
def test_a_run_with_our_kernels_equals_the_serial_loop(penalty, recomputed):
    def loss(model, batch):
        if recomputed:
            return checkpoint(classify, model, batch, use_reentrant=False)
        images = batch[0].requires_grad_(penalty)
        value = classify(model, (images, batch[1]))
        return value + torch.autograd.grad(value, images, create_graph=True)[0].square().sum() if penalty else value

    layers = [nn.Conv2d(1, 8, 3), nn.Conv2d(8, 3, 3, padding=1), nn.MaxPool2d(2), nn.MaxPool2d(3), nn.Flatten()]
    model, data = nn.Sequential(*layers), pictures()
    expected = serial(model, in_order(data, 16, 3), loss=loss)
    train(model, data, loss, workers=1, optimizer=sgd, batch_size=16, shuffle=False, epochs=3)
    assert_same(model, expected, 1e-4)
