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
            weights, *states = map(_as_rows, [self._parameter, *self._states])
            self._arrays = [weights, states[0], states[-1]]

    def is_over(self, tensors: Sequence[Tensor]) -> bool:
        """False once a tensor has moved, as into shared memory, or been replaced."""
        return self._addresses == [each.data_ptr() for each in tensors]

    def update(self, rule: str, gradient: Tensor, settings: Sequence[float]) -> None:
        if gradient.is_sparse and gradient.sparse_dim() != 1:
            raise ValueError("a sparse gradient must name whole rows, as that of nn.Embedding does.")
        if not (arrays := self._arrays):
            reference.update(rule, self._parameter.detach(), gradient.detach(), self._states, settings)
            return
        if not gradient.is_sparse and rule != "row_adagrad" and arrays[0].shape[1] < _SHORTEST_DENSE_ROW:
            arrays = [each.reshape(1, -1) for each in arrays]
        _run(rule, self._parameter, arrays, gradient, settings)


def descend(parameter: Tensor, rate: float) -> None:
    """A step of plain SGD for a sparse gradient."""
    assert parameter.grad is not None
    if parameter.grad.sparse_dim() == 1 and _compiled_can_take([parameter]):
        _run("descent", parameter, [_as_rows(parameter)], parameter.grad, [rate])
    else:
        parameter.detach().add_(parameter.grad, alpha=-rate)


def _as_rows(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy().reshape(len(tensor) if tensor.dim() else 1, -1)


def _run(rule: str, parameter: Tensor, arrays: list[np.ndarray], gradient: Tensor, settings: Sequence[float]) -> None:
    rows, weights = _EVERY_ROW, arrays[0]
    if gradient.is_sparse:
        indices, gradient = internals.sparse_parts(gradient)
        if not len(rows := np.ascontiguousarray(indices.numpy()[0])):
            return
    values = (gradient.detach() if gradient.requires_grad else gradient).numpy()
    values = np.ascontiguousarray(values).reshape(-1, weights.shape[1])
    getattr(_kernels(), rule)(*arrays, rows, values, np.array(settings, weights.dtype))
    torch.autograd.graph.increment_version(parameter)  # autograd cannot see a write through NumPy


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
