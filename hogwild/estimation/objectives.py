"""The losses and the validation scores of the estimators. Each takes the outputs as a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hogwild.estimation.outputs import Matrix, Squashing, as_matrix, outputs_of, squashing_of
from hogwild.model.sharing import sparse_tables

SHORT_BATCH_LOSS = "short batch's loss"
SHORT_BATCH_TOTAL = "short batch's loss and penalty"


class Objective(Protocol):
    def as_scores(self, outputs: Tensor, squashing: Squashing | None) -> Tensor:
        """What the other methods take, from the outputs of a module that may end in a softmax or a sigmoid."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One for each sample."""

    def score(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """As the estimator's `score`."""


@dataclass
class Classes:
    """One of several for each sample. For two, a single output is the logit of the second."""

    count: int

    def as_scores(self, outputs: Tensor, squashing: Squashing | None) -> Tensor:
        if squashing == "softmax":
            return outputs.clamp_min(torch.finfo(torch.float32).tiny).log()
        return _logits_of(outputs) if squashing else outputs

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._is_logit(outputs):
            return functional.binary_cross_entropy_with_logits(
                outputs.squeeze(1), targets.to(outputs), reduction="none"
            )
        return functional.cross_entropy(outputs, targets, reduction="none")

    def probabilities(self, outputs: Tensor) -> Tensor:
        return torch.cat([-outputs, outputs], 1).sigmoid() if self._is_logit(outputs) else outputs.softmax(1)

    def score(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return _mean(self.probabilities(outputs).argmax(1) == targets, weights)

    def _is_logit(self, outputs: Tensor) -> bool:
        if self.count == 2 and outputs.shape[1] == 1:
            return True
        _refuse_other_width(outputs, self.count)
        return False


class Labels:
    """Any number of them for each sample."""

    def as_scores(self, outputs: Tensor, squashing: Squashing | None) -> Tensor:
        return _logits_of(outputs) if squashing else outputs

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        _refuse_other_width(outputs, targets.shape[1])
        return functional.binary_cross_entropy_with_logits(outputs, targets.to(outputs), reduction="none").sum(1)

    def score(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return _mean(((outputs > 0) == (targets > 0)).all(1), weights)


class Amounts:
    def as_scores(self, outputs: Tensor, squashing: Squashing | None) -> Tensor:
        return outputs

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        _refuse_other_width(outputs, targets.shape[1])
        return (outputs - targets).square().sum(1) / 2

    def score(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        errors = _mean((outputs - targets).square(), weights)
        spreads = _mean((targets - _mean(targets, weights)).square(), weights)
        # A constant target has no R². The error then still tells better weights from worse.
        return torch.where(spreads > 0, 1 - errors / spreads, -errors).mean()


@dataclass
class WeightedLoss:
    """A batch is features, targets and perhaps weights, whose mean over all samples is 1.

    The optimizer applies the penalty of a whole batch. Scikit-learn divides its penalty by the rows of each batch, so
    the loss of a shorter one has the difference.
    """

    objective: Objective
    takes_sparse: bool
    batch_size: int
    decay: float

    def __call__(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor | dict[str, Tensor]:
        features, targets, *weights = batch
        if features.is_sparse_csr and not self.takes_sparse:
            features = features.to_dense()
        outputs = as_matrix(model(features), len(targets))
        losses = self.objective.losses(self.objective.as_scores(outputs, squashing_of(outputs)), targets)
        loss = (losses * weights[0] if weights else losses).mean()
        if len(targets) == self.batch_size:
            return loss
        total = loss + self.decay * (self.batch_size / len(targets) - 1) * penalty_of(model)
        return {"loss": total, SHORT_BATCH_LOSS: loss, SHORT_BATCH_TOTAL: total}


def penalty_of(model: nn.Module) -> Tensor | float:
    """Without its factor. As in scikit-learn, the biases have none."""
    tables = sparse_tables(model)  # theirs would make the gradient dense
    weights = [
        weight for weight in model.parameters() if weight.dim() > 1 and weight.requires_grad and weight not in tables
    ]
    return sum(weight.square().sum() for weight in weights) / 2


@dataclass
class ValidationScore:
    objective: Objective
    features: Matrix
    targets: np.ndarray
    weights: np.ndarray
    is_perceptron: bool

    def __call__(self, model: nn.Module) -> dict[str, Tensor]:
        outputs, squashing = outputs_of(model, self.features, self.is_perceptron)
        targets, weights = (torch.tensor(column, device="cpu") for column in (self.targets, self.weights))
        scores = self.objective.as_scores(outputs, squashing)
        return {"val_score": self.objective.score(scores, targets, weights.double())}


def _logits_of(probabilities: Tensor) -> Tensor:
    tiny = torch.finfo(torch.float32).tiny
    return probabilities.clamp_min(tiny).log() - (1 - probabilities).clamp_min(tiny).log()


def _refuse_other_width(outputs: Tensor, wanted: int) -> None:
    if outputs.shape[1] != wanted:
        raise ValueError(f"`module` gives {outputs.shape[1]} outputs, but `y` needs {wanted}. Use its second argument.")


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return weights @ values.double() / weights.sum()
