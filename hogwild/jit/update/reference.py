"""The update rules in plain torch: for other devices and types, and as the kernels' yardstick.

Each rule gets private copies of the state, advances them, and returns the change of the weights. So a
divisor always holds this gradient, whatever another worker writes to the shared state meanwhile.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def update(
    rule: str,
    weights: Tensor,
    gradient: Tensor,
    states: Sequence[Tensor],
    settings: Sequence[float],
    max_norm: float | None = None,
) -> None:
    rows: Tensor | None = None
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        rows = gradient.indices()[0]
        gradient = gradient.values()
    rate, decay, *rest = settings
    if decay:
        gradient = gradient + decay * (weights if rows is None else weights[rows])
    private = [state.clone() if rows is None else state[rows] for state in states]
    change = _RULES[rule](gradient, private, *rest)
    for state, advanced in zip(states, private, strict=True):
        state[... if rows is None else rows] = advanced
    if rows is None:
        weights.add_(change, alpha=-rate)
    else:
        weights.index_add_(0, rows, change, alpha=-rate)
    if max_norm:
        table, changes = (tensor.reshape(len(tensor) if tensor.dim() else 1, -1) for tensor in (weights, change))
        moved = (rate * changes).any(1).nonzero()[:, 0] if rows is None else rows
        factors = (max_norm / table[moved].norm(dim=1)).clamp(max=1)
        torch.atleast_1d(weights)[moved] *= factors.view(-1, *[1] * (weights.dim() - 1))


def _adagrad(gradient: Tensor, states: list[Tensor], eps: float) -> Tensor:
    return gradient / (states[0].addcmul_(gradient, gradient).sqrt() + eps)


def _row_adagrad(gradient: Tensor, states: list[Tensor], eps: float) -> Tensor:
    if gradient.dim() < 2:
        return _adagrad(gradient, states, eps)
    divisor = states[0].add_(gradient.square().flatten(1).mean(1)).sqrt() + eps
    return gradient / divisor.view(-1, *[1] * (gradient.dim() - 1))


def _rmsprop(gradient: Tensor, states: list[Tensor], eps: float, keep: float, gain: float, momentum: float) -> Tensor:
    change = gradient / (states[0].mul_(keep).addcmul_(gradient, gradient, value=gain).sqrt() + eps)
    return states[1].mul_(momentum).add_(change) if momentum else change


def _adam(
    gradient: Tensor, states: list[Tensor], eps: float, mean_gain: float, keep: float, gain: float, floor: float
) -> Tensor:
    mean = states[0].lerp_(gradient, mean_gain)
    root = states[1].mul_(keep).addcmul_(gradient, gradient, value=gain).sqrt()
    return mean / (torch.maximum(root, floor * mean.abs()) + eps)


_RULES: dict[str, Callable[..., Tensor]] = {
    "adagrad": _adagrad,
    "row_adagrad": _row_adagrad,
    "rmsprop": _rmsprop,
    "adam": _adam,
}
