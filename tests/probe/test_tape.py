"""A replay of a taped step gives what the user's code would give on other weights, and leaves no trace."""

import copy

import pytest
import torch
from torch import nn
from toys import Recursive, blobs, classify, mlp, size

from hogwild.model.bindings import Combining
from hogwild.probe.retention import combining_of, scratch_space_in
from hogwild.probe.tape import Tape
from hogwild.runtime.dispatch import key_of


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = (
            nn.LSTM(2, 4, batch_first=True),
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        )

    def forward(self, inputs):
        return self.attention(self.lstm(inputs.view(-1, 3, 2))[0])[:, -1, :3]


def in_place(model, batch):
    scores = torch.zeros(len(batch[0]), 3)
    scores += model(batch[0].mul_(2))
    return scores[batch[1] > 0].relu_().square().mean()


STEPS = {
    "dropout and BatchNorm": (lambda: mlp(nn.BatchNorm1d(16), nn.Dropout()), classify, blobs),
    "LSTM and attention": (Sequence, classify, blobs),
    "writes in place": (mlp, in_place, blobs),
    "sparse and recursive": (Recursive, size, lambda: [3, 7, 3, 1, 9, 2]),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_replay_has_the_gradients_of_other_weights(name):
    build, loss, batch = STEPS[name]
    model = build()
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    torch.manual_seed(1)
    loss(other, batch()).backward()
    torch.manual_seed(1)
    with Tape(model.parameters()) as tape:
        loss(model, batch()).backward()
    pairs = [pair for pair in zip(model.parameters(), other.parameters(), strict=True) if pair[0].grad is not None]
    for parameter, _ in pairs:
        tape.mark(parameter.grad)
    state, draws = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = tape.replay({key_of(parameter): moved.untyped_storage().clone() for parameter, moved in pairs})
    torch.testing.assert_close([own.to_dense() for own in found], [moved.grad.to_dense() for _, moved in pairs])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(draws, torch.get_rng_state())


def test_a_trial_tells_how_writes_to_a_buffer_combine():
    values = torch.tensor([3.0, -2.0, 5.0])
    buffers = {name: torch.zeros(3) for name in ("total", "mean", "highest", "lowest", "last", "untouched")}
    buffers |= {"count": torch.tensor(0), "position": torch.tensor([0]), "seen": torch.zeros(3, dtype=torch.bool)}
    with Tape(buffers.values()) as tape:
        buffers["total"][[0, 2]] += 1
        buffers["mean"].lerp_(values, 0.001)
        buffers["highest"].clamp_(min=values)
        buffers["lowest"].copy_(buffers["lowest"].minimum(values))
        buffers["last"].index_copy_(0, buffers["position"], values[:1])
        buffers["position"].add_(1).remainder_(3)
        buffers["count"] += 64
        buffers["seen"][1] = True
    rules = {"total": "sum", "count": "sum", "highest": "maximum", "lowest": "minimum"}
    rules |= dict.fromkeys(("mean", "last", "position", "seen"), "replace")
    assert combining_of(tape, buffers) == {name: Combining(rule) for name, rule in rules.items()}


def test_a_trial_tells_scratch_space_from_a_memory():
    values = torch.randn(3)
    buffers = {name: torch.zeros(5) for name in ("whole", "part", "by index", "bank", "history", "total")}
    buffers["ids"] = torch.zeros(5, dtype=torch.int64)
    with Tape(buffers.values()) as tape:
        buffers["whole"].fill_(2).sum()
        buffers["part"][:3].copy_(values).sum()
        buffers["by index"].index_copy_(0, torch.tensor([4, 0, 2]), values)[[0, 4]]
        buffers["ids"][:2].fill_(1).sum()
        buffers["bank"][:3] = values
        buffers["bank"].sum()
        buffers["history"][:3] = values
        buffers["total"][:3].add_(values).sum()
    assert scratch_space_in(tape, buffers) == {"whole", "part", "by index", "ids"}
