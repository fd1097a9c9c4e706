"""When a fit has converged, by the rule of scikit-learn's MLPs."""

import math
from dataclasses import dataclass

from hogwild.results import Evaluation

SCORE = "val_score"


@dataclass
class Convergence:
    """A callback. It watches the validation score, or without one the training loss."""

    tolerance: float
    epochs_without_change: float
    _best: float = -math.inf
    _count: int = 0

    def __call__(self, evaluation: Evaluation) -> bool:
        merit = evaluation.metrics[SCORE] if SCORE in evaluation.metrics else -evaluation.train["loss"]
        self._count = self._count + 1 if merit < self._best + self.tolerance else 0
        self._best = max(self._best, merit)
        return self._count > self.epochs_without_change
