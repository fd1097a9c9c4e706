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


def update(rule: str, parameter: Tensor, states: Sequence[Tensor], settings: Sequence[float]) -> None:
    gradient = parameter.grad
    assert gradient is not None
    if gradient.is_sparse and gradient.sparse_dim() != 1:
        raise ValueError("a sparse gradient must name whole rows, as that of nn.Embedding does.")
    if parameter.is_complex():
        raise TypeError("hogwild.optim takes no complex parameters; give them to an optimizer of torch.optim.")
    if not _compiled_can_take([parameter, *states]):
        reference.update(rule, parameter.detach(), gradient, states, settings)
        return
    height = len(parameter) if parameter.dim() else 1
    if gradient.is_sparse:
        indices, values = internals.sparse_parts(gradient)
        if not values.numel():
            return
        rows = indices.numpy()[0]
    else:
        rows, values = _EVERY_ROW, gradient
        if rule != "row_adagrad" and parameter.numel() < _SHORTEST_DENSE_ROW * height:
            height = 1
    weights = parameter.detach().numpy().reshape(height, -1)
    arrays = [state.numpy().reshape(height, -1) for state in states] or [weights]
    gradients = np.ascontiguousarray(values.detach().numpy()).reshape(-1, weights.shape[1])
    numbers = np.array(settings, weights.dtype)
    getattr(_kernels(), rule)(weights, arrays[0], arrays[-1], np.ascontiguousarray(rows), gradients, numbers)
    torch.autograd.graph.increment_version(parameter)  # autograd cannot see a write through NumPy


def descend(parameter: Tensor, rate: float) -> None:
    """A step of plain SGD for a sparse gradient."""
    assert parameter.grad is not None
    if parameter.grad.sparse_dim() == 1 and _compiled_can_take([parameter]):
        update("descent", parameter, [], [rate])
    else:
        parameter.detach().add_(parameter.grad, alpha=-rate)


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
