"""Averages a sparse table by the rows that have moved, with no second copy of it."""

import numpy as np
import torch
from torch import Tensor

from hogwild.distributed.cluster import Nodes
from hogwild.distributed.moves import combined

_BUCKET = 1 << 22
_MOST_ANCHORED_VALUES = 1 << 23
_BLOCK_ROWS = 256
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class TableAverager:
    """A row that one node has moved is copied. One that several have moved needs its last agreed value, the anchor.

    Anchors are kept for all rows of a small table. In a large one, a row gets the mean when nodes first meet on it,
    and an anchor from then on while there is room. Such rows are the frequent ones, so they meet early.
    """

    def __init__(self, nodes: Nodes, table: Tensor, flags: np.ndarray) -> None:
        self._nodes, self._live, self._flags = nodes, table.detach(), flags
        height, width = table.shape
        capacity = min(height, max(1, _MOST_ANCHORED_VALUES // width))
        self._anchors, self._momenta = (torch.zeros(capacity + 1, width, dtype=table.dtype) for _ in range(2))
        self._slots = np.zeros(height, np.int32)
        """Each row's place among the anchors. Place 0 stands for none, and stays zero."""
        self._used, self._round, self._moved_in = 0, 0, np.zeros(capacity + 1, np.int64)
        if capacity == height:
            self._slots[:], self._anchors[1:], self._used = np.arange(1, height + 1), self._live, height

    def moved_rows(self) -> np.ndarray:
        return np.flatnonzero(self._flags)

    def merge(self, rows: np.ndarray, resting: bool) -> None:
        """`rows` are those that any node has moved."""
        self._round += 1
        for start in range(0, len(rows), size := max(1, _BUCKET // self._live.shape[1])):
            self._merge(rows[start : start + size], resting)

    def reconcile(self) -> None:
        """While the workers rest: average what has moved without a flag, as when user code writes to the table."""
        bits = self._live.view(_INTEGERS[self._live.element_size()])
        row_sums = torch.cat([part.sum(1, dtype=torch.int64) for part in bits.split(1 << 12)]).cpu().numpy()
        sums = np.add.reduceat(row_sums * np.arange(1, len(row_sums) + 1), range(0, len(row_sums), _BLOCK_ROWS))
        first, *others = self._nodes.gather(sums)
        blocks = np.flatnonzero(np.any([each != first for each in others], 0))
        rows = (blocks[:, None] * _BLOCK_ROWS + np.arange(_BLOCK_ROWS)).ravel()
        if len(rows := rows[rows < len(row_sums)]):
            first, *others = self._nodes.gather(row_sums[rows])
            self._flags[rows := rows[np.any([each != first for each in others], 0)]] = True
            self.merge(rows, resting=True)

    def _merge(self, rows: np.ndarray, resting: bool) -> None:
        own, index = torch.from_numpy(self._flags[rows]), torch.from_numpy(rows).to(self._live.device)
        self._flags[rows] = False
        slots = torch.from_numpy(self._slots[rows]).long()
        seen, anchors = self._live.index_select(0, index).cpu(), self._anchors.index_select(0, slots)
        # Without an anchor a move is the row's whole value, and only a node that has moved the row reports it.
        message = seen.new_empty(len(rows), seen.shape[1] + 2)
        moves = torch.sub(seen, anchors, out=message[:, :-2]).masked_fill_((~own & (slots == 0))[:, None], 0)
        message[:, -2], message[:, -1] = torch.linalg.vector_norm(moves, dim=1).square(), own
        self._nodes.add(message)
        total, movers = message[:, :-2], message[:, -1]
        agreed, anchored = total / movers[:, None], slots.nonzero()[:, 0]
        agreed[anchored] = anchors[anchored] + self._move(slots[anchored], message[anchored], resting)
        # A correction, not a copy, keeps the updates that landed during the exchange.
        landed = self._live.index_select(0, index).sub_(seen.to(index.device))
        self._live.index_copy_(0, index, landed.add_(agreed.to(index.device)))
        met = ((slots == 0) & (movers > 1)).nonzero()[: len(self._anchors) - 1 - self._used, 0]
        slots[met], self._used = torch.arange(1, len(met) + 1) + self._used, self._used + len(met)
        self._slots[rows], kept = slots.numpy(), slots.nonzero()[:, 0]
        self._anchors.index_copy_(0, slots[kept], agreed[kept])

    def _move(self, slots: Tensor, sums: Tensor, resting: bool) -> Tensor:
        in_last_round = torch.from_numpy(self._moved_in[slots.numpy()] == self._round - 1)
        momentum = None if resting else self._momenta.index_select(0, slots).mul_(in_last_round[:, None])
        move = combined(sums[:, :-2], sums[:, -2], self._nodes.count, momentum)
        self._momenta.index_copy_(0, slots, move)
        self._moved_in[slots.numpy()] = self._round
        return move


def rows_of_all_nodes(nodes: Nodes, tables: list[TableAverager]) -> list[np.ndarray]:
    """For each table, the rows that any node has moved. Two exchanges serve all tables."""
    own = [each.moved_rows() for each in tables]
    counts = np.zeros((len(tables), nodes.count), np.int64)
    counts[:, nodes.rank] = list(map(len, own))
    nodes.add(torch.from_numpy(counts))
    rows, ends = np.zeros(counts.sum(), np.int64), counts.cumsum().reshape(counts.shape)
    for moved, end in zip(own, ends[:, nodes.rank], strict=True):
        rows[end - len(moved) : end] = moved
    if len(rows):
        nodes.add(torch.from_numpy(rows))
    return [torch.from_numpy(each).unique().numpy() for each in np.split(rows, ends[:-1, -1])]
