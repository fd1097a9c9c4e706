"""From a private gradient to a write of the shared weights."""

import cmath
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from hogwild.optim import Adagrad, Adam, RMSprop, RowAdagrad
from hogwild.optim.base import SharedOptimizer
from hogwild.runtime import internals
from hogwild.worker.stabilizer import Stabilizer

OWN_OPTIMIZERS = (Adagrad, Adam, RMSprop, RowAdagrad)
_OWN_RATE = (
    "{} sets its own learning rate, which `schedule` and stabilizing must scale. "
    "Leave the rate to `schedule`, or drop that and pass stabilize=False."
)


class Updater:
    def __init__(
        self, parameters: Mapping[str, Tensor], optimizers: Sequence[Optimizer], stabilizer: Stabilizer | None = None
    ) -> None:
        self.named, self._parameters = parameters, list(parameters.values())
        self.optimizers, self.stabilizer = optimizers, stabilizer
        self.any_sparse = False

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def has_gradient(self) -> bool:
        return any(parameter.grad is not None for parameter in self._parameters)

    def first_non_finite(self) -> str | None:
        """The name of a parameter whose gradient holds NaN or infinity."""
        total, self.any_sparse = 0.0, False
        for parameter in self._parameters:
            if (gradient := parameter.grad) is not None:
                self.any_sparse |= gradient.is_sparse
                total += _values(gradient).sum().item()
        if cmath.isfinite(total):
            return None
        # A sum is the cheapest test, but it may also just have overflowed.
        gradients = {name: each.grad for name, each in self.named.items() if each.grad is not None}
        return next((name for name, each in gradients.items() if not _values(each).isfinite().all()), None)

    def clip(self, limit: float, members: int = 1) -> None:
        """As `clip_grad_norm_`. With `members`, each slice along the first dimension is a model of its own."""
        values = []
        for parameter in self._parameters:
            if parameter.grad is not None:
                if parameter.grad.is_sparse:  # repeated rows must be added up before they are squared
                    parameter.grad = parameter.grad.coalesce()
                values.append(_values(parameter.grad))
        if values:
            norms = torch.stack([torch.linalg.vector_norm(each.reshape(members, -1), dim=1) for each in values])
            factor = (limit / (torch.linalg.vector_norm(norms, dim=0) + 1e-6)).clamp(max=1.0)
            for each in values:
                each.mul_(factor.view(-1, *[1] * (each.dim() - 1)) if members > 1 else factor[0])

    def step(self, rate_scale: float) -> None:
        """Call `first_non_finite` before. Learning rates are scaled for this step only."""
        for optimizer in self.optimizers:
            self.step_one(optimizer, rate_scale)

    def step_one(self, optimizer: Optimizer, rate_scale: float, take: Callable[[Optimizer], Any] | None = None) -> Any:
        """`take` stands in for the optimizer's own `step`."""
        take = take or _step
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

    def _scale(self, group: dict[str, Any], rate_scale: float) -> list[dict[str, Any]]:
        group["lr"] = group["lr"] * rate_scale
        if self.stabilizer is None:
            return [group]
        # Sparse updates seldom collide, so they keep their full step.
        dense = [each for each in group["params"] if each.grad is not None and not each.grad.is_sparse]
        sparse = [each for each in group["params"] if each.grad is not None and each.grad.is_sparse]
        if not dense:
            return [group]
        damping = self.stabilizer.damping(group)
        self.stabilizer.extrapolate(dense, damping)
        if sparse:
            return [{**group, "params": sparse}, {**group, "params": dense, "lr": group["lr"] * damping}]
        group["lr"] = group["lr"] * damping
        return [group]


def _step(optimizer: Optimizer) -> None:
    own = type(optimizer) in OWN_OPTIMIZERS  # a subclass may wrap `step`
    if own and not internals.has_step_hooks(optimizer):
        SharedOptimizer.bare_step(cast(SharedOptimizer, optimizer))
    else:
        optimizer.step()


def _values(gradient: Tensor) -> Tensor:
    return internals.sparse_values(gradient) if gradient.is_sparse else gradient
