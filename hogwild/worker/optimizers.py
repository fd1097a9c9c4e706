"""Builds a learner's optimizers, and saves and loads their private state."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hogwild import optim
from hogwild.checkpoint.format import SharedState
from hogwild.jit.update.shared import Layout, SharedOptimizer
from hogwild.model.sharing import sparse_tables
from hogwild.optim.rules import RULES
from hogwild.runtime import internals
from hogwild.runtime.nested import leaves

StateLayout = dict[str, Layout]
_MODES = ("eval", "train")


class ResumeError(ValueError):
    """Says how the run that saved differs from the one that resumes."""


class Optimizers:
    def __init__(self, model: nn.Module, factory: Callable | None, allow_closures: bool = False) -> None:
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self._names = {parameter: name for name, parameter in self.parameters.items()}
        self.sparse = sparse_tables(model)
        default = optim.Adam if self.sparse else torch.optim.Adam  # torch's own refuses sparse gradients
        with internals.without_importing_dynamo():
            self.built = (factory or default)(list(self._names))
        self.all: list[Optimizer] = leaves(self.built)
        self._check(allow_closures)
        for optimizer in self.all if all(name.is_cpu for name in self._names) else ():
            internals.skip_accelerator_probe(optimizer)
        self._scheduled: set[str] = set()
        self._writer = 0
        self.with_modes = [
            optimizer for optimizer in self.all if all(callable(getattr(optimizer, name, None)) for name in _MODES)
        ]
        """Those that keep other weights for evaluation than for training, as schedule-free optimizers do."""
        self.note_settings()
        self._shared: dict[Tensor, dict[str, Tensor]] = {}

    def note_settings(self) -> None:
        """Take the groups as they are now for those that the run began with."""
        self._given = [[_numbers_in(group) for group in optimizer.param_groups] for optimizer in self.all]
        self._initial = [[dict(group) for group in optimizer.param_groups] for optimizer in self.all]

    @contextmanager
    def scheduling(self) -> Iterator[None]:
        """Settings that change inside the block are not saved, since a resumed run's schedulers set them again."""
        before = [(group, dict(group)) for optimizer in self.all for group in optimizer.param_groups]
        yield
        self._scheduled.update(key for group, old in before for key in group if group[key] is not old.get(key))

    def set_training(self, training: bool) -> None:
        for optimizer in self.with_modes:
            getattr(optimizer, _MODES[training])()

    def shared_layout(self) -> StateLayout:
        """The state that all workers can share, by parameter name."""
        return {
            self._names[parameter]: optimizer.state_layout(parameter, group)
            for optimizer in self.all
            if isinstance(optimizer, SharedOptimizer)
            for group in optimizer.param_groups
            for parameter in group["params"]
        }

    def use_shared_state(self, shared: SharedState, writer: int) -> None:
        self._writer = writer
        self._shared = {self.parameters[name]: state for name, state in shared.items() if name in self.parameters}
        self._attach_shared_state()

    def _attach_shared_state(self) -> None:
        for optimizer in self.all:
            if isinstance(optimizer, SharedOptimizer) and self._shared:
                shared = [parameter for parameter in _parameters(optimizer) if parameter in self._shared]
                optimizer.use_shared_state({parameter: self._shared[parameter] for parameter in shared}, self._writer)

    def gradients(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None}

    def load_gradients(self, gradients: dict[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            self.parameters[name].grad = gradient.to(self.parameters[name].device, copy=True)

    def describe(self) -> str:
        return ", ".join(
            f"{_name_of(optimizer)} on {[len(group['params']) for group in optimizer.param_groups]} parameters"
            for optimizer in self.all
        )

    @internals.without_importing_dynamo()
    def state_dict(self) -> list[dict[str, Any] | None]:
        """Of a group's settings only those that the optimizer changed itself, so a resumed run takes new ones."""
        states: list[dict[str, Any] | None] = []
        for optimizer, initial_groups, given in zip(self.all, self._initial, self._given, strict=True):
            drift = [
                {
                    key: value
                    for key, value in group.items()
                    if (key not in initial or value is not initial[key]) and key not in self._scheduled
                }
                for group, initial in zip(optimizer.param_groups, initial_groups, strict=False)
            ]
            state = {**optimizer.state_dict(), "param_groups": drift, "names": self._names_in(optimizer)}
            state["given"] = given
            state["added_groups"] = [
                {**group, "params": [self._names[parameter] for parameter in group["params"]]}
                for group in optimizer.param_groups[len(initial_groups) :]
            ]
            # The caller saves what is shared. A layer that was frozen at the start has state of its own.
            shared = {index for index, parameter in enumerate(_parameters(optimizer)) if parameter in self._shared}
            state["state"] = {key: value for key, value in state["state"].items() if key not in shared}
            states.append(state)
        return states

    @internals.without_importing_dynamo()
    def load_state_dict(self, states: list[dict[str, Any] | None], grown: dict[str, int] | None = None) -> None:
        """`grown` has the earlier number of rows of tables that have more now."""
        for index, (optimizer, state) in enumerate(zip(self.all, states, strict=True)):
            if state is None:
                continue
            known_groups = len(optimizer.param_groups) - len(self._initial[index])
            for added in state.get("added_groups", [])[known_groups:]:
                optimizer.add_param_group({**added, "params": [self.parameters[name] for name in added["params"]]})
            groups = optimizer.state_dict()["param_groups"]
            drifts = _drifts_that_hold(state, self._given[index])
            for group, drift in zip(groups, drifts, strict=False):
                group.update(drift)
            names = self._names_in(optimizer)
            saved_names = state.get("names") or self._names_in(optimizer)
            odd = sorted(set(names) ^ set(saved_names))
            if odd:
                difference = "did not train" if odd[0] in names else "also trained"
                raise ResumeError(f"its {type(optimizer).__name__} {difference} `{odd[0]}`")
            indices = {name: index for index, name in enumerate(names)}
            by_place = {
                indices[saved_names[key]] if isinstance(key, int) else key: value
                for key, value in state["state"].items()
            }
            for name in (name for name in grown or {} if indices.get(name) in by_place):
                by_place[indices[name]] = self._grow(optimizer, name, by_place[indices[name]], (grown or {})[name])
            torch_state = {key: value for key, value in state.items() if key not in ("names", "added_groups", "given")}
            optimizer.load_state_dict({**torch_state, "state": by_place, "param_groups": groups})
            self._complete_state(optimizer)
            self._initial[index] = [
                {key: value for key, value in group.items() if key not in drift}
                for group, drift in zip(optimizer.param_groups, drifts, strict=False)
            ]
        self._attach_shared_state()

    def _grow(self, optimizer: Optimizer, name: str, state: dict[str, Any], rows: int) -> dict[str, Any]:
        """New rows get the state that a new optimizer has."""
        parameter = self.parameters[name]
        grown = dict(state)
        fresh = optimizer.state.get(parameter, {})
        if isinstance(optimizer, SharedOptimizer):
            group = next(
                group for group in optimizer.param_groups if any(grouped is parameter for grouped in group["params"])
            )
            optimizer.table_of(parameter, group, fresh)
        for key, value in state.items():
            if key != "step" and isinstance(value, Tensor) and value.shape[:1] == (rows,):
                shape = (len(parameter), *value.shape[1:])
                if value.is_sparse:
                    grown[key] = torch.sparse_coo_tensor(
                        *internals.sparse_parts(value), shape, check_invariants=False, device=value.device
                    )
                else:
                    grown[key] = torch.cat(
                        [value, (fresh[key].cpu() if key in fresh else value.new_zeros(shape))[rows:]]
                    )
        return grown

    def _names_in(self, optimizer: Optimizer) -> list[str]:
        return [self._names[parameter] for parameter in _parameters(optimizer)]

    def _complete_state(self, optimizer: Optimizer) -> None:
        """Add the state that new settings need, such as a momentum. It starts at zero, as in a new optimizer."""
        if not type(optimizer).__module__.startswith("torch.optim."):
            return
        for group in optimizer.param_groups:
            for parameter in filter(optimizer.state.get, group["params"]):
                state = optimizer.state[parameter]
                (shape, needed) = _state_after_a_step(optimizer, group, parameter)
                for key in (key for key, value in needed.items() if isinstance(value, Tensor) and value.shape == shape):
                    if key != "step" and _state(state, key, parameter).shape != parameter.shape:
                        raise ResumeError(
                            f"its optimizer had other parameters in the place of `{self._names[parameter]}`"
                        )

    def _check(self, allow_closures: bool) -> None:
        if not self.all or not all(isinstance(optimizer, Optimizer) for optimizer in self.all):
            raise TypeError(
                f"optimizer(params) must return an optimizer, or a list or dict of them, not {self.built!r}."
            )
        for optimizer in self.all:
            if needs_closure(optimizer) and not allow_closures:
                raise TypeError(
                    f"{type(optimizer).__name__} needs a closure. Pass a `step` that gives it one, in place of `loss`."
                )
            for parameter in _parameters(optimizer):
                if parameter not in self._names:
                    raise ValueError(
                        f"`optimizer` holds a tensor of shape {tuple(parameter.shape)} that is no parameter of the "
                        "model, so its training would be lost. Make it one, or use the `params` that are passed in."
                    )


def _numbers_in(group: dict[str, Any]) -> dict[str, float | tuple]:
    """Its settings, as far as a checkpoint can compare them."""
    numbers: dict[str, float | tuple] = {}
    for key, value in group.items():
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1):
            numbers[key] = float(value)
        elif type(value) is tuple and all(isinstance(part, int | float) for part in value):
            numbers[key] = tuple(map(float, value))
    return numbers


def _drifts_that_hold(state: dict[str, Any], given: list[dict[str, float | tuple]]) -> list[dict[str, Any]]:
    """What the steps made of a setting holds, unless this call gives it another value than the saved run was given."""
    return [
        {key: value for key, value in drift.items() if before.get(key) == now.get(key)}
        for drift, before, now in zip(state["param_groups"], state.get("given", given), given, strict=False)
    ]


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _name_of(optimizer: Optimizer) -> str:
    """As checkpoints have it."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, SharedOptimizer):
        return name
    return f"hogwild.optim.{name.removeprefix('Shared') if type(optimizer) in RULES else name}"


def _state(state: dict[str, Any], key: str, parameter: Tensor) -> Tensor:
    if state.get(key) is None:
        state[key] = torch.zeros_like(parameter)
    return state[key]


def _state_after_a_step(optimizer: Optimizer, group: dict[str, Any], like: Tensor) -> tuple[torch.Size, dict]:
    """The shape of a tiny stand-in for a parameter, and the state that these settings give it."""
    stand_in = like.detach().new_ones([3] * like.dim())
    trial = copy.copy(optimizer)
    stand_in.grad = stand_in.clone()
    trial.state = defaultdict(dict)
    trial.param_groups = [{**group, "params": [stand_in]}]
    with suppress(Exception):  # some, such as SparseAdam, take no such step. Their state never depends on settings.
        internals.bare_step(trial)
    return stand_in.shape, trial.state[stand_in] if like.dim() else {}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
