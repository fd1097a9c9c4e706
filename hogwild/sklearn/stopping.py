"""An epoch's loss and when a fit has converged, by the rules of scikit-learn's MLPs."""

import math
from dataclasses import dataclass, field

import torch
from torch import nn

from hogwild.estimation.objectives import SHORT_BATCH_LOSS, SHORT_BATCH_TOTAL, penalty_of
from hogwild.estimation.outputs import members_of
from hogwild.results import Evaluation

SCORE = "val_score"


@dataclass
class LossCurve:
    """Each batch counts by its rows, and the penalty counts too."""

    batch_size: int
    short_batch_size: int
    decay: float
    targets: int
    """A regressor reports the mean over its targets, though it trains on their sum."""
    _penalties: dict[int, float] = field(default_factory=dict)

    def note_weights(self, evaluation: Evaluation, model: nn.Module) -> None:
        members = members_of(model)
        with torch.no_grad():
            penalty = sum(float(penalty_of(member)) for member in members) / len(members) if self.decay else 0.0
        self._penalties[evaluation.step] = self.decay * penalty

    def loss_of(self, evaluation: Evaluation, before: Evaluation | None) -> float:
        """An epoch before a resume has no penalty, since its weights are gone."""
        steps = evaluation.step - (before.step if before else 0)
        samples = evaluation.samples - (before.samples if before else 0)
        means = evaluation.train
        if "loss" not in means or samples <= 0:
            return math.nan
        total = means["loss"] * steps * self.batch_size
        if SHORT_BATCH_LOSS in means:
            count = (steps * self.batch_size - samples) / (self.batch_size - self.short_batch_size)
            total -= count * self.batch_size * means[SHORT_BATCH_TOTAL]
            total += count * self.short_batch_size * means[SHORT_BATCH_LOSS]
        penalty = self._penalties.get(evaluation.step, 0.0) * steps * self.batch_size
        return (total / self.targets + penalty) / samples


@dataclass
class Convergence:
    """It watches the validation score, or without one the training loss."""

    tolerance: float
    epochs_without_change: float
    _best: float = -math.inf
    _count: int = 0

    def __call__(self, evaluation: Evaluation, loss: float) -> bool:
        merit = evaluation.metrics.get(SCORE, -loss)
        self._count = self._count + 1 if merit < self._best + self.tolerance else 0
        self._best = max(self._best, merit)
        return self._count > self.epochs_without_change
