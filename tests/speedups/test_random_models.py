"""Seeded random models, losses and optimizers: `tune=True` against the plain loop."""

import random
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from toys import in_order, serial, train

import hogwild

ACTIVATIONS = [nn.ReLU, partial(nn.ReLU, True), nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.Hardswish, nn.PReLU, nn.Softplus]
ON_MAPS = [
    lambda c: nn.Conv2d(c, c, 3, padding=1),
    lambda c: nn.Conv2d(c, c, 3, padding="same", dilation=2, groups=c),
    lambda c: nn.Conv2d(c, c, 3, padding=1, padding_mode="reflect", bias=False),
    lambda c: nn.utils.parametrizations.spectral_norm(nn.Conv2d(c, c, 1)),
    lambda c: nn.ConvTranspose2d(c, c, 2, 2),
    nn.BatchNorm2d,
    nn.InstanceNorm2d,
    partial(nn.InstanceNorm2d, affine=True, track_running_stats=True),
    partial(nn.GroupNorm, 2),
    lambda c: nn.LocalResponseNorm(2),
    lambda c: nn.MaxPool2d(2),
    lambda c: nn.AvgPool2d(2, 1, 1),
    lambda c: nn.Upsample(scale_factor=2, mode="bilinear"),
    lambda c: nn.Sequential(nn.Conv2d(c, 4 * c, 1), nn.PixelShuffle(2)),
    lambda c: nn.ChannelShuffle(2),
]
ON_VECTORS = [
    lambda n: nn.Linear(n, n),
    lambda n: nn.utils.parametrizations.weight_norm(nn.Linear(n, n)),
    nn.BatchNorm1d,
    nn.LayerNorm,
    nn.RMSNorm,
    lambda n: nn.Sequential(nn.Linear(n, 2 * n), nn.GLU()),
    lambda n: Sequence(nn.LSTM(2, 2, batch_first=True)),
    lambda n: Sequence(nn.GRU(2, 2, batch_first=True)),
    lambda n: Sequence(nn.TransformerEncoderLayer(2, 1, 4, dropout=0, layer_norm_eps=0.1, batch_first=True)),
]
LOSSES = [
    F.cross_entropy,
    partial(F.cross_entropy, label_smoothing=0.1),
    F.multi_margin_loss,
    lambda scores, labels: F.smooth_l1_loss(scores, F.one_hot(labels, 3).to(scores)),
    lambda scores, labels: F.binary_cross_entropy_with_logits(scores, F.one_hot(labels, 3).to(scores)),
]
OPTIMIZERS = [
    partial(optim.SGD, lr=0.02),
    partial(optim.SGD, lr=0.02, momentum=0.9, nesterov=True, weight_decay=0.01),
    partial(optim.Adam, eps=1e-4),
    partial(optim.AdamW, eps=1e-4, amsgrad=True),
    partial(optim.RMSprop, lr=1e-3, eps=1e-4, momentum=0.5, centered=True),
    partial(optim.Adagrad, eps=1e-4),
    partial(optim.NAdam, eps=1e-4),
    optim.Adadelta,
    partial(hogwild.optim.Adam, eps=1e-4),
]


class Sequence(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, vectors):
        outputs = self.layer(vectors.unflatten(1, (-1, 2)))
        return (outputs[0] if isinstance(outputs, tuple) else outputs).flatten(1)


def random_model(draw, convolutional):
    width = draw.choice([4, 8])
    middle = [
        layer
        for build in draw.sample(ON_MAPS if convolutional else ON_VECTORS, draw.randint(1, 3))
        for layer in (
            build(width),
            nn.Linear(width, width) if not convolutional else nn.Conv2d(width, width, 1),
            draw.choice(ACTIVATIONS)(),
        )
    ]
    if convolutional:
        return nn.Sequential(
            nn.Conv2d(3, width, 3), *middle, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3)
        )
    return nn.Sequential(nn.Linear(6, width), *middle, nn.Linear(width, 3))


@pytest.mark.parametrize("seed", range(80))
def test_a_tuned_run_equals_the_plain_loop(seed, ran, soon, request):
    if seed % 4 == 0:
        request.getfixturevalue("stacks")
    draw, convolutional = random.Random(seed), seed % 2
    torch.manual_seed(seed)
    dtype, batch_size = draw.choice([torch.float32, torch.float64]), draw.choice([1, 4] if convolutional else [6])
    model, criterion, optimizer = (
        random_model(draw, convolutional).to(dtype),
        draw.choice(LOSSES),
        draw.choice(OPTIMIZERS),
    )
    data = torch.randn(10, *([3, 10, 10] if convolutional else [6]), dtype=dtype), torch.randint(3, (10,))
    clip, members = draw.choice([None, 0.5]), None if convolutional else 2

    epochs = 2 if convolutional else 4

    def loss(model, batch):
        return criterion(model(batch[0]), batch[1])

    start = {name: each.clone() for name, each in model.state_dict().items()}
    expected = serial(model, in_order(data, batch_size, epochs), optimizer, loss, clip).state_dict()
    options = {
        "optimizer": optimizer,
        "batch_size": batch_size,
        "shuffle": False,
        "epochs": epochs,
        "clip_grad_norm": clip,
    }
    result = train(
        model, data, loss, workers=0, mode="independent" if members else "shared", members=members, **options
    )
    for name, got in (result.model[1] if members else model).state_dict().items():
        error, change = ((each - expected[name]).double().norm() for each in (got, start[name]))
        assert error <= 0.01 * change + 1e-4, name
    assert ran.total() >= 1
