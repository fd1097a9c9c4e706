"""Checks, mostly on the first batch, for mistakes in `data` that torch lets pass or words in its own terms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hogwild.runtime.nested import leaves

_DIFFERENCES = {torch.sub, torch.subtract, Tensor.sub, Tensor.__sub__, Tensor.__rsub__}
_ELEMENTWISE_LOSSES = {
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
    functional.poisson_nll_loss,
    functional.gaussian_nll_loss,
    functional.soft_margin_loss,
    functional.kl_div,
}
_TYPE_ERRORS = ("same dtype", "scalar type", "Found dtype", "input type", "Input type")


class _RefuseBroadcastTargets(TorchFunctionMode):
    """A column of outputs against a row of targets compares every output with every target."""

    def __init__(self, columns: list[Tensor]) -> None:
        super().__init__()
        self._columns = columns

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if len(args) > 1 and isinstance(args[0], Tensor) and isinstance(args[1], Tensor):
            output, target = args[:2] if args[0].requires_grad else args[1::-1]
            is_difference = function in _DIFFERENCES and any(target is column for column in self._columns)
            if (is_difference or function in _ELEMENTWISE_LOSSES) and output.requires_grad:
                _refuse_outer_product(output.shape, target.shape)
        result = function(*args, **(kwargs or {}))
        if function in (Tensor.float, Tensor.double, Tensor.to) and any(args[0] is column for column in self._columns):
            self._columns.append(result)
        return result


@contextmanager
def checked(batch: Any) -> Iterator[None]:
    """Around the user's first step."""
    columns = [part for part in leaves(batch) if isinstance(part, Tensor)]
    types = ", ".join(str(column.dtype).removeprefix("torch.") for column in columns)
    try:
        with _RefuseBroadcastTargets(columns):
            yield
    except RuntimeError as error:
        if not columns or not any(words in str(error) for words in _TYPE_ERRORS):
            raise
        raise TypeError(
            f"the columns of `data` are {types}, and the model or loss needs another type: {error}. "
            "Convert the column, as with .float() or .astype('float32')."
        ) from error


@contextmanager
def naming_batches_of_one() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise ValueError(
            f"BatchNorm cannot train on a batch of one sample ({error}). "
            "If that is the last batch of an epoch, pass drop_last=True. Otherwise use larger batches."
        ) from error


def _refuse_outer_product(output: torch.Size, target: torch.Size) -> None:
    shorter, longer = sorted((tuple(output), tuple(target)), key=len)
    if shorter and longer == (*shorter, 1) and output.numel() > 1:
        raise ValueError(
            f"the loss compares outputs of shape {tuple(output)} with targets of shape {tuple(target)}, so every "
            "output meets every target. Give them one shape, as with .squeeze(-1). If you mean it, index with [None]."
        )
