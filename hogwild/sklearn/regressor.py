"""`Regressor`."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from hogwild.estimation.objectives import Amounts
from hogwild.sklearn.base import FLOAT_TYPES, NetworkEstimator


class Regressor(RegressorMixin, NetworkEstimator):
    """A neural network that predicts numbers, by their squared error. By default it is that of `MLPRegressor`.

    Its parameters and attributes are those of `Classifier`, without `class_weight` and `classes_`.
    """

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
        self.n_estimators = n_estimators
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.train_options = train_options
        self._take_module_arguments(module__arguments)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`y` has a number for each row, or several."""
        features, y, weights = self._validated(X, y, sample_weight, y_numeric=True)
        targets = check_array(y.reshape(len(y), -1), dtype=FLOAT_TYPES[::-1], order="C", input_name="y")
        self._fit(features, targets, weights, Amounts(), targets.shape[1])
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._outputs(X, Amounts()).squeeze(1).numpy()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
