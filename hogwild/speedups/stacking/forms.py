"""The forms that some of torch's functions need inside a stack, where `vmap` would change their meaning."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hogwild.jit.capture import checked_forms
from hogwild.jit.refusal import Refusal
from hogwild.runtime import functorch, randomness


class StackedForms(TorchFunctionMode):
    def __init__(self, random_states: list[Tensor]) -> None:
        """Each member draws its dropout masks from its own state, exactly as it would alone. The list follows that."""
        super().__init__()
        self._random_states = random_states

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is functional.dropout and self._random_states:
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
        mask = _Masks.apply(values.detach(), lambda like: self._draw(like, p, inplace))
        return values.mul_(mask) if inplace else values * mask

    def _draw(self, like: Tensor, p: float, inplace: bool) -> Tensor:
        """By dropout itself, which on a GPU draws in a way of its own and takes no generator."""
        generator = randomness.generator_on(like.device)
        outer = generator.get_state()
        masks = []
        try:
            for index, values in enumerate(like):
                generator.set_state(self._random_states[index])
                masks.append(functional.dropout(torch.ones_like(values), p, True, inplace))
                self._random_states[index] = generator.get_state()
        finally:
            generator.set_state(outer)
        return torch.stack(masks)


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
