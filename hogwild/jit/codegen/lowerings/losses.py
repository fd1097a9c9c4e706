"""The usual losses."""

from collections.abc import Callable

from hogwild.jit.codegen.expressions import (
    Constant,
    Load,
    Node,
    exp,
    indices,
    log,
    log1p,
    log1p_to_one,
    require,
    scalar,
    where,
)
from hogwild.jit.codegen.llvm.values import FLOAT, LONG
from hogwild.jit.codegen.writer import Writer

NONE, MEAN, SUM = range(3)
_LOWEST_LOGARITHM = -100
_SMALLEST_DIVISOR = float(FLOAT.type(1e-12))
"""Both are torch's, for the binary cross entropy."""


def _reduce(writer: Writer, out: Load, losses: Node, reduction: int, count: Node | int) -> None:
    if reduction == MEAN:
        losses = losses.sum() / (count if isinstance(count, Node) else scalar(count, out.dtype))
    writer.assign(out, losses.sum() if reduction == SUM else losses)


def _share(gradient: Load, x: Load, reduction: int) -> Node:
    return gradient * scalar(1 / x.numel, x.dtype) if reduction == MEAN else gradient


def _label_weights(scores: Load, labels: Load, weights: Load | None) -> Node:
    require(len(scores.shape) >= 2 and (weights is None or len(weights.shape) == 1))
    return weights.looked_up(0, labels).permute() if weights else Constant(scores.dtype, 1)


def _nll_loss(
    writer: Writer,
    out: Load,
    count: Load,
    scores: Load,
    labels: Load,
    weights: Load | None,
    reduction: int,
    ignored: int,
) -> None:
    weight = _label_weights(scores, labels, weights)
    counts = labels.differs(scalar(ignored, LONG))
    writer.check(counts & ~labels.is_index_in(scalar(scores.shape[1], LONG)))
    writer.assign(count, 0 if reduction == NONE else where(counts, weight, 0).sum())
    picked = scores.looked_up(1, labels).select(1, 0)
    _reduce(writer, out, where(counts, -picked * weight, 0), reduction, count)


def _nll_loss_backward(
    writer: Writer,
    out: Load,
    gradient: Load,
    scores: Load,
    labels: Load,
    weights: Load | None,
    reduction: int,
    ignored: int,
    count: Load,
) -> None:
    require(labels.shape)
    labels = labels.unsqueeze(1)
    weight = _label_weights(scores, labels, weights)
    share: Node = gradient.unsqueeze(1) if reduction == NONE else gradient
    if reduction == MEAN:
        share = share / count
    is_label = indices(scores.shape, 1).equals(labels) & labels.differs(scalar(ignored, LONG))
    writer.assign(out, where(is_label, -share * weight, 0))


def _of_error(function: Callable[..., Node]) -> Callable:
    def lowering(writer: Writer, out: Load, x: Load, target: Load, reduction: int, *settings: float) -> None:
        require(x.shape == target.shape and all(setting > 0 for setting in settings))
        losses = function(x - target, *[scalar(setting, x.dtype) for setting in settings])
        _reduce(writer, out, losses, reduction, x.numel)

    return lowering


def _slope_of_error(function: Callable[..., Node]) -> Callable:
    def lowering(
        writer: Writer, out: Load, gradient: Load, x: Load, target: Load, reduction: int, *settings: float
    ) -> None:
        require(x.shape == target.shape and all(setting > 0 for setting in settings))
        slope = function(x - target, *[scalar(setting, x.dtype) for setting in settings])
        writer.assign(out, slope * _share(gradient, x, reduction))

    return lowering


def _smooth_l1(error: Node, beta: Node) -> Node:
    return where(abs(error) < beta, 0.5 * error * error / beta, abs(error) - 0.5 * beta)


def _binary_cross_entropy(
    writer: Writer, out: Load, x: Load, target: Load, weights: Load | None, reduction: int
) -> None:
    require(x.shape == target.shape)
    writer.check(~((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)))
    losses = (target - 1) * log1p(-x).at_least(_LOWEST_LOGARITHM) - target * log(x).at_least(_LOWEST_LOGARITHM)
    _reduce(writer, out, losses * weights if weights else losses, reduction, x.numel)


def _binary_cross_entropy_backward(
    writer: Writer, out: Load, gradient: Load, x: Load, target: Load, weights: Load | None, reduction: int
) -> None:
    require(x.shape == target.shape)
    slope = _share(gradient, x, reduction) * (x - target) / ((1 - x) * x).at_least(_SMALLEST_DIVISOR)
    writer.assign(out, slope * weights if weights else slope)


def _binary_cross_entropy_with_logits(
    writer: Writer, out: Load, x: Load, target: Load, weights: Load | None, positive: Load | None, reduction: int
) -> None:
    log_sigmoid = x.at_most(0) - log1p_to_one(exp(-abs(x)))
    if positive:
        log_sigmoid = log_sigmoid * ((positive - 1) * target + 1)
    losses = (1 - target) * x - log_sigmoid
    _reduce(writer, out, losses * weights if weights else losses, reduction, x.numel)


LOWERINGS: dict[str, Callable] = {
    "nll_loss_forward.default nll_loss2d_forward.default": _nll_loss,
    "nll_loss_backward.default nll_loss2d_backward.default": _nll_loss_backward,
    "mse_loss.default": _of_error(lambda error: error * error),
    "mse_loss_backward.default": _slope_of_error(lambda error: 2 * error),
    "smooth_l1_loss.default": _of_error(_smooth_l1),
    "smooth_l1_loss_backward.default": _slope_of_error(lambda error, beta: (error / beta).at_least(-1).at_most(1)),
    "huber_loss.default": _of_error(lambda error, delta: delta * _smooth_l1(error, delta)),
    "huber_loss_backward.default": _slope_of_error(lambda error, delta: error.at_least(-delta).at_most(delta)),
    "binary_cross_entropy.default": _binary_cross_entropy,
    "binary_cross_entropy_backward.default": _binary_cross_entropy_backward,
    "binary_cross_entropy_with_logits.default": _binary_cross_entropy_with_logits,
}
