"""The forms that some of torch's functions need inside a stack, where `vmap` would change their meaning."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hogwild.runtime import functorch
from hogwild.speedups import checked_forms
from hogwild.verify.refusal import Refusal


class StackedForms(TorchFunctionMode):
    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        """Each member draws its dropout masks from its own generator, exactly as it would alone."""
        super().__init__()
        self._generators = generators

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is functional.dropout and self._generators:
            function = self._dropout
        elif function is functional.embedding:
            function = _embedding
        elif function is functional.one_hot:
            function = checked_forms.one_hot
        elif function is torch.embedding:
            raise Refusal("the step calls torch.embedding, where a stack needs torch.nn.functional.embedding")
        return function(*args, **(kwargs or {}))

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


def _embedding(ids: Tensor, table: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """`vmap` joins the members' tables into one. A bad id would reach the neighbour, and padding would move."""
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq") or options.get("sparse"):
        raise Refusal("an embedding has max_norm, scale_grad_by_freq or sparse gradients")
    checked_forms.check_range(ids, len(table))
    rows = functional.embedding(ids, table)
    if padding_idx is None:
        return rows
    return rows.where((ids != padding_idx % len(table))[..., None], rows.detach())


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
        with functorch.outside_transforms():
            return draw(like.movedim(in_dims[0], 0)), 0
