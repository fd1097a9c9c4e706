"""`Classifier`."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, column_or_1d, compute_class_weight
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted

from hogwild.estimation.objectives import Classes, Labels, Objective
from hogwild.estimation.outputs import Matrix
from hogwild.sklearn.base import NetworkEstimator, Samples


class Classifier(ClassifierMixin, NetworkEstimator):
    """A neural network that tells classes apart. By default it is the one that `MLPClassifier` builds.

    A parameter that `MLPClassifier` has too means the same here. The others are:

    Args:
        dropout: The share of the hidden values that each training step sets to zero.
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
        activation: str = "relu",
        *,
        dropout: float = 0.0,
        module: Callable | None = None,
        alpha: float = 1e-4,
        learning_rate_init: float = 1e-3,
        batch_size: int | str = "auto",
        max_iter: int = 200,
        shuffle: bool = True,
        warm_start: bool = False,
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
        self.activation = activation
        self.dropout = dropout
        self.module = module
        self.alpha = alpha
        self.learning_rate_init = learning_rate_init
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.shuffle = shuffle
        self.warm_start = warm_start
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

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """`y` has a class for each row, or a column of 0 and 1 for each label. `X_val` is for `early_stopping`."""
        goes_on = self._begin(self.warm_start)
        features, y, weights = self._validated(X, y, sample_weight, reset=not goes_on)
        y = _as_labels(y)
        classes = _classes_in(y)
        if goes_on:
            self._refuse_other_classes(classes)
        else:
            self.classes_ = classes
            self._is_multilabel = y.ndim == 2
        self._fit(self._encoded(features, y, weights), self._validation_set(X_val, y_val, sample_weight_val))
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """One epoch on these samples. The first call needs all `classes` that will come."""
        goes_on = self._begin(True)
        self._refuse_unsuited_for_partial_fit()
        if self.class_weight == "balanced":
            raise ValueError("partial_fit cannot know balanced weights. Pass a dict, from compute_class_weight().")
        if classes is None and not goes_on:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        features, y, weights = self._validated(X, y, sample_weight, reset=not goes_on)
        y = _as_labels(y)
        if not goes_on:
            self._is_multilabel = y.ndim == 2
            self.classes_ = _classes_in(y if self._is_multilabel else np.asarray(classes))
        elif classes is not None and not self._is_multilabel:
            self._refuse_other_classes(np.unique(classes))
        self._partial_fit(self._encoded(features, y, weights))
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

    def _refuse_other_classes(self, classes: np.ndarray) -> None:
        if not np.array_equal(classes, self.classes_):
            raise ValueError(f"Training can only go on with the same classes, {self.classes_}, and not with {classes}.")

    def _objective(self, targets: np.ndarray) -> tuple[Objective, int]:
        count = len(self.classes_)
        if self._is_multilabel:
            return Labels(), count
        return Classes(count), 1 if count == 2 and self.module is None else count

    def _encoded(self, features: Matrix, y: np.ndarray, weights: np.ndarray) -> Samples:
        y = _as_labels(y)
        if y.shape[1:] != ((len(self.classes_),) if self._is_multilabel else ()):
            raise ValueError(f"y has the shape {y.shape}, but the labels had other columns before.")
        if self._is_multilabel:
            self._check_labels(y)
            return Samples(features, y.astype(np.float32), weights)
        present, targets = np.unique(y, return_inverse=True)
        numbers = {label: number for number, label in enumerate(self.classes_.tolist())}
        unknown = [label for label in present.tolist() if label not in numbers]
        if unknown:
            raise ValueError(f"y has the classes {unknown}, which are not among {self.classes_}.")
        targets = np.array([numbers[label] for label in present.tolist()])[targets]
        return Samples(features, targets, weights * self._class_weights(targets, weights))

    def _class_weights(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For each sample."""
        if self.class_weight == "balanced":
            totals = np.bincount(targets, weights)
            return totals.sum() / (max(1, np.count_nonzero(totals)) * np.where(totals > 0, totals, 1)[targets])
        by_class = compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_)
        if by_class.min() < 0:
            raise ValueError(f"class_weight must hold no negative weight, got {self.class_weight}.")
        return by_class[targets]

    def _check_labels(self, y: np.ndarray) -> None:
        if type_of_target(y) != "multilabel-indicator" or not np.isin(y, (0, 1)).all():
            raise ValueError("y has several columns, so each must hold 0 and 1. For more, use MultiOutputClassifier.")
        if self.class_weight is not None:
            raise ValueError("class_weight needs one class for each sample. With several labels, use sample_weight.")

    def _strata(self, targets: np.ndarray) -> np.ndarray | None:
        """Unless some class is too rare to be on both sides."""
        if self._is_multilabel:
            return None
        counts = np.unique(targets, return_counts=True)[1]
        smaller_side = min(self.validation_fraction, 1 - self.validation_fraction) * len(targets)
        return targets if counts.min() > 1 and smaller_side >= len(counts) else None


def _as_labels(y: np.ndarray) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] == 1:
        y = column_or_1d(y, warn=True)
    check_classification_targets(y)
    return y


def _classes_in(y: np.ndarray) -> np.ndarray:
    return np.arange(y.shape[1]) if y.ndim == 2 else np.unique(y)
