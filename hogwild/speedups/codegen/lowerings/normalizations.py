"""LayerNorm, and BatchNorm in training mode."""

import operator
from collections.abc import Callable, Sequence

from hogwild.runtime.jit.values import Value, sqrt
from hogwild.speedups.codegen.lowerings.reductions import reduced_like
from hogwild.speedups.codegen.statements import Load, Node, apply, exact_mean, total
from hogwild.speedups.codegen.writer import Writer, require


def _normalize(
    writer: Writer, out: Load, x: Load, mean: Load, scale: Load, affine: Sequence[Load | None], eps: float
) -> Load:
    """Fills `mean` and `scale`, which is 1 over the deviation. Returns the variance."""
    count = x.numel // mean.numel
    writer.assign(mean, exact_mean(x, count))
    squares = total(apply(lambda apart: apart * apart, apply(operator.sub, x, mean)))
    variance = writer.assign(writer.temporary(mean.shape), apply(operator.truediv, squares, count))
    writer.assign(scale, apply(lambda variance, eps: 1 / sqrt(variance + eps), variance, eps))
    weight, bias = affine
    writer.assign(
        out, apply(lambda x, weight, bias: x * weight + bias, _normalized(x, mean, scale), weight or 1, bias or 0)
    )
    return variance


def _normalized(x: Load, mean: Load, scale: Load) -> Node:
    return apply(lambda x, mean, scale: (x - mean) * scale, x, mean, scale)


def _input_gradient(
    gradient: Value, normalized: Value, sums: Value, products: Value, scale: Value, share: Value
) -> Value:
    return (gradient - (sums + normalized * products) * share) * scale


def _layer_norm(
    writer: Writer,
    out: Load,
    mean: Load,
    scale: Load,
    x: Load,
    _: object,
    weight: Load | None,
    bias: Load | None,
    eps: float,
) -> None:
    _normalize(writer, out, x, mean, scale, (weight, bias), eps)


def _layer_norm_backward(
    writer: Writer,
    to_x: Load | None,
    to_weight: Load | None,
    to_bias: Load | None,
    gradient: Load,
    x: Load,
    shape: Sequence[int],
    mean: Load,
    scale: Load,
    weight: Load | None,
    *_: object,
) -> None:
    normalized = _normalized(x, mean, scale)
    if to_x:
        weighted = apply(operator.mul, gradient, weight or 1)
        dims = range(len(x.shape) - len(shape), len(x.shape))
        sums = writer.assign(reduced_like(writer, x, dims), total(weighted))
        products = writer.assign(reduced_like(writer, x, dims), total(apply(operator.mul, weighted, normalized)))
        writer.assign(to_x, apply(_input_gradient, weighted, normalized, sums, products, scale, mean.numel / x.numel))
    if to_weight:
        writer.assign(to_weight, total(apply(operator.mul, gradient, normalized)))
    if to_bias:
        writer.assign(to_bias, total(gradient))


def _by_channel(values: Load, x: Load) -> Load:
    return values.permute(0, *[None] * (len(x.shape) - 2))


def _batch_norm(
    writer: Writer,
    out: Load,
    mean: Load,
    scale: Load,
    x: Load,
    weight: Load | None,
    bias: Load | None,
    running_mean: Load | None,
    running_variance: Load | None,
    training: bool,
    momentum: float,
    eps: float,
) -> None:
    count = x.numel // x.shape[1]
    require(training and count > 1)
    affine = [own and _by_channel(own, x) for own in (weight, bias)]
    mean = _by_channel(mean, x)
    variance = _normalize(writer, out, x, mean, _by_channel(scale, x), affine, eps)
    for running, new, gain in (
        (running_mean, mean, momentum),
        (running_variance, variance, momentum * count / (count - 1)),
    ):
        if running:
            old = _by_channel(running, x)
            writer.assign(
                old, apply(lambda old, keep, new, gain: keep * old + gain * new, old, 1 - momentum, new, gain)
            )


def _batch_norm_backward(
    writer: Writer,
    to_x: Load | None,
    to_weight: Load | None,
    to_bias: Load | None,
    gradient: Load,
    x: Load,
    weight: Load | None,
    _: object,
    __: object,
    mean: Load,
    scale: Load,
    training: bool,
    *___: object,
) -> None:
    require(training)
    scale = _by_channel(scale, x)
    normalized = _normalized(x, _by_channel(mean, x), scale)
    sums = writer.assign(_by_channel(to_bias or writer.temporary(mean.shape), x), total(gradient))
    products = _by_channel(to_weight or writer.temporary(mean.shape), x)
    writer.assign(products, total(apply(operator.mul, gradient, normalized)))
    if to_x:
        factor = apply(operator.mul, scale, _by_channel(weight, x) if weight else 1)
        writer.assign(to_x, apply(_input_gradient, gradient, normalized, sums, products, factor, mean.numel / x.numel))


LOWERINGS: dict[str, Callable] = {
    "native_layer_norm.default": _layer_norm,
    "native_layer_norm_backward.default": _layer_norm_backward,
    "native_batch_norm.default": _batch_norm,
    "native_batch_norm_backward.default": _batch_norm_backward,
}
