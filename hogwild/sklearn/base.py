"""How the classifier and the regressor are fitted."""

import math
import re
import warnings
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor, nn

from hogwild.data.sources import IndexedSource, source_of
from hogwild.ensemble import Ensemble
from hogwild.estimation.incremental import IncrementalLearner
from hogwild.estimation.objectives import Objective, ValidationScore, WeightedLoss
from hogwild.estimation.outputs import Matrix, members_of, outputs_of
from hogwild.estimation.recipe import Recipe
from hogwild.misnamed import refuse_unknown
from hogwild.results import Evaluation, Result
from hogwild.runtime import randomness
from hogwild.sklearn.parameters import NetworkParameters
from hogwild.sklearn.stopping import SCORE, Convergence, LossCurve
from hogwild.trainer import prepare, train

FLOAT_TYPES = [np.float32, np.float64]
_AUTO_BATCH_SIZE = 200
_MOST_VALUES_MADE_DENSE = 1 << 25
_LARGEST_FLOAT32_GRADIENT = 1e16
"""Adam squares it, and a deep network multiplies it further."""
_LARGEST_FLOAT64_GRADIENT = 1e150
_OWN_ARGUMENTS = ("model", "data", "loss", "step", "collate", "subsets")
_FOR_PARTIAL_FIT = ("optimizer", "batch_size", "shuffle", "drop_last")


class Samples(NamedTuple):
    features: Matrix
    targets: np.ndarray
    weights: np.ndarray


