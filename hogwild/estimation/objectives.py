"""The losses and the validation scores of the estimators. Each takes the outputs as a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hogwild.evaluation.held_out import device_of

_CHUNK_VALUES = 1 << 22


class Matrix(Protocol):
    """An array, or one of SciPy's CSR matrices."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> "Matrix": ...


class Objective(Protocol):
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One for each sample."""

    def score(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """As the estimator's `score`."""


@dataclass
class Classes:
    """One of several for each sample. For two, a single output is the logit of the second."""

    count: int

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

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        _refuse_other_width(outputs, targets.shape[1])
        return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(1)

    def score(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return _mean(((outputs > 0) == (targets > 0)).all(1), weights)


class Amounts:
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
    """A batch is features, targets and perhaps weights, whose mean over all samples is 1."""

    objective: Objective
    takes_sparse: bool

    def __call__(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        features, targets, *weights = batch
        if features.is_sparse_csr and not self.takes_sparse:
            features = features.to_dense()
        losses = self.objective.losses(_as_matrix(model(features), len(targets)), targets)
        return (losses * weights[0] if weights else losses).mean()


@dataclass
class ValidationScore:
    objective: Objective
    features: Matrix
    targets: np.ndarray
    weights: np.ndarray

    def __call__(self, model: nn.Module) -> dict[str, Tensor]:
        outputs = outputs_of(model, self.features)
        targets, weights = (torch.tensor(column, device="cpu") for column in (self.targets, self.weights))
        return {"val_score": self.objective.score(outputs, targets, weights.double())}


def outputs_of(model: nn.Module, features: Matrix) -> Tensor:
    """In float64, on the CPU. Only some rows at a time are dense."""
    types = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    dtype = next(types, torch.float32)
    rows = min(4096, max(1, _CHUNK_VALUES // features.shape[1]))
    parts = []
    for start in range(0, features.shape[0], rows):
        chunk = features[start : start + rows]
        inputs = torch.tensor(
            chunk.toarray() if hasattr(chunk, "toarray") else chunk, dtype=dtype, device=device_of(model)
        )
        with torch.no_grad():
            parts.append(_as_matrix(model(inputs), len(inputs)).cpu())
    return torch.cat(parts).double()


def _as_matrix(outputs: object, rows: int) -> Tensor:
    if not isinstance(outputs, Tensor) or outputs.dim() > 2 or outputs.numel() % rows:
        found = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise ValueError(f"`module` must give a tensor with a row for each sample, but gave {found} for {rows}.")
    return outputs.reshape(rows, -1)


def _refuse_other_width(outputs: Tensor, wanted: int) -> None:
    if outputs.shape[1] != wanted:
        raise ValueError(f"`module` gives {outputs.shape[1]} outputs, but `y` needs {wanted}. Use its second argument.")


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return weights @ values.double() / weights.sum()
