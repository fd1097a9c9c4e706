"""The parameters of the estimators: what they may be, which of them exclude each other, and how they are pickled."""

import inspect
import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, Self

import cloudpickle
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, Options, StrOptions
from torch import nn

from hogwild.estimation.recipe import ACTIVATIONS

_USERS_CODE = ("module", "train_options", "module_", "result_", "_learners")
_PACKED = "_users_code"
_MODULE_PREFIX = "module__"
_OVERRULED = {
    "optimizer": ("learning_rate_init", "alpha"),
    "batch_size": ("batch_size",),
    "shuffle": ("shuffle",),
    "epochs": ("max_iter",),
    "seed": ("random_state",),
    "workers": ("n_jobs",),
    "members": ("n_estimators",),
    "progress": ("verbose",),
}
"""The parameters that each of the `train_options` leaves without effect."""


class NetworkParameters(BaseEstimator):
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
    # A pickle of release 0.3.0 lacks these.
    activation: str = "relu"
    dropout: float = 0.0
    shuffle: bool = True
    warm_start: bool = False

    _parameter_constraints: dict[str, list] = {
        "hidden_layer_sizes": ["array-like", Interval(Integral, 1, None, closed="left")],
        "activation": [StrOptions(set(ACTIVATIONS))],
        "dropout": [Interval(Real, 0, 1, closed="left")],
        "shuffle": ["boolean"],
        "warm_start": ["boolean"],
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
        return super().get_params(deep) | {
            _MODULE_PREFIX + name: value for name, value in self._module_arguments().items()
        }

    def set_params(self, **params: Any) -> Self:
        self._take_module_arguments({name: value for name, value in params.items() if name.startswith(_MODULE_PREFIX)})
        return super().set_params(
            **{name: value for name, value in params.items() if not name.startswith(_MODULE_PREFIX)}
        )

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
        return {
            name[len(_MODULE_PREFIX) :]: value for name, value in vars(self).items() if name.startswith(_MODULE_PREFIX)
        }

    def _refuse_idle_parameters(self) -> None:
        defaults = inspect.signature(type(self).__init__).parameters
        overruled = {f"train_options[{name!r}]": _OVERRULED.get(name, ()) for name in self.train_options or {}}
        if self.module is not None:
            overruled["module"] = ("hidden_layer_sizes", "activation", "dropout")
        for cause, names in overruled.items():
            for name in filter(defaults.__contains__, names):
                if not np.array_equal(getattr(self, name), defaults[name].default):
                    raise ValueError(f"`{name}` would have no effect beside {cause}. Leave one of them out.")
        for name in self._module_arguments() if self.module is None or isinstance(self.module, nn.Module) else ():
            raise ValueError(f"`{_MODULE_PREFIX}{name}` needs a class or a function as `module`, to be passed to.")

    def _hidden_sizes(self) -> list[int]:
        sizes = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"hidden_layer_sizes must be whole numbers > 0, got {self.hidden_layer_sizes}.")
        return sizes
