"""What the classifier and the regressor have in common."""

import inspect
import math
import re
import warnings
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from numbers import Integral, Real
from typing import Any, Self

import cloudpickle
import numpy as np
import torch
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils._param_validation import Interval, Options, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor, nn

from hogwild.estimation.objectives import Amounts, Objective, ValidationScore, WeightedLoss
from hogwild.estimation.outputs import Matrix, outputs_of
from hogwild.estimation.recipe import Recipe
from hogwild.misnamed import refuse_unknown
from hogwild.results import Evaluation, Result
from hogwild.runtime import randomness
from hogwild.sklearn.stopping import SCORE, Convergence, LossCurve
from hogwild.trainer import prepare, train

FLOAT_TYPES = [np.float32, np.float64]
_AUTO_BATCH_SIZE = 200
_MOST_VALUES_MADE_DENSE = 1 << 25
_LARGEST_FLOAT32_GRADIENT = 1e16
"""Adam squares it, and a deep network multiplies it further."""
_LARGEST_FLOAT64_GRADIENT = 1e150
_USERS_CODE = ("module", "train_options", "module_", "result_")
_PACKED = "_users_code"
_MODULE_PREFIX = "module__"
_OWN_ARGUMENTS = ("model", "data", "loss", "step", "collate", "subsets")
_OVERRULED = {
    "optimizer": ("learning_rate_init", "alpha"),
    "batch_size": ("batch_size",),
    "epochs": ("max_iter",),
    "seed": ("random_state",),
    "workers": ("n_jobs",),
    "members": ("n_estimators",),
    "progress": ("verbose",),
}
"""The parameters that each of the `train_options` leaves without effect."""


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
    _undoes_squashing = False
    """An estimator of release 0.3.0 was trained on its module's outputs as they came."""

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

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return super().get_params(deep) | {_MODULE_PREFIX + name: own for name, own in self._module_arguments().items()}

    def set_params(self, **params: Any) -> Self:
        self._take_module_arguments({name: own for name, own in params.items() if name.startswith(_MODULE_PREFIX)})
        return super().set_params(**{name: own for name, own in params.items() if not name.startswith(_MODULE_PREFIX)})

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
        names = [name for name in state if name in _USERS_CODE or name.startswith(_MODULE_PREFIX)]
        state[_PACKED] = cloudpickle.dumps({name: state.pop(name) for name in names})
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        plain = {name: value for name, value in state.items() if name != _PACKED}
        super().__setstate__(plain | cloudpickle.loads(state[_PACKED]))

    def _take_module_arguments(self, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            if not name.startswith(_MODULE_PREFIX):
                raise TypeError(f"{type(self).__name__}() has no parameter {name!r}.")
            setattr(self, name, value)

    def _module_arguments(self) -> dict[str, Any]:
        return {name[len(_MODULE_PREFIX) :]: own for name, own in vars(self).items() if name.startswith(_MODULE_PREFIX)}

    def _refuse_idle_parameters(self) -> None:
        defaults = inspect.signature(type(self).__init__).parameters
        overruled = {f"train_options[{name!r}]": _OVERRULED.get(name, ()) for name in self.train_options or {}}
        if self.module is not None:
            overruled["module"] = ("hidden_layer_sizes",)
        for cause, names in overruled.items():
            for name in filter(defaults.__contains__, names):
                if not np.array_equal(getattr(self, name), defaults[name].default):
                    raise ValueError(f"`{name}` would have no effect beside {cause}. Leave one of them out.")
        for name in self._module_arguments() if self.module is None or isinstance(self.module, nn.Module) else ():
            raise ValueError(f"`{_MODULE_PREFIX}{name}` needs a class or a function as `module`, to be passed to.")

    def _validated(self, X: Any, y: Any, sample_weight: Any, **checks: bool) -> tuple[Matrix, np.ndarray, np.ndarray]:
        """The start of a fit. If that fails, no earlier model is left beside the new classes."""
        self._validate_params()
        self._refuse_idle_parameters()
        if hasattr(self, "module_"):
            del self.module_
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=FLOAT_TYPES, order="C", multi_output=True, **checks)
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        return X, y.toarray() if sparse.issparse(y) else y, weights

    def _fit(
        self, features: Matrix, targets: np.ndarray, weights: np.ndarray, objective: Objective, outputs: int
    ) -> None:
        if not weights.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        dtype = self._float_type(features, targets)
        features = features.astype(dtype, copy=False)  # type: ignore[attr-defined]
        targets = targets.astype(dtype, copy=False) if targets.dtype.kind == "f" else targets
        if sparse.issparse(features) and math.prod(features.shape) <= _MOST_VALUES_MADE_DENSE:
            features = sparse.csr_array(features).toarray()  # only a dense batch is replayed
        random = check_random_state(self.random_state)
        options = self._options(random)
        if self.early_stopping:
            parts = self._split(features, targets, weights, random)
            features, targets, weights = parts[0::2]
            options |= {
                "evaluate": ValidationScore(objective, parts[1], parts[3], parts[5], self.module is None),
                "maximize": SCORE,
            }
            options["patience"] = int(min(self.n_iter_no_change, self.max_iter)) + 1
        options = self._with_train_options(options, len(targets))
        batch_size = options["batch_size"]
        decay = 0.0 if "optimizer" in options else self.alpha / (batch_size * weights.mean())
        sizes = [features.shape[1], *self._hidden_sizes(), outputs]
        torch_type = torch.float32 if dtype is np.float32 else torch.float64
        recipe = Recipe(self.module, sizes, self.learning_rate_init, decay, torch_type, self._module_arguments())
        columns: tuple = (features, targets)
        if np.ptp(weights):
            columns += ((weights / weights.mean()).astype(dtype),)
        loss = WeightedLoss(objective, self.module is None, batch_size, decay)
        curve = LossCurve(
            batch_size, len(targets) % batch_size, decay, outputs if isinstance(objective, Amounts) else 1
        )
        arguments = {"model": recipe.model, "data": columns, "loss": loss, "optimizer": recipe.optimizer, **options}
        # As in scikit-learn, a fit leaves the global generators of NumPy and `random` alone.
        libraries = ["torch"] * (self.module is not None)
        has_users_code = any(map(callable, (self.train_options or {}).values()))
        with nullcontext() if has_users_code else randomness.drawing_only_from(*libraries):
            self._train(arguments, curve)

    def _train(self, arguments: dict[str, Any], curve: LossCurve) -> None:
        history: list[Evaluation] = []
        has_converged = Convergence(self.tol, self.n_iter_no_change)
        users_callback = arguments.get("callback") or (lambda _: False)

        def callback(evaluation: Evaluation) -> bool:
            assert training.model is not None
            curve.note_weights(evaluation, training.model)
            history[:] = training.history
            loss = curve.loss_of(evaluation, history[-2] if len(history) > 1 else None)
            return any([has_converged(evaluation, loss), users_callback(evaluation)])

        training = prepare(arguments | {"callback": callback})
        if arguments.get("run_dir"):
            training.checksum = self._checksum(arguments["data"])
        try:
            result = training.run()
        except FloatingPointError as error:
            raise ValueError(f"Training gave numbers that are not finite, so scale the data: {error}") from error
        except KeyboardInterrupt:
            if training.model is not None and training.counters is not None:
                last = history[-1] if history else Evaluation(0, 0, 0.0, {})
                self._keep(Result(training.model, last.step, last.samples, last.seconds, history, "interrupted"), curve)
            raise
        finally:
            vars(training).clear()  # it and the callback hold each other, and with them the data
        self._keep(result, curve)

    def _float_type(self, features: Any, targets: np.ndarray) -> type:
        """Float32, unless the squares of the gradients would overflow it."""
        inputs = max(1.0, float(features.max()), -float(features.min()))
        errors = max(1.0, float(targets.max()), -float(targets.min()))
        if self.module is None:  # the user's module may scale its inputs itself
            errors = max(errors, inputs)
        if inputs * errors <= _LARGEST_FLOAT32_GRADIENT:
            return np.float32
        if self.module is None and inputs * errors <= _LARGEST_FLOAT64_GRADIENT:
            return np.float64
        raise ValueError(f"The data holds {max(inputs, errors):.3g}, so the gradients would not be finite. Scale it.")

    def _checksum(self, columns: tuple) -> int:
        """Of all that makes a fit another one. Its limits may change."""
        settings = (self.hidden_layer_sizes, self.alpha, self.learning_rate_init, self._module_arguments())
        checksum = zlib.crc32(re.sub(" at 0x[0-9a-f]+", "", repr(settings)).encode())
        for column in columns:
            for array in (column.data, column.indices, column.indptr) if sparse.issparse(column) else [column]:
                checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum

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
        refuse_unknown(train, given)
        wanted = given.pop("batch_size", _AUTO_BATCH_SIZE if isinstance(self.batch_size, str) else self.batch_size)
        batch_size = min(samples, wanted)
        drop_last = self.module is not None and samples % batch_size == 1  # BatchNorm cannot train on one sample
        return options | {"batch_size": batch_size, "drop_last": drop_last} | given

    def _hidden_sizes(self) -> list[int]:
        sizes = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"hidden_layer_sizes must be whole numbers > 0, got {self.hidden_layer_sizes}.")
        return sizes

    def _keep(self, result: Result, curve: LossCurve) -> None:
        self._undoes_squashing = True
        self.result_ = result
        self.loss_curve_ = list(map(curve.loss_of, result.history, [None, *result.history]))
        self.loss_ = self.loss_curve_[-1] if result.history else math.nan
        self.n_iter_ = len(result.history)
        self.validation_scores_ = None
        if self.early_stopping:
            self.validation_scores_ = [evaluation.metrics.get(SCORE) for evaluation in result.history]
        self.module_ = result.model.eval()
        if result.stopped == "epochs":
            message = f"Maximum iterations ({self.max_iter}) reached, and the loss has not converged yet."
            warnings.warn(message, ConvergenceWarning, stacklevel=5)

    def _outputs(self, X: Any, objective: Objective) -> Tensor:
        check_is_fitted(self)
        features = validate_data(self, X, accept_sparse="csr", dtype=FLOAT_TYPES, reset=False)
        if next(self.module_.parameters()).dtype == torch.float32:  # as in training
            features = check_array(features, accept_sparse="csr", dtype=np.float32, input_name="X")
        outputs, squashing = outputs_of(self.module_, features, self.module is None)
        return objective.as_scores(outputs, squashing if self._undoes_squashing else None)
