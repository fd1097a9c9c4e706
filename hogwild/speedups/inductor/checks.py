"""The kernels that reject bad values, for compiled code, which would count a negative index from the end or abort.

Each makes its indices safe and notes whether it had to. The step's loss is then NaN, and the eager step takes over.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ALONG_DIM = ("gather", "index_select", "index_add", "index_add_", "scatter", "scatter_", "scatter_add", "scatter_add_")
_BY_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_LOSSES = ("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
CHECKED = (*_ALONG_DIM, *_BY_INDICES, *_LOSSES, "embedding", "embedding_dense_backward", "binary_cross_entropy")


class Checks:
    def __init__(self) -> None:
        self._flags: dict[tuple, Tensor] = {}
        self._held: list[Tensor] = []

    def __call__(self, kernel: Callable, name: str, *args: Any, **kwargs: Any) -> Any:
        safe = list(args)
        if name == "embedding":
            safe[1] = self._within(args[1], 0, len(args[0]))
        elif name == "embedding_dense_backward":
            safe[1] = self._within(args[1], 0, args[2])
        elif name in _ALONG_DIM:
            safe[2] = self._within(args[2], 0, args[0].shape[args[1]] if args[0].dim() else 1)
        elif name in _BY_INDICES:
            safe[1] = self._indices(args[0], args[1])
        elif name in _LOSSES:
            scores, targets, _, _, ignored = args[name.endswith("backward") :][:5]
            classes = scores.shape[min(1, scores.dim() - 1)]
            safe[1 + name.endswith("backward")] = self._within(targets, 0, classes, ignored)
        else:
            for values in args[:2]:
                self._note(values, (), ~((values >= 0) & (values <= 1)))
        return kernel(*safe, **kwargs)

    def flagged(self, numbers: Tensor) -> Tensor:
        for flag in self._flags.values():
            numbers = numbers.masked_fill(flag, float("nan"))
        return numbers

    def _indices(self, tensor: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
        safe: list[Tensor | None] = []
        dim = 0
        for index in indices:
            if index is None or index.dtype in (torch.bool, torch.uint8):
                safe.append(index)
                dim += 1 if index is None else index.dim()
            else:
                safe.append(self._within(index, -tensor.shape[dim], tensor.shape[dim]))
                dim += 1
        return safe

    def _within(self, indices: Tensor, low: int, high: int, ignored: int | None = None) -> Tensor:
        is_bad = (indices < low) | (indices >= high)
        if ignored is not None:
            is_bad = is_bad & (indices != ignored)
        self._note(indices, (low, high, ignored), is_bad)
        return indices.masked_fill(is_bad, 0)

    def _note(self, values: Tensor, limits: tuple, is_bad: Tensor) -> None:
        """Once for the forward and the backward pass together."""
        self._held.append(values)
        self._flags[id(values), *limits] = is_bad.any()
