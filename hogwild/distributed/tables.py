"""Averages a sparse table by the rows that have moved, with no second copy of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hogwild.distributed import table_kernels as kernels
from hogwild.distributed.cluster import Nodes
from hogwild.distributed.moves import coefficients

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
        self._nodes = nodes
        self._live = table.detach()
        self._flags = flags
        height, width = table.shape
        capacity = min(height, max(1, _MOST_ANCHORED_VALUES // width))
        kind = _as_kernel_array(self._live[:0]).dtype
        self._anchors, self._momenta = (np.zeros((capacity + 1, width), kind) for _ in range(2))
        bucket = min(height, max(1, _BUCKET // width))
        self._seen = np.empty((bucket, width), kind)
        self._message = np.empty((bucket, width + 2), kind)
        self._slots = np.zeros(height, np.int32)
        """Each row's place among the anchors. Place 0 stands for none, and stays zero."""
        self._used = 0
        self._round = 0
        self._moved_in = np.zeros(capacity + 1, np.int64)
        if capacity == height:
            self._slots[:] = np.arange(1, height + 1)
            self._anchors[1:] = _as_kernel_array(self._live)
            self._used = height
        self._merge(np.arange(0), resting=True)  # compiles the kernels before training starts

    def moved_rows(self) -> np.ndarray:
        return np.flatnonzero(self._flags)

    def merge(self, rows: np.ndarray, resting: bool) -> None:
        """`rows` are those that any node has moved."""
        self._round += 1
        size = len(self._seen)
        for start in range(0, len(rows), size):
            self._merge(rows[start : start + size], resting)

    def reconcile(self) -> None:
        """While the workers rest: average what has moved without a flag, as when user code writes to the table."""
        bits = self._live.view(_INTEGERS[self._live.element_size()])
        # NumPy widens the numbers as it adds them, where torch would first make a wider copy of each part.
        row_sums = np.concatenate([part.cpu().numpy().sum(1, np.int64) for part in bits.split(1 << 16)])
        sums = np.add.reduceat(row_sums * np.arange(1, len(row_sums) + 1), range(0, len(row_sums), _BLOCK_ROWS))
        first, *others = self._gather(sums)
        blocks = np.flatnonzero(np.any([other != first for other in others], 0))
        rows = (blocks[:, None] * _BLOCK_ROWS + np.arange(_BLOCK_ROWS)).ravel()
        rows = rows[rows < len(row_sums)]
        if len(rows):
            first, *others = self._gather(row_sums[rows])
            rows = rows[np.any([other != first for other in others], 0)]
            self._flags[rows] = True
            self.merge(rows, resting=True)

    def _gather(self, numbers: np.ndarray) -> list[np.ndarray]:
        return [node_numbers.numpy() for node_numbers in self._nodes.gather(torch.from_numpy(numbers))]

    def _merge(self, rows: np.ndarray, resting: bool) -> None:
        moved_here = self._flags[rows]
        slots = self._slots[rows].astype(np.int64)
        self._flags[rows] = False
        seen = self._seen[: len(rows)]
        message = self._message[: len(rows)]
        with self._rows(rows, write=False) as (table, indices):
            kernels.report(table.dtype)(table, indices, moved_here, self._anchors, slots, seen, message)
        if len(rows):
            self._nodes.add(torch.from_numpy(message))
        self._agree(message, slots, resting)
        with self._rows(rows, write=True) as (table, indices):
            kernels.correct(table.dtype)(table, indices, seen, message)
        met = np.flatnonzero((slots == 0) & (message[:, -1] > 1))[: len(self._anchors) - 1 - self._used]
        self._slots[rows[met]] = new = np.arange(1, len(met) + 1) + self._used
        self._anchors[new] = message[met, :-2]
        self._used = self._used + len(met)

    def _agree(self, message: np.ndarray, slots: np.ndarray, resting: bool) -> None:
        """Replace the summed moves in the message by the rows' new values."""
        width = self._anchors.shape[1]
        lengths = np.empty((2, len(slots)), message.dtype)
        squared_lengths = kernels.squared_lengths(message.dtype)
        squared_lengths(message, np.arange(len(slots)), width, lengths[0])
        squared_lengths(self._momenta, slots, width, lengths[1])
        total, squares, momentum = map(torch.from_numpy, (lengths[0], message[:, width], lengths[1]))
        of_total, of_momentum = (
            coefficient.numpy() for coefficient in coefficients(total, squares, momentum, self._nodes.count)
        )
        moved_in_last_round = self._moved_in[slots] == self._round - 1
        of_momentum *= moved_in_last_round & (not resting)
        self._moved_in[slots] = self._round
        kernels.agree(message.dtype)(message, of_total, of_momentum, self._anchors, self._momenta, slots)

    @contextmanager
    def _rows(self, rows: np.ndarray, write: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """An array that holds these rows, and their places in it. It is the table, if the kernels can work on that."""
        if self._live.is_cpu and self._live.element_size() >= 4 and self._live.is_contiguous():
            yield self._live.numpy(), rows
            return
        index = torch.from_numpy(rows).to(self._live.device)
        copy = _as_kernel_array(self._live.index_select(0, index))
        yield copy, np.arange(len(rows))
        if write:
            self._live.index_copy_(0, index, torch.from_numpy(copy).to(self._live))


def _as_kernel_array(rows: Tensor) -> np.ndarray:
    """On the CPU, and in single precision at least, as the kernels need it."""
    return rows.to("cpu", torch.promote_types(rows.dtype, torch.float32)).contiguous().numpy()


class SparseAverager:
    """All sparse tables of a model."""

    def __init__(self, nodes: Nodes, flags: dict[Tensor, np.ndarray]) -> None:
        self._nodes = nodes
        self._tables = [TableAverager(nodes, table, table_flags) for table, table_flags in flags.items()]

    def merge(self, resting: bool) -> None:
        for table, rows in zip(self._tables, _rows_of_all_nodes(self._nodes, self._tables), strict=True):
            table.merge(rows, resting)
            if resting:
                table.reconcile()


def _rows_of_all_nodes(nodes: Nodes, tables: list[TableAverager]) -> list[np.ndarray]:
    """For each table, the rows that any node has moved. Two exchanges serve all tables."""
    moved_here = [table.moved_rows() for table in tables]
    counts = np.zeros((len(tables), nodes.count), np.int64)
    counts[:, nodes.rank] = list(map(len, moved_here))
    nodes.add(torch.from_numpy(counts))
    rows = np.zeros(counts.sum(), np.int64)
    ends = counts.cumsum().reshape(counts.shape)
    for moved, end in zip(moved_here, ends[:, nodes.rank], strict=True):
        rows[end - len(moved) : end] = moved
    if len(rows):
        nodes.add(torch.from_numpy(rows))
    return [torch.from_numpy(part).unique().numpy() for part in np.split(rows, ends[:-1, -1])]
