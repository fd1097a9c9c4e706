"""One table of cases through every real back end, against the plain loop."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import assert_same, in_order, serial, train

pytestmark = pytest.mark.usefixtures("stacks")
BACK_ENDS = {
    "replayed step": {"compile": "replay"},
    "stacking": {"compile": False, "mode": "independent", "members": 2},
}


class Tabular(nn.Module):
    """A padding row, BatchNorm, a buffer that it writes, and two weights that get the same gradient."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 6, padding_idx=0)
        self.shifts = nn.ParameterList([torch.zeros(6), torch.ones(6)])
        self.net = nn.Sequential(nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 3))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, features, ids, labels, shares):
        self.seen += 1
        scores = self.net(features + self.table(ids) + (self.shifts[0] + self.shifts[1]))
        return F.cross_entropy(scores, labels) + F.binary_cross_entropy(scores[:, 0].sigmoid(), shares)


class Unrolled(nn.Module):
    """A cell in a loop, LayerNorm, and lookups by `gather` and `one_hot`."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(15, 6)
        self.out = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 3))

    def forward(self, features, ids, labels, shares):
        for _ in range(3):
            features = self.cell(torch.cat([features, F.one_hot(ids, 9).to(features)], 1)).tanh()
        return -(self.out(features).log_softmax(1).gather(1, labels[:, None])[:, 0] * shares).mean()


def columns():
    return [torch.randn(64, 6), torch.arange(64) % 9, torch.arange(64) % 3, torch.rand(64)]


def loss(model, batch):
    return model(*batch)


def optimizer(params):
    return torch.optim.Adam(params, 0.01, eps=1e-3)


def run(model, data, back_end):
    options = {"optimizer": optimizer, "workers": 0, "batch_size": 8, "shuffle": False, "clip_grad_norm": 0.5}
    trained = train(model, tuple(data), loss, **options, **BACK_ENDS[back_end]).model
    return list(trained) if "stack" in back_end else [trained]


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("build", [Tabular, Unrolled])
def test_it_equals_the_plain_loop(build, back_end, ran):
    model, data = build(), columns()
    expected = serial(model, in_order(data, 8), optimizer, loss, clip=0.5)
    for trained in run(model, data, back_end):
        assert_same(trained, expected, 1e-4)
    assert ran[back_end] >= 5


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize(
    ("build", "column", "value"),
    [
        *[(build, 1, bad_id) for build in (Tabular, Unrolled) for bad_id in (-1, 9)],
        *[(build, 2, bad_label) for build in (Tabular, Unrolled) for bad_label in (-1, 3)],
        (Tabular, 3, 1.5),
    ],
)
def test_a_value_that_torch_rejects_gets_torchs_error(build, column, value, back_end, ran):
    model, data = build(), columns()
    data[column][41] = value
    with pytest.raises((IndexError, RuntimeError)) as plain:
        serial(model, in_order(data, 8), optimizer, loss)
    with pytest.raises(plain.type) as ours:
        run(model, data, back_end)
    assert str(ours.value) == str(plain.value) and ran[back_end] >= 2
