"""Torch's own optimizers in the terms of `rule_kernels`. Their `step` is the same rule in plain torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import optim

Group = dict[str, Any]


@dataclass(frozen=True)
class StockRule:
    kernel: str
    state_keys: Callable[[Group], tuple[str | None, str | None, str | None]]
    """In the kernel's order. None is state that these settings do not use."""
    settings: Callable[[Group, float, float, float], tuple[float, ...]]
    """From the group, the rate, the factor on the gradient and the count of steps."""


def _sgd(group: Group, rate: float, factor: float, step: float) -> tuple[float, ...]:
    shares = (1, group["momentum"]) if group["nesterov"] else (0, 1)
    return rate, group["weight_decay"], factor, group["momentum"], 1 - group["dampening"], *shares


def _adagrad(group: Group, rate: float, factor: float, step: float) -> tuple[float, ...]:
    return rate / (1 + (step - 1) * group["lr_decay"]), group["weight_decay"], factor, group["eps"]


def _rmsprop(group: Group, rate: float, factor: float, step: float) -> tuple[float, ...]:
    return rate, group["weight_decay"], factor, group["eps"], group["alpha"], 1 - group["alpha"], group["momentum"]


def _adadelta(group: Group, rate: float, factor: float, step: float) -> tuple[float, ...]:
    return rate, group["weight_decay"], factor, group["eps"], group["rho"], 1 - group["rho"]


def _adam(group: Group, rate: float, factor: float, step: float, is_decoupled: bool = False) -> tuple[float, ...]:
    first, second = map(float, group["betas"])
    correction = math.sqrt(1 - second**step)
    decay = group["weight_decay"]
    shrink = 0.0
    if group.get("decoupled_weight_decay", is_decoupled):
        shrink = rate * decay
        decay = 0.0
    rate *= correction / (1 - first**step)
    return rate, decay, factor, group["eps"] * correction, 1 - first, second, 1 - second, 0.0, shrink


def _if(condition: object, key: str) -> str | None:
    return key if condition else None


_ADAM = StockRule("adam", lambda group: ("exp_avg", "exp_avg_sq", _if(group["amsgrad"], "max_exp_avg_sq")), _adam)
RULES: dict[type, StockRule] = {
    optim.SGD: StockRule("sgd", lambda group: (_if(group["momentum"], "momentum_buffer"), None, None), _sgd),
    optim.Adagrad: StockRule("adagrad", lambda group: ("sum", None, None), _adagrad),
    optim.RMSprop: StockRule(
        "rmsprop",
        lambda group: ("square_avg", _if(group["momentum"], "momentum_buffer"), _if(group["centered"], "grad_avg")),
        _rmsprop,
    ),
    optim.Adam: _ADAM,
    optim.AdamW: replace(_ADAM, settings=partial(_adam, is_decoupled=True)),
    optim.Adadelta: StockRule("adadelta", lambda group: ("square_avg", "acc_delta", None), _adadelta),
}
