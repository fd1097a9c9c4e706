"""The public optimizers. Their arguments mean what those of `torch.optim` do.

With `max_norm`, each row that an update has moved is then scaled down to at most that length.
"""

import math
from typing import Any

from torch import Tensor

from hogwild.jit.update.shared import SharedOptimizer

_Accumulators = dict[str, tuple[tuple[int, ...], float]]


class SharedAdagrad(SharedOptimizer):
    """`torch.optim.Adagrad`, with weight decay for sparse gradients too."""

    kernel = "adagrad"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            max_norm=max_norm,
        )

    def accumulators(self, parameter: Tensor, group: dict[str, Any]) -> _Accumulators:
        return {"sum": (tuple(parameter.shape), group["initial_accumulator_value"])}

    def settings(self, group: dict[str, Any], rate: float, step: float, sparse: bool) -> tuple[float, ...]:
        return rate / (1 + (step - 1) * group["lr_decay"]), group["weight_decay"], group["eps"]


class SharedRowAdagrad(SharedAdagrad):
    """Adagrad with one accumulator a row, which sums the mean of the row's squared gradient."""

    kernel = "row_adagrad"

    def accumulators(self, parameter: Tensor, group: dict[str, Any]) -> _Accumulators:
        return {"sum": (tuple(parameter.shape[:1]), group["initial_accumulator_value"])}


class SharedRMSprop(SharedOptimizer):
    """`torch.optim.RMSprop`, without `centered`."""

    kernel = "rmsprop"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(
            params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, max_norm=max_norm
        )

    def accumulators(self, parameter: Tensor, group: dict[str, Any]) -> _Accumulators:
        keys = ["square_avg", "momentum_buffer"] if group["momentum"] else ["square_avg"]
        return dict.fromkeys(keys, (tuple(parameter.shape), 0.0))

    def settings(self, group: dict[str, Any], rate: float, step: float, sparse: bool) -> tuple[float, ...]:
        return (rate, group["weight_decay"], group["eps"], group["alpha"], 1 - group["alpha"], group["momentum"])


class SharedAdam(SharedOptimizer):
    """`torch.optim.Adam` without `amsgrad` on dense gradients, and `torch.optim.SparseAdam` on sparse ones."""

    kernel = "adam"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        max_norm: float | None = None,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"`betas` must be two numbers from 0 to below 1, not {betas}.")
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, max_norm=max_norm)

    def accumulators(self, parameter: Tensor, group: dict[str, Any]) -> _Accumulators:
        return dict.fromkeys(["exp_avg", "exp_avg_sq"], (tuple(parameter.shape), 0.0))

    def settings(self, group: dict[str, Any], rate: float, step: float, sparse: bool) -> tuple[float, ...]:
        first, second = group["betas"]
        correction = math.sqrt(1 - second**step)
        rate = rate * correction / (1 - first**step)
        # Without races sqrt(v) >= floor * |m| (Cauchy-Schwarz). A race can pair a new m with an old v.
        floor = math.sqrt((1 - second) * (1 - first**2 / second)) / (1 - first) if first**2 < second else 0.0
        eps = group["eps"] * (1 if sparse else correction)
        return rate, group["weight_decay"], eps, 1 - first, second, 1 - second, floor


# The public names. The classes have others, since some libraries find every subclass of Optimizer by its name, and
# fail on a second Adam.
Adagrad = SharedAdagrad
RowAdagrad = SharedRowAdagrad
RMSprop = SharedRMSprop
Adam = SharedAdam
RULES = (Adagrad, RowAdagrad, RMSprop, Adam)
