"""Applies an update rule to the rows that a gradient names: compiled where it can be, else in torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.jit.codegen.llvm import engine
from hogwild.jit.update import reference, row_kernels
from hogwild.runtime import internals

_SHORTEST_DENSE_ROW = 64
_OUTSIDE = "a sparse gradient names a row outside its parameter"


class Table:
    """A parameter, its step counters and its state, with NumPy views that are made once."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._parameter, steps, *self._states = self._tensors = tensors
        if self._parameter.is_complex():
            raise TypeError("hogwild.optim takes no complex parameters; give them to an optimizer of torch.optim.")
        self._memory = _memory_of(tensors)
        self.counters: Any = steps.numpy().reshape(-1).data
        self._arrays: list[np.ndarray] = []
        if _compiled_can_take([self._parameter, *self._states]):
            self._arrays = list(map(as_rows, [self._parameter, *self._states]))

    def is_over(self, tensors: Sequence[Tensor]) -> bool:
        """False once a tensor has moved, as into shared memory, or been replaced."""
        return self._memory == _memory_of(tensors)

    def update(self, rule: str, gradient: Tensor, settings: Sequence[float], max_norm: float | None) -> None:
        if gradient.is_sparse and gradient.sparse_dim() != 1:
            raise ValueError("a sparse gradient must name whole rows, as that of nn.Embedding does.")
        if gradient.shape != self._parameter.shape:
            raise ValueError(f"a gradient of shape {tuple(gradient.shape)} does not fit its parameter.")
        if self._arrays and gradient.dtype == self._parameter.dtype:
            self.update_arrays(rule, *as_arrays(gradient), settings, max_norm)
            torch.autograd.graph.increment_version(self._parameter)  # autograd cannot see a write through NumPy
        else:
            reference.update(rule, self._parameter.detach(), gradient.detach(), self._states, settings, max_norm)

    def update_arrays(
        self,
        rule: str,
        rows: np.ndarray | None,
        values: np.ndarray,
        settings: Sequence[float],
        max_norm: float | None,
        factor: float = 1.0,
    ) -> None:
        """`rows` is None for a dense gradient, which counts times `factor`."""
        arrays = self._arrays
        weights = arrays[0]
        if rows is None and rule != "row_adagrad" and weights.shape[1] < _SHORTEST_DENSE_ROW:
            arrays = [array.reshape(1, -1) for array in arrays]
        before = weights.copy() if max_norm and rows is None else None
        update_rows(rule, arrays, rows, values, (*settings[:2], factor, *settings[2:], 0.0))
        if max_norm:
            moved = np.flatnonzero((weights != before).any(1)) if rows is None else rows
            row_kernels.project(weights.dtype)(weights, moved, max_norm)


def update_rows(
    rule: str, arrays: Sequence[np.ndarray], rows: np.ndarray | None, values: np.ndarray, settings: Sequence[float]
) -> None:
    """`arrays` are the weights and their state, and `settings` are as `rule_kernels` takes them."""
    weights, *states = arrays
    values = values.reshape(-1, weights.shape[1])
    if len(values) != len(weights if rows is None else rows):
        raise ValueError(f"a gradient of shape {values.shape} does not fit its parameter.")
    given = [np.array(settings, weights.dtype), values, *arrays]
    if rows is None:
        row_kernels.over_all_rows(rule, weights.dtype, len(states))(*given)
    elif rule == "sgd":
        if row_kernels.sgd_over_entries(weights.dtype)(rows, *given):
            raise IndexError(_OUTSIDE)
    else:
        chain = _chain(rows, len(weights))
        row_kernels.over_named_rows(rule, weights.dtype, len(states))(rows, chain, np.empty_like(weights[0]), *given)


def sum_of_squares(rows: np.ndarray, values: np.ndarray, height: int, add_up_repeats: bool) -> float:
    """Of a sparse gradient. Without `add_up_repeats` it is only good for telling whether all is finite."""
    if not len(rows):
        return 0.0
    if add_up_repeats:
        values = values.reshape(len(rows), -1)
        return row_kernels.sum_of_row_squares(values.dtype)(values, _chain(rows, height), np.empty_like(values[0]))
    return row_kernels.sum_of_squares(values.dtype)(values.reshape(-1))


def _chain(rows: np.ndarray, height: int) -> np.ndarray:
    chain = np.empty(row_kernels.chain_length(len(rows)), np.int32)
    if row_kernels.link_repeats()(rows, height, chain):
        raise IndexError(_OUTSIDE)
    return chain


def as_rows(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy().reshape(len(tensor) if tensor.dim() else 1, -1)


def as_arrays(gradient: Tensor) -> tuple[Any, np.ndarray]:
    """The row numbers, which are None for a dense gradient, and the values."""
    rows = None
    if gradient.is_sparse:
        indices, gradient = internals.sparse_parts(gradient)
        rows = np.ascontiguousarray(indices.numpy()[0])
    return rows, np.ascontiguousarray((gradient.detach() if gradient.requires_grad else gradient).numpy())


def _memory_of(tensors: Sequence[Tensor]) -> list[tuple]:
    return [(tensor.data_ptr(), tensor.shape) for tensor in tensors]


def _compiled_can_take(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    usual = first.is_cpu and first.dtype in (torch.float32, torch.float64) and first.numel() > 0
    is_alike = all(tensor.is_contiguous() and tensor.is_cpu and tensor.dtype == first.dtype for tensor in tensors)
    return usual and is_alike and engine.can_run_code()
