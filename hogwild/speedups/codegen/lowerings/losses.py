"""The usual losses."""

import operator
from collections.abc import Callable

from hogwild.runtime.jit.elementary import exp, log1p
from hogwild.runtime.jit.values import FLOAT, LONG, Value, at_most, where
from hogwild.speedups.codegen.statements import Constant, Load, Node, apply, position, total
from hogwild.speedups.codegen.writer import Writer, require, require_floats

NONE, MEAN, SUM = range(3)


def _reduce(writer: Writer, out: Load, losses: Node, reduction: int, count: Node | float) -> None:
    if reduction == MEAN:
        losses = apply(operator.truediv, total(losses), count)
    writer.assign(out, total(losses) if reduction == SUM else losses)


def _label_weights(labels: Load, weights: Load | None) -> Node:
    return weights.looked_up(0, labels).permute() if weights else Constant(FLOAT, 1)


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
    require(len(scores.shape) == 2 and (weights is None or len(weights.shape) == 1))
    counts = apply(lambda label, ignored: label.differs(ignored), labels, Constant(LONG, ignored))
    classes = Constant(LONG, scores.shape[1])
    writer.check(apply(lambda counts, label, classes: counts & ~label.is_index_in(classes), counts, labels, classes))
    weight = _label_weights(labels, weights)
    counted = total(apply(lambda counts, weight: where(counts, weight, 0), counts, weight))
    writer.assign(count, Constant(FLOAT, 0) if reduction == NONE else counted)
    picked = scores.looked_up(1, labels).permute(0)
    losses = apply(lambda counts, score, weight: where(counts, -score * weight, 0), counts, picked, weight)
    _reduce(writer, out, losses, reduction, count)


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
    require(len(scores.shape) == 2 and (weights is None or len(weights.shape) == 1))
    labels = labels.unsqueeze(1)
    share: Node = gradient.unsqueeze(1) if reduction == NONE else gradient
    if reduction == MEAN:
        share = apply(operator.truediv, share, count)

    def entry(column: Value, label: Value, ignored: Value, share: Value, weight: Value) -> Value:
        return where(column.equals(label) & label.differs(ignored), -share * weight, 0)

    columns = position(scores.shape[1:], [1])
    writer.assign(out, apply(entry, columns, labels, Constant(LONG, ignored), share, _label_weights(labels, weights)))


def _mse_loss(writer: Writer, out: Load, x: Load, target: Load, reduction: int) -> None:
    require_floats(out, x, target)
    require(x.shape == target.shape)
    _reduce(writer, out, apply(lambda error: error * error, apply(operator.sub, x, target)), reduction, x.numel)


def _mse_loss_backward(writer: Writer, out: Load, gradient: Load, x: Load, target: Load, reduction: int) -> None:
    require_floats(out, gradient, x, target)
    scale = 2 / x.numel if reduction == MEAN else 2
    writer.assign(out, apply(lambda own, x, target, scale: scale * (x - target) * own, gradient, x, target, scale))


def _binary_cross_entropy_with_logits(
    writer: Writer, out: Load, x: Load, target: Load, weights: Load | None, positive: Load | None, reduction: int
) -> None:
    require_floats(out, x, target, weights)
    require(positive is None)

    def entry(x: Value, target: Value, weight: Value) -> Value:
        return weight * ((1 - target) * x - (at_most(x, 0) - log1p(exp(-abs(x)))))

    _reduce(writer, out, apply(entry, x, target, weights or 1), reduction, x.numel)


LOWERINGS: dict[str, Callable] = {
    "nll_loss_forward.default": _nll_loss,
    "nll_loss_backward.default": _nll_loss_backward,
    "mse_loss.default": _mse_loss,
    "mse_loss_backward.default": _mse_loss_backward,
    "binary_cross_entropy_with_logits.default": _binary_cross_entropy_with_logits,
}
