"""`Regressor`."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from hogwild.estimation.objectives import Amounts, Objective
from hogwild.estimation.outputs import Matrix
from hogwild.sklearn.base import FLOAT_TYPES, NetworkEstimator, Samples


class Regressor(RegressorMixin, NetworkEstimator):
    """A neural network that predicts numbers, by their squared error. By default it is that of `MLPRegressor`.

    Its parameters and attributes are those of `Classifier`, without `class_weight` and `classes_`.
    """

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
        """`y` has a number for each row, or several. `X_val` is for `early_stopping`."""
        goes_on = self._begin(self.warm_start)
        samples = self._encoded(*self._validated(X, y, sample_weight, reset=not goes_on))
        validation = self._validation_set(X_val, y_val, sample_weight_val)
        if validation and validation.targets.shape[1] != samples.targets.shape[1]:
            raise ValueError("y_val must have as many columns as y.")
        self._fit(samples, validation)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch on these samples."""
        goes_on = self._begin(True)
        self._refuse_unsuited_for_partial_fit()
        self._partial_fit(self._encoded(*self._validated(X, y, sample_weight, reset=not goes_on)))
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._outputs(X, Amounts()).squeeze(1).numpy()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _encoded(self, features: Matrix, y: np.ndarray, weights: np.ndarray) -> Samples:
        targets = check_array(y.reshape(len(y), -1), dtype=FLOAT_TYPES[::-1], order="C", input_name="y")
        return Samples(features, targets, weights)

    def _objective(self, targets: np.ndarray) -> tuple[Objective, int]:
        return Amounts(), targets.shape[1]
