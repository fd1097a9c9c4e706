"""Sparse tables are averaged by the rows that have moved. Threads stand in for the nodes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from hogwild.distributed import tables
from hogwild.distributed.averaging import Averager
from hogwild.distributed.cluster import Nodes
from hogwild.distributed.touched import TouchedRows


class Threads(Nodes):
    def __init__(self, rank, box, barrier):
        self.rank, self.count, self.box, self.barrier, self.sent = rank, len(box), box, barrier, 0

    def gather(self, value):
        self.box[self.rank] = value
        self.barrier.wait(20)
        values = list(self.box)
        self.barrier.wait(20)
        return values

    def add(self, tensor):
        self.sent += tensor.nbytes
        tensor.copy_(sum(self.gather(tensor.clone())))


def on_nodes(count, work, rows=1000, width=4, flagged=True, dtype=torch.float32):
    """Each node's table, and the bytes that it has sent. `work(rank, move, merge)` runs on each."""
    box, barrier, start = [None] * count, threading.Barrier(count), torch.rand(rows, width).mul(8).round().to(dtype)

    def node(rank):
        model, nodes = nn.Embedding(rows, width, sparse=True, _weight=start.clone()), Threads(rank, box, barrier)
        touched = TouchedRows(model) if flagged else None

        def move(moved, by, flag=True):
            model.weight.data[moved] += by
            if touched and flag:
                touched.mark(model.weight, np.array(moved))

        work(rank, move, Averager(nodes, model, touched).merge)
        return model.weight.detach() - start, nodes.sent

    with ThreadPoolExecutor(count) as threads:
        results, sent = zip(*threads.map(node, range(count)), strict=True)
    assert all(torch.equal(each, results[0]) for each in results)
    return results[0], sent[0]


def at_random(rank, move, merge):
    draws = np.random.default_rng(rank)
    for turn in range(8):
        move(draws.choice(60, 25, replace=False), torch.tensor(draws.normal(0.5, size=(25, 4))).float())
        merge(turn in (4, 7))


@pytest.mark.parametrize("count", [2, 3])
def test_a_small_table_gets_what_a_dense_one_would(count):
    torch.manual_seed(0)
    by_rows = on_nodes(count, at_random)[0]
    torch.manual_seed(0)
    torch.testing.assert_close(by_rows, on_nodes(count, at_random, flagged=False)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types(dtype):
    def work(rank, move, merge):
        move([rank, 5], 2.0)
        merge(True)

    moves = on_nodes(2, work, dtype=dtype)[0]
    assert moves[[0, 1, 5]].eq(2).all() and moves.count_nonzero() == 12


def test_an_update_that_lands_during_the_exchange_is_kept(monkeypatch):
    pending, add = {}, Threads.add

    def add_while_training(self, tensor):
        if tensor.is_floating_point() and self.rank in pending:
            pending.pop(self.rank)([3], 4.0)
        add(self, tensor)

    def work(rank, move, merge):
        if rank == 0:
            move([3], 1.0)
        else:
            pending[rank] = move
        merge(False)
        merge(True)

    monkeypatch.setattr(Threads, "add", add_while_training)
    assert on_nodes(2, work)[0][3].tolist() == [5] * 4


def test_a_large_table_anchors_only_rows_on_which_nodes_meet(monkeypatch):
    def work(rank, move, merge):
        for _ in range(3):
            move([rank, 10, 11, 12], torch.eye(4)[rank])
            merge(True)

    monkeypatch.setattr(tables, "_MOST_ANCHORED_VALUES", 2 * 4)
    monkeypatch.setattr(tables, "_BUCKET", 3 * 4)
    moves = on_nodes(2, work)[0]
    assert moves[[0, 1, 10, 11, 12], :2].tolist() == [[3, 0], [0, 3], [2.5, 2.5], [2.5, 2.5], [1.5, 1.5]]
    assert moves.count_nonzero() == 8
    on_nodes(3, at_random)


def test_traffic_follows_the_rows_that_moved():
    def work(rank, move, merge):
        move(np.arange(rank, 200_000, 200), 1.0)
        merge(True)

    (by_rows, few), (whole, many) = (on_nodes(2, work, 200_000, 50, flagged) for flagged in (True, False))
    assert torch.equal(by_rows, whole) and many > 80 * few


@pytest.mark.parametrize("anchored", [8, 8000])
def test_a_write_without_a_flag_still_ends_identical(anchored, monkeypatch):
    def work(rank, move, merge):
        move([700 + rank], 2.0, flag=False)
        merge(True)

    monkeypatch.setattr(tables, "_MOST_ANCHORED_VALUES", anchored)
    assert on_nodes(2, work)[0].sum() == (8 if anchored == 8 else 16)
