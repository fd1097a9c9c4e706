"""`validation_loss`, a ready-made `evaluate` function."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.context import current_worker
from hogwild.data import batches
from hogwild.evaluation.held_out import batches_of, device_of, held_out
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
            with torch.no_grad():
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
        total = 0.0
        weights = 0.0
        for batch, samples in batches_of(self._source, model, isinstance(loss, Supervised)):
            value = _value(loss, model, batch)
            if value is None:
                continue
            if is_sum is None and samples > 1:
                is_sum = _is_sum(loss, model, batch, samples, value)
            weight = samples if is_sum else _weight_of(loss, batch, samples)
            if weight:
                total += value if is_sum else value * weight
                weights += weight
        if not weights:
            raise ValueError("the data of validation_loss() is empty, or `loss` has skipped all of it.")
        return total / weights


def _value(loss: Loss, model: nn.Module, batch: Any) -> float | None:
    value, _ = losses.split(loss(model, batch))
    return None if value is None else value.item()


def _is_sum(loss: Loss, model: nn.Module, batch: Any, samples: int, whole: float) -> bool:
    """Of a function, this shows in what it gives for the two halves of a batch."""
    if isinstance(loss, Supervised) and hasattr(loss.criterion, "reduction"):
        return loss.criterion.reduction == "sum"
    if isinstance(batch, list) and len(batch) != samples:
        batch = batches.ColumnList(batch)
    middle = samples // 2
    try:
        halves = [
            _value(loss, model, batches.cut(batch, rows, samples)) for rows in (slice(middle), slice(middle, None))
        ]
    except Exception:  # not every batch can be cut, and a mean is what `train` reports too
        return False
    total = sum(half or 0.0 for half in halves)
    return None not in halves and abs(whole - total) < abs(whole - total / 2)


def _weight_of(loss: Loss, batch: Any, samples: int) -> float:
    """What the batch's mean has divided by. Cross-entropy leaves out ignored labels, and counts each class's weight."""
    criterion = loss.criterion if isinstance(loss, Supervised) else None
    if not isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) or batch[1].is_floating_point():
        return samples
    labels: Tensor = batch[1][batch[1] != criterion.ignore_index]
    return len(labels) if criterion.weight is None else criterion.weight[labels.long()].sum().item()
