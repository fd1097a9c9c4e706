"""Builds a learner's optimizers, picks their fastest kernels, and saves their private state."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hogwild import optim
from hogwild.checkpoint.format import SharedState
from hogwild.model.sharing import sparse_tables
from hogwild.optim import rows
from hogwild.optim.base import Layout, SharedOptimizer

StateLayout = dict[str, Layout]
_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class Optimizers:
    def __init__(self, model: nn.Module, factory: Callable | None, tune: bool) -> None:
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._tune = tune
        self._sparse = sparse_tables(model)
        default = optim.Adam if self._sparse else torch.optim.Adam  # torch's own refuses sparse gradients
        built = (factory or default)(list(self._names))
        self.all: list[Optimizer] = list(built) if isinstance(built, list | tuple) else [built]
        self._check()
        for optimizer in self.all if tune else []:
            self._fuse(optimizer)
        self._initial = [[dict(group) for group in optimizer.param_groups] for optimizer in self.all]
        self._shares_state = False

    def warm_up(self) -> None:
        """Load the compiled kernels that a step will need, compiling them if no run has before."""
        for optimizer in self.all:
            for parameter in _parameters(optimizer):
                if isinstance(optimizer, SharedOptimizer):
                    optimizer.warm_up(parameter)
                elif self._tune and type(optimizer) is torch.optim.SGD and parameter in self._sparse:
                    rows.warm_up_descent(parameter)

    def shared_layout(self) -> StateLayout:
        """The state that all workers share, by parameter name."""
        return {
            self._names[parameter]: optimizer.state_layout(parameter, group)
            for optimizer in self.all
            if isinstance(optimizer, SharedOptimizer)
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        }

    def use_shared_state(self, shared: SharedState, writer: int) -> None:
        self._shares_state = True
        for optimizer in self.all:
            if isinstance(optimizer, SharedOptimizer):
                names = {parameter: self._names[parameter] for parameter in _parameters(optimizer)}
                optimizer.use_shared_state(
                    {each: shared[name] for each, name in names.items() if name in shared}, writer
                )

    def describe(self) -> str:
        return ", ".join(
            f"{'hogwild.optim.' * isinstance(each, SharedOptimizer)}{type(each).__name__} "
            f"on {[len(group['params']) for group in each.param_groups]} parameters"
            for each in self.all
        )

    def state_dict(self) -> list[dict[str, Any] | None]:
        """Of a group's settings only those that the optimizer changed itself, so a resumed run takes new ones."""
        states: list[dict[str, Any] | None] = []
        for optimizer, initial_groups in zip(self.all, self._initial, strict=True):
            if self._shares_state and isinstance(optimizer, SharedOptimizer):
                states.append(None)
                continue
            drift = [
                {key: value for key, value in group.items() if key not in initial or value is not initial[key]}
                for group, initial in zip(optimizer.param_groups, initial_groups, strict=False)
            ]
            states.append({**optimizer.state_dict(), "param_groups": drift})
        return states

    def load_state_dict(self, states: list[dict[str, Any] | None]) -> None:
        for place, (optimizer, state) in enumerate(zip(self.all, states, strict=True)):
            if state is None:
                continue
            fresh = optimizer.state_dict()["param_groups"]
            groups = [{**group, **drift} for group, drift in zip(fresh, state["param_groups"], strict=True)]
            optimizer.load_state_dict({**state, "param_groups": groups})
            self._initial[place] = [
                {key: value for key, value in group.items() if key not in drift}
                for group, drift in zip(optimizer.param_groups, state["param_groups"], strict=True)
            ]
            _create_momentum(optimizer)

    def _check(self) -> None:
        if not self.all or not all(isinstance(optimizer, Optimizer) for optimizer in self.all):
            raise TypeError(f"optimizer(params) must return an optimizer or a list of them, not {self.all!r}.")
        for optimizer in self.all:
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                raise TypeError(
                    f"{type(optimizer).__name__} needs a closure, which train() does not give. Use another."
                )
            for parameter in _parameters(optimizer):
                if parameter not in self._names:
                    raise ValueError(
                        f"`optimizer` holds a tensor of shape {tuple(parameter.shape)} that is no parameter of the "
                        "model, so its training would be lost. Make it one, or use the `params` that are passed in."
                    )

    def _fuse(self, optimizer: Optimizer) -> None:
        if type(optimizer) not in _FUSABLE:
            return
        for group in optimizer.param_groups:
            chosen = group["fused"] is not None or group["foreach"] is not None
            special = group["differentiable"] or group.get("capturable") or group.get("dampening")
            if not (chosen or special) and all(
                each.dtype in (torch.float32, torch.float64) and each.is_contiguous() and each not in self._sparse
                for each in group["params"]
            ):
                group["fused"] = True
        _create_momentum(optimizer)


def _create_momentum(optimizer: Optimizer) -> None:
    """Fused SGD fails if only some parameters have had a gradient. A zero buffer gives the same first step."""
    for group in optimizer.param_groups if type(optimizer) is torch.optim.SGD else []:
        if group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                if parameter.requires_grad and "momentum_buffer" not in optimizer.state[parameter]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
