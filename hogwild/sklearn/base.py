"""What the classifier and the regressor have in common."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import cloudpickle
import numpy as np
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Interval, Options, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor, nn

from hogwild.estimation.objectives import Matrix, Objective, ValidationScore, WeightedLoss, outputs_of
from hogwild.estimation.recipe import Recipe
from hogwild.results import Evaluation, Result
from hogwild.sklearn.stopping import SCORE, Convergence
from hogwild.trainer import train

_AUTO_BATCH_SIZE = 200
_MOST_VALUES_MADE_DENSE = 1 << 25
_USERS_CODE = ("module", "train_options", "module_", "result_")
_PACKED = "_users_code"
_OWN_ARGUMENTS = ("model", "data", "loss", "step", "collate", "subsets")


class NetworkEstimator(BaseEstimator):
    hidden_layer_sizes: Sequence[int] | int
    module: Callable | None
    alpha: float
    learning_rate_init: float
    batch_size: int | str
    max_iter: int
    tol: float
    early_stopping: bool
    validation_fraction: float
    n_iter_no_change: float
    n_estimators: int
    n_jobs: int | None
    random_state: int | np.random.RandomState | None
    verbose: int
    train_options: dict[str, Any] | None
    module_: nn.Module

    _parameter_constraints: dict[str, list] = {
        "hidden_layer_sizes": ["array-like", Interval(Integral, 1, None, closed="left")],
        "module": [callable, None],
        "alpha": [Interval(Real, 0, None, closed="left")],
        "learning_rate_init": [Interval(Real, 0, None, closed="neither")],
        "batch_size": [StrOptions({"auto"}), Interval(Integral, 1, None, closed="left")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "early_stopping": ["boolean"],
        "validation_fraction": [Interval(Real, 0, 1, closed="left")],
        "n_iter_no_change": [Interval(Integral, 1, None, closed="left"), Options(Real, {math.inf})],
        "n_estimators": [Interval(Integral, 1, None, closed="left")],
        "n_jobs": [Integral, None],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
        "train_options": [dict, None],
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.non_deterministic = self.n_jobs not in (None, 1) and self.n_estimators == 1
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` takes no lambda, and of a class from a script or notebook it would store only the name."""
        state = dict(super().__getstate__())
        state[_PACKED] = cloudpickle.dumps({name: state.pop(name) for name in _USERS_CODE if name in state})
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        plain = {name: value for name, value in state.items() if name != _PACKED}
        super().__setstate__(plain | cloudpickle.loads(state[_PACKED]))

    def _validated(self, X: Any, y: Any, sample_weight: Any, **checks: bool) -> tuple[Matrix, np.ndarray, np.ndarray]:
        """The start of a fit. If that fails, no earlier model is left beside the new classes."""
        self._validate_params()
        if hasattr(self, "module_"):
            del self.module_
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float32, order="C", multi_output=True, **checks)
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        return X, y.toarray() if sparse.issparse(y) else y, weights

    def _fit(
        self, features: Matrix, targets: np.ndarray, weights: np.ndarray, objective: Objective, outputs: int
    ) -> None:
        if not weights.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        if sparse.issparse(features) and math.prod(features.shape) <= _MOST_VALUES_MADE_DENSE:
            features = sparse.csr_array(features).toarray()  # only a dense batch is replayed
        random = check_random_state(self.random_state)
        options = self._options(random)
        if self.early_stopping:
            parts = self._split(features, targets, weights, random)
            features, targets, weights = parts[0::2]
            options |= {"evaluate": ValidationScore(objective, *parts[1::2]), "maximize": SCORE}
            options["patience"] = int(min(self.n_iter_no_change, self.max_iter)) + 1
        options = self._with_train_options(options, len(targets))
        decay = self.alpha / (options["batch_size"] * weights.mean())
        recipe = Recipe(
            self.module, [features.shape[1], *self._hidden_sizes(), outputs], self.learning_rate_init, decay
        )
        columns: tuple = (features, targets)
        if np.ptp(weights):
            columns += ((weights / weights.mean()).astype(np.float32),)
        loss = WeightedLoss(objective, takes_sparse=self.module is None)
        try:
            result = train(recipe.model, columns, loss, **{"optimizer": recipe.optimizer, **options})
        except FloatingPointError as error:
            raise ValueError(f"Training gave numbers that are not finite, so scale the data: {error}") from error
        self._keep(result)

    def _split(self, features: Matrix, targets: np.ndarray, weights: np.ndarray, random: np.random.RandomState) -> list:
        """Each of the three for training and for validation. Samples that count for nothing are left out."""
        rows = np.flatnonzero(weights)
        strata = self._strata(targets[rows])
        parts = train_test_split(rows, test_size=self.validation_fraction, random_state=random, stratify=strata)
        if len(parts[1]) < 2:
            raise ValueError("The validation set is too small. Raise validation_fraction, or give more samples.")
        return [column[part] for column in (features, targets, weights) for part in parts]

    def _strata(self, targets: np.ndarray) -> np.ndarray | None:
        return None

    def _options(self, random: np.random.RandomState) -> dict[str, Any]:
        options: dict[str, Any] = {
            "epochs": self.max_iter,
            "eval_every": "epoch",
            "seed": random.randint(2**31 - 1),
            "progress": bool(self.verbose),
            "workers": self._workers(),
        }
        if self.n_estimators > 1:
            options |= {"mode": "independent", "members": self.n_estimators}
        return options

    def _workers(self) -> int | None:
        if self.n_jobs == -1:
            return None  # `train` takes as many as the model can learn with
        return 0 if self.n_jobs in (None, 1) else effective_n_jobs(self.n_jobs)

    def _with_train_options(self, options: dict[str, Any], samples: int) -> dict[str, Any]:
        given = dict(self.train_options or {})
        for name in _OWN_ARGUMENTS:
            if name in given:
                raise ValueError(
                    f"train_options cannot hold {name!r}, which fit() decides. Call hogwild.train instead."
                )
        has_converged = Convergence(self.tol, self.n_iter_no_change)
        users_callback = given.pop("callback", lambda _: False)

        def callback(evaluation: Evaluation) -> bool:
            return any([has_converged(evaluation), users_callback(evaluation)])

        batch_size = min(samples, _AUTO_BATCH_SIZE if isinstance(self.batch_size, str) else self.batch_size)
        drop_last = self.module is not None and samples % batch_size == 1  # BatchNorm cannot train on one sample
        return options | {"batch_size": batch_size, "drop_last": drop_last, "callback": callback} | given

    def _hidden_sizes(self) -> list[int]:
        sizes = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"hidden_layer_sizes must be whole numbers > 0, got {self.hidden_layer_sizes}.")
        return sizes

    def _keep(self, result: Result) -> None:
        self.result_ = result
        self.loss_curve_ = [evaluation.train["loss"] for evaluation in result.history]
        self.loss_ = self.loss_curve_[-1]
        self.n_iter_ = len(result.history)
        self.validation_scores_ = None
        if self.early_stopping:
            self.validation_scores_ = [evaluation.metrics.get(SCORE) for evaluation in result.history]
        self.module_ = result.model.eval()
        if result.stopped == "epochs":
            message = f"Maximum iterations ({self.max_iter}) reached, and the loss has not converged yet."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _outputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        features = validate_data(self, X, accept_sparse="csr", dtype=np.float32, reset=False)
        # In float64, a row's result does not depend on the rows that come with it. A user's module may not take that.
        return outputs_of(self.module_ if self.module else copy.deepcopy(self.module_).double(), features)
