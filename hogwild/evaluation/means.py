"""Finds what a loss has divided by, so that the losses of batches can be joined into that of all samples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SIGNS = {"add": 1, "radd": 1, "iadd": 1, "sub": -1, "isub": -1}


class Mean(NamedTuple):
    """One term of a loss."""

    value: float
    divisor: float


class MeanWatch(TorchFunctionMode):
    """Follows means through sums and products with numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._terms: dict[Tensor, list[Mean]] = {}

    def terms_of(self, value: object) -> list[Mean]:
        return self._terms.get(value, []) if isinstance(value, Tensor) else []

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result.dim() == 0 and result.is_floating_point() and args:
            terms = self._terms_after(function, args, kwargs, result)
            if terms:
                self._terms[result] = terms
            elif result is not args[0] or function.__name__.endswith("_"):
                self._terms.pop(result, None)
        return result

    def _terms_after(self, function: Callable, args: tuple, kwargs: dict[str, Any], result: Tensor) -> list[Mean]:
        name = getattr(function, "__name__", "").strip("_")
        first = self.terms_of(args[0])
        other = args[1] if len(args) > 1 else None
        is_number = isinstance(other, int | float) or (isinstance(other, Tensor) and other.dim() == 0)
        if kwargs.get("reduction") == "mean" and isinstance(args[0], Tensor):
            return [Mean(result.item(), _count_of(function, args, kwargs))]
        if name == "mean":
            return [Mean(result.item(), args[0].numel())]
        if name in _SIGNS and not kwargs:
            return first + _scaled(self.terms_of(other), _SIGNS[name])
        if other is None or not is_number or (first and self.terms_of(other)):
            return []
        if name in ("mul", "rmul", "imul"):
            return _scaled(first, float(other)) if first else _scaled(self.terms_of(other), float(args[0]))
        if name in ("div", "truediv", "idiv", "itruediv", "true_divide") and not self.terms_of(other):
            if first:
                return _scaled(first, 1 / float(other)) if other else []
            return [Mean(result.item(), float(other))]
        return []


def _scaled(terms: list[Mean], factor: float) -> list[Mean]:
    return [Mean(factor * term.value, term.divisor) for term in terms]


def _count_of(function: Callable, args: tuple, kwargs: dict[str, Any]) -> float:
    """Cross-entropy leaves out ignored labels, and counts each class's weight."""
    if function not in (functional.cross_entropy, functional.nll_loss):
        return args[0].numel()
    scores, labels = args[:2]
    if labels.is_floating_point():
        return scores.numel() // scores.shape[min(1, scores.dim() - 1)]
    labels = labels[labels != kwargs["ignore_index"]]
    weight = kwargs.get("weight")
    return len(labels) if weight is None else torch.sum(weight[labels.long()]).item()
