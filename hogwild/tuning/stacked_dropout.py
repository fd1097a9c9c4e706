"""Dropout inside a stack. Each member draws its mask from its own generator, exactly as it would alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hogwild.runtime import internals
from hogwild.tuning.chooser import Refusal


class OwnDropout(TorchFunctionMode):
    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self._generators = generators

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return (self._dropout if function is functional.dropout else function)(*args, **(kwargs or {}))

    def _dropout(self, values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not (training and 0 < p < 1 and values.numel()):
            return functional.dropout(values, p, training, inplace)
        mask = _Masks.apply(values.detach(), lambda like: self._draw(like, 1 - p))
        return values.mul_(mask) if inplace else values * mask

    def _draw(self, like: Tensor, keep: float) -> Tensor:
        masks = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        for mask, generator in zip(masks, self._generators, strict=True):
            mask.bernoulli_(keep, generator=generator)
        return masks.div_(keep).to(like.device)


class _Masks(torch.autograd.Function):
    """Its rule for `vmap` is the one place that sees all members' values at once."""

    @staticmethod
    def forward(like: Tensor, draw: Callable[[Tensor], Tensor]) -> Tensor:
        raise Refusal("dropout acts on a tensor that is the same for all members")

    @staticmethod
    def setup_context(context: Any, inputs: tuple, output: Tensor) -> None:
        """A mask has no gradient."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple, like: Tensor, draw: Callable[[Tensor], Tensor]) -> tuple[Tensor, int]:  # type: ignore[override]
        with internals.outside_transforms():
            return draw(like.movedim(in_dims[0], 0)), 0