class NetworkEstimator(NetworkParameters):
    module_: nn.Module
    _undoes_squashing = False
    """An estimator of release 0.3.0 was trained on its module's outputs as they came."""
    _learners: Sequence[IncrementalLearner] = ()

    def _encoded(self, features: Matrix, y: np.ndarray, weights: np.ndarray) -> Samples:
        raise NotImplementedError

    def _objective(self, targets: np.ndarray) -> tuple[Objective, int]:
        """With the number of the network's outputs."""
        raise NotImplementedError

    def _begin(self, goes_on: bool) -> bool:
        """Whether there is a fit to go on from. If a new one fails, no earlier model is left beside its classes."""
        self._validate_params()
        self._refuse_idle_parameters()
        if not goes_on:
            self.__dict__.pop("module_", None)
            self.__dict__.pop("_learners", None)
        return self.__sklearn_is_fitted__()

    def _validated(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> tuple[Matrix, np.ndarray, np.ndarray]:
        checks = {"accept_sparse": "csr", "dtype": FLOAT_TYPES, "order": "C", "multi_output": True}
        X, y = validate_data(self, X, y, reset=reset, y_numeric=is_regressor(self), **checks)
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        return X, y.toarray() if sparse.issparse(y) else y, weights

    def _validation_set(self, X_val: Any, y_val: Any, sample_weight_val: Any) -> Samples | None:
        if X_val is None and y_val is None and sample_weight_val is None:
            return None
        if X_val is None or y_val is None:
            raise ValueError("A validation set needs both X_val and y_val.")
        if not self.early_stopping:
            raise ValueError("X_val and y_val would have no effect, since early_stopping is False. Set it to True.")
        validation = self._encoded(*self._validated(X_val, y_val, sample_weight_val, reset=False))
        if not validation.weights.any():
            raise ValueError("sample_weight_val must contain at least one non-zero number.")
        return validation

    def _fit(self, samples: Samples, validation: Samples | None) -> None:
        objective, outputs = self._objective(samples.targets)
        samples = self._converted(samples)
        random = check_random_state(self.random_state)
        options = self._options(random)
        if self.early_stopping:
            if validation is None:
                samples, validation = self._split(samples, random)
            options["evaluate"] = ValidationScore(objective, *validation, self.module is None)
            options["maximize"] = SCORE
            options["patience"] = int(min(self.n_iter_no_change, self.max_iter)) + 1
        options = self._with_train_options(options, len(samples.targets))
        recipe, loss = self._recipe_and_loss(samples, options)
        short_batch_size = len(samples.targets) % loss.batch_size
        curve = LossCurve(loss.batch_size, short_batch_size, loss.decay, outputs if is_regressor(self) else 1)
        arguments = {"model": recipe.model, "data": _columns(samples), "loss": loss, "optimizer": recipe.optimizer}
        with self._own_draws():
            self._train(arguments | options, curve)

    def _refuse_unsuited_for_partial_fit(self) -> None:
        if self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True.")
        for name in self.train_options or ():
            if name not in _FOR_PARTIAL_FIT:
                raise ValueError(f"train_options[{name!r}] would have no effect in partial_fit. Leave it out.")

    def _partial_fit(self, samples: Samples) -> None:
        _, outputs = self._objective(samples.targets)
        samples = self._converted(samples)
        options = self._with_train_options({"shuffle": self.shuffle}, len(samples.targets))
        recipe, loss = self._recipe_and_loss(samples, options)
        source = source_of(_columns(samples), loss.batch_size, options["shuffle"], None, options["drop_last"])
        assert isinstance(source, IndexedSource)
        if not self.__sklearn_is_fitted__():
            self.loss_curve_: list[float] = []
            self._undoes_squashing = True
        with self._own_draws():
            if not self._learners:
                seed = check_random_state(self.random_state).randint(2**31 - 1)
                optimizer = options.get("optimizer")
                members = range(self.n_estimators)
                self._learners = [IncrementalLearner(recipe, optimizer, loss, seed, member) for member in members]
                models = [learner.model for learner in self._learners]
                self.module_ = (Ensemble(models) if len(models) > 1 else models[0]).eval()
            source.use_type_of(self.module_, is_supervised=True)
            divisor = outputs if is_regressor(self) else 1
            losses = [learner.train_epoch(source, loss, recipe.rate, divisor) for learner in self._learners]
        self.loss_ = sum(losses) / len(losses)
        self.loss_curve_.append(self.loss_)
        self.n_iter_ = 1
        self.validation_scores_: list | None = None

    def _converted(self, samples: Samples) -> Samples:
        features, targets, weights = samples
        if not weights.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        dtype = self._float_type(features, targets)
        features = features.astype(dtype, copy=False)  # type: ignore[attr-defined]
        targets = targets.astype(dtype, copy=False) if targets.dtype.kind == "f" else targets
        if sparse.issparse(features) and math.prod(features.shape) <= _MOST_VALUES_MADE_DENSE:
            features = sparse.csr_array(features).toarray()  # only a dense batch is replayed
        return Samples(features, targets, weights)

    def _recipe_and_loss(self, samples: Samples, options: dict[str, Any]) -> tuple[Recipe, WeightedLoss]:
        objective, outputs = self._objective(samples.targets)
        earlier = members_of(self.module_) if self.__sklearn_is_fitted__() else []
        if earlier and len(earlier) != options.get("members", self.n_estimators):
            raise ValueError(f"Training can only go on with n_estimators={len(earlier)}, as before.")
        batch_size = options["batch_size"]
        decay = 0.0 if "optimizer" in options else float(self.alpha / (batch_size * samples.weights.mean()))
        recipe = Recipe(
            module=self.module,
            sizes=[samples.features.shape[1], *self._hidden_sizes(), outputs],
            rate=self.learning_rate_init,
            decay=decay,
            dtype=torch.float32 if samples.features.dtype == np.float32 else torch.float64,
            arguments=self._module_arguments(),
            activation=self.activation,
            dropout=self.dropout,
            earlier=earlier,
        )
        return recipe, WeightedLoss(objective, self.module is None, batch_size, decay)

    def _own_draws(self) -> AbstractContextManager:
        """As in scikit-learn, a fit leaves the global generators of NumPy and `random` alone."""
        if any(map(callable, (self.train_options or {}).values())):
            return nullcontext()
        draws = self.module is not None or self.dropout > 0
        return randomness.drawing_only_from("torch") if draws else randomness.drawing_only_from()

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
        settings: tuple = (self.hidden_layer_sizes, self.alpha, self.learning_rate_init, self._module_arguments())
        if (self.activation, self.dropout) != ("relu", 0):  # so that a folder of release 0.3.0 has the same
            settings += (self.activation, self.dropout)
        checksum = zlib.crc32(re.sub(" at 0x[0-9a-f]+", "", repr(settings)).encode())
        for column in columns:
            for array in (column.data, column.indices, column.indptr) if sparse.issparse(column) else [column]:
                checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum

    def _split(self, samples: Samples, random: np.random.RandomState) -> list[Samples]:
        """For training and for validation. Samples that count for nothing are left out."""
        features, targets, weights = samples
        rows = np.flatnonzero(weights)
        strata = self._strata(targets[rows])
        parts = train_test_split(rows, test_size=self.validation_fraction, random_state=random, stratify=strata)
        if len(parts[1]) < 2:
            raise ValueError("The validation set is too small. Raise validation_fraction, or give more samples.")
        return [Samples(features[part], targets[part], weights[part]) for part in parts]

    def _strata(self, targets: np.ndarray) -> np.ndarray | None:
        return None

    def _options(self, random: np.random.RandomState) -> dict[str, Any]:
        options: dict[str, Any] = {
            "epochs": self.max_iter,
            "shuffle": self.shuffle,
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

    def _keep(self, result: Result, curve: LossCurve) -> None:
        self._undoes_squashing = True
        self.result_ = result
        earlier = self.loss_curve_ if self.__sklearn_is_fitted__() else []
        self.loss_curve_ = earlier + list(map(curve.loss_of, result.history, [None, *result.history]))
        self.__dict__.pop("_learners", None)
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


def _columns(samples: Samples) -> tuple:
    features, targets, weights = samples
    if not np.ptp(weights):
        return features, targets
    return features, targets, (weights / weights.mean()).astype(features.dtype)
