"""`validation_loss`, a ready-made `evaluate` function."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from hogwild.context import current_worker
from hogwild.data import batches
from hogwild.evaluation.autograd import without_autograd_if_possible
from hogwild.evaluation.held_out import batches_of, device_of, held_out
from hogwild.evaluation.means import Mean, MeanWatch
from hogwild.model import losses
from hogwild.model.losses import Loss, Supervised


def validation_loss(
    data: Any, loss: Any, *, collate: Callable | None = None
) -> Callable[[nn.Module], dict[str, float]]:
    """An `evaluate` function: `{"val_loss": the mean over all samples}`. Its arguments are as for `train`."""
    return ValidationLoss(data, loss, collate)


class ValidationLoss:
    def __init__(self, data: Any, loss: Any, collate: Callable | None) -> None:
        self._source = held_out(data, collate)
        self._loss = losses.loss_of(loss)

    def __call__(self, model: nn.Module) -> dict[str, float]:
        try:
            return {"val_loss": self._mean(model)}
        except (AttributeError, KeyError):
            if current_worker().member is not None:
                raise
            return {}  # the loss needs a member's own layers or settings, which a whole ensemble lacks

    def _mean(self, model: nn.Module) -> float:
        loss = self._loss
        if isinstance(loss, Supervised) and device_of(model).type != "cpu":
            loss = Supervised(copy.deepcopy(loss.criterion).to(device_of(model)))
        is_sum = None
        rest = _Average()
        terms: dict[int, _Average] = defaultdict(_Average)
        for batch, samples in batches_of(self._source, model, isinstance(loss, Supervised)):
            value, means = _value_and_terms(loss, model, batch)
            if value is None:
                continue
            if is_sum is None and samples > 1 and math.isfinite(value):
                is_sum = _is_sum(loss, model, batch, samples, value, means)
            if is_sum:
                rest.add(value / samples, samples)
                continue
            for index, mean in enumerate(means):
                terms[index].add(*mean)
            if all(mean.divisor for mean in means):  # a mean of no labels is NaN
                rest.add(value - sum(mean.value for mean in means), samples)
        if not any(average.count for average in (rest, *terms.values())):
            raise ValueError("the data of validation_loss() is empty, or `loss` has skipped all of it.")
        for average in terms.values():  # a term that only some batches have counts as 0 in the others
            average.total *= average.batches / max(rest.batches, *(term.batches for term in terms.values()))
        return sum(average.total / average.count for average in (rest, *terms.values()) if average.count)


@dataclass
class _Average:
    total: float = 0.0
    count: float = 0.0
    batches: int = 0

    def add(self, value: float, count: float) -> None:
        self.batches += 1
        if count:
            self.total += value * count
            self.count += count


def _value_and_terms(loss: Loss, model: nn.Module, batch: Any) -> tuple[float | None, list[Mean]]:
    with MeanWatch() as watch:
        value, _ = losses.split(without_autograd_if_possible(lambda: loss(model, batch)))
    return (None, []) if value is None else (value.item(), watch.terms_of(value))


def _is_sum(loss: Loss, model: nn.Module, batch: Any, samples: int, whole: float, means: list[Mean]) -> bool:
    """Of a function, this shows in what it gives for the two halves of a batch."""
    if isinstance(loss, Supervised) and hasattr(loss.criterion, "reduction"):
        return loss.criterion.reduction == "sum"
    if isinstance(batch, list) and len(batch) != samples:
        batch = batches.ColumnList(batch)
    middle = samples // 2
    try:
        parts = [batches.cut(batch, rows, samples) for rows in (slice(middle), slice(middle, None))]
        halves, terms = zip(*(_value_and_terms(loss, model, part) for part in parts), strict=True)
    except Exception:  # not every batch can be cut, and a mean is what `train` reports too
        return False
    for mean, first, second in zip(means, *terms, strict=False):
        if mean.divisor == first.divisor + second.divisor and 2 * abs(mean.value) >= abs(whole):
            return False
    total = sum(half or 0.0 for half in halves)
    return None not in halves and abs(whole - total) < abs(whole - total / 2)
