"""Which rows of the sparse tables a node's workers have updated since the last averaging."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from hogwild.jit.update.shared import SharedOptimizer
from hogwild.model.sharing import sparse_tables
from hogwild.runtime import internals, memory

_ROW_LOCAL = SharedOptimizer, SparseAdam, Adagrad, SGD


class TouchedRows:
    """A flag for each row, in shared memory. A worker sets it after its write, and the averaging clears it before
    its read. So a write that the averaging misses leaves a flag for the next."""

    def __init__(self, model: nn.Module) -> None:
        sparse = sparse_tables(model)
        self.tables = [
            parameter
            for parameter in model.parameters()
            if parameter in sparse and parameter.requires_grad and parameter.numel()
        ]
        self.tables = [table for table in self.tables if table.is_contiguous() and table.is_floating_point()]
        self._flags = memory.shared_zeros([((len(table),), torch.bool) for table in self.tables])

    @cached_property
    def flags(self) -> dict[Tensor, np.ndarray]:
        return {table: table_flags.numpy() for table, table_flags in zip(self.tables, self._flags, strict=True)}

    def __getstate__(self) -> dict:
        return {"tables": self.tables, "_flags": self._flags}

    def mark(self, table: Tensor, rows: np.ndarray | slice) -> None:
        flags = self.flags.get(table)
        if flags is not None:
            flags[rows] = True

    @contextmanager
    def marking(self, optimizers: Iterable[Optimizer]) -> Iterator[None]:
        """Around an eager update."""
        moved = [
            (self.flags[table], _rows_moved(optimizer, group, table.grad))
            for optimizer in optimizers
            for group in optimizer.param_groups
            for table in group["params"]
            if table in self.flags and table.grad is not None
        ]
        yield
        for flags, rows in moved:
            flags[rows] = True


def _rows_moved(optimizer: Optimizer, group: dict, gradient: Tensor) -> np.ndarray | slice:
    is_local = isinstance(optimizer, _ROW_LOCAL)
    if not (gradient.is_sparse and is_local) or (isinstance(optimizer, SGD) and group["momentum"]):
        return slice(None)
    return internals.sparse_indices(gradient).cpu().numpy()[0]
