"""From a private gradient to a write of the shared weights, in plain torch."""

import cmath
import importlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from hogwild.jit.update import stock
from hogwild.jit.update.gradients import Gradients
from hogwild.jit.update.shared import SharedOptimizer
from hogwild.runtime import internals

WRAPPED_STEP = "_step_of_train"
"""The attribute of an optimizer that names the wrapper which `train` has put around its step."""
_OWN_RATE = (
    "{} sets its own learning rate, which `schedule` and stabilizing must scale. "
    "Leave the rate to `schedule`, or drop that and pass stabilize=False."
)


class Stabilizer(Protocol):
    """Shortens a step, and extrapolates its gradient."""

    previous: dict[Tensor, Tensor]

    def copy(self) -> "Stabilizer": ...

    def damping(self, group: dict[str, Any]) -> float: ...

    def extrapolate(self, parameters: Iterable[Tensor], damping: float) -> None: ...


class TouchedRows(Protocol):
    """Is told which rows an update has moved."""

    def mark(self, parameter: Tensor, rows: Any) -> None: ...

    def marking(self, optimizers: Sequence[Optimizer]) -> AbstractContextManager: ...


@dataclass
class Updater:
    named: Mapping[str, Tensor]
    optimizers: Sequence[Optimizer]
    stabilizer: Stabilizer | None = None
    clip_grad_norm: float | None = None
    touched: TouchedRows | None = None
    where: Callable[[], str] = str
    """Names the learner and its step, for an error."""
    advice: str = "Look for bad samples, or lower the learning rate."
    is_guarded: bool = True
    """False for the user's own loop, where an update does what the optimizer's step does, whatever the gradient."""
    take: Callable[[Optimizer], Any] | None = None
    """Stands in for the `step` of an optimizer that is not known."""

    def __call__(self, gradients: Gradients, rate_scale: float) -> None:
        """Learning rates are scaled for this step only."""
        gradients.store(self.named.values())
        if gradients.loss is not None and all(parameter.grad is None for parameter in self.named.values()):
            raise ValueError(
                "the loss reached no parameter of the model. Compute it with the `model` that is passed in."
            )
        self.check_and_clip(gradients.loss)
        with self.marking_rows():
            for optimizer in self.optimizers:
                self.step_one(optimizer, rate_scale)

    def clear(self) -> None:
        for parameter in self.named.values():
            parameter.grad = None

    def warm_up(self) -> None:
        if not all(map(is_known, self.optimizers)):
            importlib.import_module("torch._dynamo")  # the first step of any of torch's optimizers would

    def highest_rate(self) -> float:
        return max(float(group.get("lr") or 0) for optimizer in self.optimizers for group in optimizer.param_groups)

    def marking_rows(self) -> AbstractContextManager:
        return self.touched.marking(self.optimizers) if self.touched else nullcontext()

    def check_and_clip(self, loss: float | None) -> None:
        name = self._first_non_finite() if self.is_guarded else None
        if name or not math.isfinite(loss or 0):
            what = f"the gradient of `{name}` holds NaN or infinity" if name else "the loss is not finite"
            value = "" if loss is None else f" (loss {loss:.4g})"
            raise FloatingPointError(f"{what} in {self.where()}{value}. The update was not applied. {self.advice}")
        if self.clip_grad_norm is not None:
            self.clip(self.clip_grad_norm)

    def step_one(self, optimizer: Optimizer, rate_scale: float, take: Callable[[Optimizer], Any] | None = None) -> Any:
        """`take` stands in for the optimizer's own `step`."""
        take = take or (internals.bare_step if is_known(optimizer) else self.take or _step)
        if rate_scale == 1 and self.stabilizer is None:
            return take(optimizer)
        groups = optimizer.param_groups
        rates = [group.get("lr") for group in groups]
        if any(rate is None for rate in rates):
            raise ValueError(_OWN_RATE.format(type(optimizer).__name__))
        optimizer.param_groups = [part for group in groups for part in self._scale(group, rate_scale)]
        scaled = [float(group["lr"]) for group in optimizer.param_groups]
        try:
            returned = take(optimizer)
            if scaled != [float(group["lr"]) for group in optimizer.param_groups]:  # it would be undone below
                raise ValueError(_OWN_RATE.format(type(optimizer).__name__))
            return returned
        finally:
            optimizer.param_groups = groups
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def _first_non_finite(self) -> str | None:
        gradients = {name: _values(weight.grad) for name, weight in self.named.items() if weight.grad is not None}
        if cmath.isfinite(sum(gradient.sum().item() for gradient in gradients.values())):
            return None
        # A sum is the cheapest test, but it may also just have overflowed.
        return next((name for name, gradient in gradients.items() if not gradient.isfinite().all()), None)

    def clip(self, limit: float) -> None:
        """As `clip_grad_norm_`, for sparse gradients too."""
        gradients = []
        for parameter in self.named.values():
            if parameter.grad is not None:
                if parameter.grad.is_sparse:  # repeated rows must be added up before they are squared
                    parameter.grad = parameter.grad.coalesce()
                gradients.append(_values(parameter.grad))
        if gradients:
            norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients])
            factor = (limit / (torch.linalg.vector_norm(norms) + 1e-6)).clamp(max=1.0)
            for gradient in gradients:
                gradient.mul_(factor)

    def _scale(self, group: dict[str, Any], rate_scale: float) -> list[dict[str, Any]]:
        group["lr"] = group["lr"] * rate_scale
        if self.stabilizer is None:
            return [group]
        # Sparse updates seldom collide, so they keep their full step.
        reached = [parameter for parameter in group["params"] if parameter.grad is not None]
        dense = [parameter for parameter in reached if not parameter.grad.is_sparse]
        sparse = [parameter for parameter in reached if parameter.grad.is_sparse]
        if not dense:
            return [group]
        damping = self.stabilizer.damping(group)
        self.stabilizer.extrapolate(dense, damping)
        if sparse:
            return [{**group, "params": sparse}, {**group, "params": dense, "lr": group["lr"] * damping}]
        group["lr"] = group["lr"] * damping
        return [group]


def is_known(optimizer: Optimizer) -> bool:
    """Whether its step is exactly one of the rules in `optim`, with none of the user's code around it."""
    return _has_rule(optimizer) and internals.has_bare_step(optimizer, vars(optimizer).get(WRAPPED_STEP))


def is_torchs_or_known(optimizer: Optimizer) -> bool:
    """Whether its step changes nothing but its parameters and its state."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return (is_torchs or _has_rule(optimizer)) and internals.has_bare_step(optimizer, vars(optimizer).get(WRAPPED_STEP))


def is_opaque(optimizer: Optimizer) -> bool:
    """Whether a recording takes its step as one call. Any other step is recorded like the rest of the function."""
    return is_torchs_or_known(optimizer) and internals.has_bare_step(optimizer)


def _has_rule(optimizer: Optimizer) -> bool:
    return type(optimizer) in stock.RULES or (
        isinstance(optimizer, SharedOptimizer) and "kernel" in vars(type(optimizer))
    )


def _step(optimizer: Optimizer) -> None:
    optimizer.step()


def _values(gradient: Tensor) -> Tensor:
    return internals.sparse_values(gradient) if gradient.is_sparse else gradient
