"""`Classifier`."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, column_or_1d, compute_class_weight
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted

from hogwild.estimation.objectives import Classes, Labels
from hogwild.estimation.outputs import Matrix
from hogwild.sklearn.base import NetworkEstimator


class Classifier(ClassifierMixin, NetworkEstimator):
    """A neural network that tells classes apart. By default it is the one that `MLPClassifier` builds.

    A parameter that `MLPClassifier` has too means the same here. The others are:

    Args:
        module: `module(features, outputs)` builds your own network, which gives a logit for each class.
        module__name: An argument `name` for `module`.
        class_weight: A weight for each class, or "balanced".
        n_estimators: With more than 1, so many networks are trained and their logits are averaged.
        n_jobs: Worker processes. None trains in this process, and -1 lets `hogwild.train` choose.
        train_options: More arguments for `hogwild.train`.

    After `fit`, `module_` is the network in eval mode, and `result_` is what `hogwild.train` returned.
    """

    _parameter_constraints = {
        **NetworkEstimator._parameter_constraints,
        "class_weight": [dict, StrOptions({"balanced"}), None],
    }

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] | int = (100,),
        *,
        module: Callable | None = None,
        alpha: float = 1e-4,
        learning_rate_init: float = 1e-3,
        batch_size: int | str = "auto",
        max_iter: int = 200,
        tol: float = 1e-4,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: float = 10,
        class_weight: dict | str | None = None,
        n_estimators: int = 1,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = False,
        train_options: dict[str, Any] | None = None,
        **module__arguments: Any,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.module = module
        self.alpha = alpha
        self.learning_rate_init = learning_rate_init
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.tol = tol
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.class_weight = class_weight
        self.n_estimators = n_estimators
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.train_options = train_options
        self._take_module_arguments(module__arguments)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`y` has a class for each row, or a column of 0 and 1 for each label."""
        features, y, weights = self._validated(X, y, sample_weight)
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self._is_multilabel = y.ndim == 2
        if self._is_multilabel:
            self._fit_labels(features, y, weights)
        else:
            self._fit_classes(features, y, weights)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        if self._is_multilabel:
            return self._outputs(X, Labels()).sigmoid().numpy()
        classes = Classes(len(self.classes_))
        return classes.probabilities(self._outputs(X, classes)).numpy()

    def predict_log_proba(self, X: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        probabilities = self.predict_proba(X)
        return (probabilities > 0.5).astype(int) if self._is_multilabel else self.classes_[probabilities.argmax(1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _fit_classes(self, features: Matrix, y: np.ndarray, weights: np.ndarray) -> None:
        self.classes_, targets = np.unique(y, return_inverse=True)
        count = len(self.classes_)
        if self.class_weight == "balanced":
            totals = np.bincount(targets, weights)
            weights = weights * totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, 1)[targets])
        elif self.class_weight is not None:
            weights = weights * compute_class_weight(self.class_weight, classes=self.classes_, y=y)[targets]
        if weights.min() < 0:
            raise ValueError(f"class_weight must hold no negative weight, got {self.class_weight}.")
        self._fit(features, targets, weights, Classes(count), 1 if count == 2 and self.module is None else count)

    def _fit_labels(self, features: Matrix, y: np.ndarray, weights: np.ndarray) -> None:
        if type_of_target(y) != "multilabel-indicator" or not np.isin(y, (0, 1)).all():
            raise ValueError("y has several columns, so each must hold 0 and 1. For more, use MultiOutputClassifier.")
        if self.class_weight is not None:
            raise ValueError("class_weight needs one class for each sample. With several labels, use sample_weight.")
        self.classes_ = np.arange(y.shape[1])
        self._fit(features, y.astype(np.float32), weights, Labels(), y.shape[1])

    def _strata(self, targets: np.ndarray) -> np.ndarray | None:
        """Unless some class is too rare to be on both sides."""
        if self._is_multilabel:
            return None
        counts = np.unique(targets, return_counts=True)[1]
        smaller_side = min(self.validation_fraction, 1 - self.validation_fraction) * len(targets)
        return targets if counts.min() > 1 and smaller_side >= len(counts) else None
