"""Applies an update rule to the rows that a gradient names: compiled where it can be, else in torch."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.optim import reference
from hogwild.runtime import internals

_EVERY_ROW = np.empty(0, np.int64)
_SHORTEST_DENSE_ROW = 64


class Table:
    """A parameter, its step counters and its state, with NumPy views that are made once."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._parameter, steps, *self._states = self._tensors = tensors
        if self._parameter.is_complex():
            raise TypeError("hogwild.optim takes no complex parameters; give them to an optimizer of torch.optim.")
        self._addresses = [each.data_ptr() for each in tensors]
        self.counters: Any = steps.numpy().reshape(-1).data
        self._arrays: list[np.ndarray] = []
        if _compiled_can_take([self._parameter, *self._states]):
            weights, *states = map(as_rows, [self._parameter, *self._states])
            self._arrays = [weights, states[0], states[-1]]

    def is_over(self, tensors: Sequence[Tensor]) -> bool:
        """False once a tensor has moved, as into shared memory, or been replaced."""
        return self._addresses == [each.data_ptr() for each in tensors]

    def update(self, rule: str, gradient: Tensor, settings: Sequence[float], max_norm: float | None) -> None:
        if gradient.is_sparse and gradient.sparse_dim() != 1:
            raise ValueError("a sparse gradient must name whole rows, as that of nn.Embedding does.")
        if self._arrays:
            self.update_arrays(rule, *_as_arrays(gradient), settings, max_norm)
            torch.autograd.graph.increment_version(self._parameter)  # autograd cannot see a write through NumPy
        else:
            reference.update(rule, self._parameter.detach(), gradient.detach(), self._states, settings, max_norm)

    def update_arrays(
        self, rule: str, rows: np.ndarray | None, values: np.ndarray, settings: Sequence[float], max_norm: float | None
    ) -> None:
        """`rows` is None for a dense gradient."""
        arrays, weights = self._arrays, self._arrays[0]
        if rows is not None and not len(rows):
            return
        if rows is None and rule != "row_adagrad" and weights.shape[1] < _SHORTEST_DENSE_ROW:
            arrays = [each.reshape(1, -1) for each in arrays]
        before = weights.copy() if max_norm and rows is None else None
        named, values = _EVERY_ROW if rows is None else rows, values.reshape(-1, arrays[0].shape[1])
        getattr(_kernels(), rule)(*arrays, named, values, np.array(settings, weights.dtype))
        if max_norm:
            _kernels().project(
                weights, named if before is None else np.flatnonzero((weights != before).any(1)), max_norm
            )


def descend(parameter: Tensor, rate: float) -> None:
    """A step of plain SGD for a sparse gradient."""
    assert parameter.grad is not None
    if parameter.grad.sparse_dim() == 1 and _compiled_can_take([parameter]):
        weights, (rows, values) = as_rows(parameter), _as_arrays(parameter.grad)
        _kernels().descent(weights, rows, values.reshape(-1, weights.shape[1]), np.array([rate], weights.dtype))
        torch.autograd.graph.increment_version(parameter)
    else:
        parameter.detach().add_(parameter.grad, alpha=-rate)


def as_rows(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy().reshape(len(tensor) if tensor.dim() else 1, -1)


def _as_arrays(gradient: Tensor) -> tuple[np.ndarray | None, np.ndarray]:
    rows = None
    if gradient.is_sparse:
        indices, gradient = internals.sparse_parts(gradient)
        rows = np.ascontiguousarray(indices.numpy()[0])
    return rows, np.ascontiguousarray((gradient.detach() if gradient.requires_grad else gradient).numpy())


def warm_up_descent(parameter: Tensor) -> None:
    stand_in = torch.zeros(1, 1, dtype=parameter.dtype, device=parameter.device)
    stand_in.grad = torch.ones_like(stand_in).to_sparse(1)
    descend(stand_in, 0.0)


def _compiled_can_take(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    usual = first.is_cpu and first.dtype in (torch.float32, torch.float64) and first.numel() > 0
    return usual and all(tensor.is_contiguous() for tensor in tensors)


@functools.cache
def _kernels() -> Any:
    from hogwild.optim import kernels  # Numba takes a moment to import, and most runs never need it

    return kernels
