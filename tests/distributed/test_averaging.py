"""The arithmetic of merging nodes' models. test_cluster.py runs it under torchrun."""

import pytest
import torch

from hogwild.distributed.averaging import Averager
from hogwild.distributed.cluster import Nodes


class Alike(Nodes):
    """Nodes that all make the same moves."""

    def __init__(self, count):
        self.count = count

    def add(self, tensor):
        tensor *= self.count


def merged_moves(count, moves, resting=False):
    model = torch.nn.Linear(3, 1, bias=False).double()
    averager, weight, merged = Averager(Alike(count), model), model.weight.data, []
    for move in moves:
        before = weight[0, 0].item()
        weight += move
        averager.merge(resting)
        merged.append(weight[0, 0].item() - before)
    return merged


@pytest.mark.parametrize("count", [2, 8])
def test_a_lasting_direction_grows_from_the_mean_to_the_sum(count):
    merged = merged_moves(count, [1.0] * 100)
    assert merged[0] == pytest.approx(1) and merged[-1] == pytest.approx(count, rel=1e-4)


def test_a_row_stops_when_the_nodes_stop_moving_it():
    assert merged_moves(2, [1.0, 0.0, 0.0]) == pytest.approx([1, 0, 0])
    assert merged_moves(2, [1.0, 0.001])[1] == pytest.approx(0.002)  # the sum, and no more


def test_a_model_at_rest_gets_no_momentum():
    assert merged_moves(2, [1.0] * 3, resting=True) == pytest.approx([1, 1, 1])


@pytest.mark.parametrize("count", [2, 8, 64])
@pytest.mark.parametrize("share_of_the_way", [0.1, 1.0, 1.8])
def test_nodes_that_each_head_for_the_minimum_reach_it(count, share_of_the_way):
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 4, bias=False)
    averager = Averager(Alike(count), model)
    for _ in range(1000):
        model.weight.data *= 1 - share_of_the_way
        averager.merge(resting=False)
    assert model.weight.abs().max() < 1e-3


class WithOther(Nodes):
    """Two nodes. The other's messages are known beforehand."""

    count = 2

    def __init__(self, others=None):
        self.others, self.sent = others, []

    def add(self, tensor):
        self.sent.append(tensor.clone())
        tensor += self.others.pop(0) if self.others else 0


def test_a_table_larger_than_a_message_is_merged_row_by_row():
    rows, width = 90_000, 100
    ours, theirs = (torch.nn.Embedding.from_pretrained(torch.zeros(rows, width), freeze=False) for _ in range(2))
    other = WithOther()
    averagers = Averager(other, theirs), Averager(WithOther(other.sent), ours)
    own_rows, other_rows, common_rows = [0, 41_942, 83_886], [41_943, 83_885], [7, 50_000, rows - 1]
    ours.weight.data[own_rows + common_rows] = 1
    theirs.weight.data[other_rows], theirs.weight.data[common_rows] = 2, 1
    averagers[0].merge(resting=True)
    assert len(other.sent) == 3
    averagers[1].merge(resting=True)
    expected = torch.zeros(rows, width)
    expected[own_rows + common_rows], expected[other_rows] = 1, 2
    assert torch.equal(ours.weight, expected)
