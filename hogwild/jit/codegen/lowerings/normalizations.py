"""LayerNorm, BatchNorm, GroupNorm and the norm of weights."""

from collections.abc import Callable, Sequence

from hogwild.jit.codegen.expressions import Load, Node, require, scalar, sqrt
from hogwild.jit.codegen.lowerings.reductions import exact_mean
from hogwild.jit.codegen.writer import Writer


def _affine(x: Node, weight: Load | None, bias: Load | None) -> Node:
    x = x * weight if weight else x
    return x + bias if bias else x


def _measure(writer: Writer, x: Load, mean: Load, scale: Load, eps: float) -> Load:
    """Fills `mean` and `scale`, which is 1 over the deviation. Returns the variance."""
    count = x.numel // mean.numel
    writer.assign(mean, exact_mean(x, count))
    apart = x - mean
    variance = writer.computed((apart * apart).sum() / scalar(count, x.dtype), mean.shape)
    writer.assign(scale, 1 / sqrt(variance + scalar(eps, x.dtype)))
    return variance


def _input_gradient(gradient: Node, normalized: Node, sums: Load, products: Load, count: int) -> Node:
    return gradient - (sums + normalized * products) * scalar(1 / count, sums.dtype)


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
    _measure(writer, x, mean, scale, eps)
    writer.assign(out, _affine((x - mean) * scale, weight, bias))


def _layer_norm_backward(
    writer: Writer,
    to_x: Load | None,
    to_weight: Load | None,
    to_bias: Load | None,
    gradient: Load,
    x: Load,
    _: Sequence[int],
    mean: Load,
    scale: Load,
    weight: Load | None,
    *__: object,
) -> None:
    normalized = (x - mean) * scale
    if to_x:
        weighted = _affine(gradient, weight, None)
        sums = writer.computed(weighted.sum(), mean.shape)
        products = writer.computed((weighted * normalized).sum(), mean.shape)
        writer.assign(to_x, _input_gradient(weighted, normalized, sums, products, x.numel // mean.numel) * scale)
    if to_weight:
        writer.assign(to_weight, (gradient * normalized).sum())
    if to_bias:
        writer.assign(to_bias, gradient.sum())


def _by_channel(values: Load, x: Load) -> Load:
    return values.permute(0, *[None] * (len(x.shape) - 2))


def _batch_norm(
    writer: Writer,
    out: Load,
    mean: Load | None,
    scale: Load | None,
    x: Load,
    weight: Load | None,
    bias: Load | None,
    running_mean: Load | None,
    running_variance: Load | None,
    training: bool,
    momentum: float,
    eps: float,
) -> None:
    given = (mean, scale, weight, bias, running_mean, running_variance)
    mean, scale, weight, bias, running_mean, running_variance = (part and _by_channel(part, x) for part in given)
    if not training:
        require(mean is None and running_mean and running_variance)
        assert running_mean and running_variance
        factor = writer.computed(1 / sqrt(running_variance + scalar(eps, x.dtype)), running_mean.shape)
        writer.assign(out, _affine((x - running_mean) * factor, weight, bias))
        return
    count = x.numel // x.shape[1]
    require(count > 1)
    assert mean and scale
    variance = _measure(writer, x, mean, scale, eps)
    writer.assign(out, _affine((x - mean) * scale, weight, bias))
    for running, new, gain in ((running_mean, mean, 1), (running_variance, variance, count / (count - 1))):
        if running:
            writer.assign(running, scalar(1 - momentum, x.dtype) * running + scalar(momentum * gain, x.dtype) * new)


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
    normalized = (x - _by_channel(mean, x)) * scale
    sums = writer.assign(_by_channel(to_bias or writer.temporary(mean.shape, x.dtype), x), gradient.sum())
    products = _by_channel(to_weight or writer.temporary(mean.shape, x.dtype), x)
    writer.assign(products, (gradient * normalized).sum())
    if to_x:
        factor = _affine(scale, weight and _by_channel(weight, x), None)
        writer.assign(to_x, _input_gradient(gradient, normalized, sums, products, x.numel // mean.numel) * factor)


class _Groups:
    """Views with the channels split into groups."""

    def __init__(self, x: Load, groups: int) -> None:
        self._size = x.shape[1] // groups
        self._rest = [None] * (len(x.shape) - 2)

    def maps(self, maps: Load) -> Load:
        return maps.split(1, self._size)

    def by_group(self, values: Load) -> Load:
        return values.permute(0, 1, None, *self._rest)

    def by_channel(self, values: Load | None) -> Load | None:
        return values and values.split(0, self._size).permute(0, 1, *self._rest)


def _group_norm(
    writer: Writer, out: Load, mean: Load, scale: Load, x: Load, weight: Load | None, bias: Load | None, *settings: int
) -> None:
    *_, count, eps = settings
    groups = _Groups(x, count)
    x, mean, scale = groups.maps(x), groups.by_group(mean), groups.by_group(scale)
    _measure(writer, x, mean, scale, eps)
    writer.assign(groups.maps(out), _affine((x - mean) * scale, groups.by_channel(weight), groups.by_channel(bias)))


def _group_norm_backward(
    writer: Writer,
    to_x: Load | None,
    to_weight: Load | None,
    to_bias: Load | None,
    gradient: Load,
    x: Load,
    mean: Load,
    scale: Load,
    weight: Load | None,
    *_: object,
) -> None:
    groups = _Groups(x, mean.shape[1])
    to_weight, to_bias, weight = map(groups.by_channel, (to_weight, to_bias, weight))
    maps = (groups.maps(gradient), groups.maps(x))
    statistics = (groups.by_group(mean), groups.by_group(scale))
    _layer_norm_backward(writer, to_x and groups.maps(to_x), to_weight, to_bias, *maps, (), *statistics, weight)


def _weight_norm(writer: Writer, out: Load, norms: Load, direction: Load, length: Load, _: int) -> None:
    require(len(length.shape) == len(direction.shape) and norms.shape == length.shape)
    writer.assign(norms, sqrt((direction * direction).sum()))
    writer.assign(out, direction * (length / norms))


def _weight_norm_backward(
    writer: Writer,
    to_direction: Load,
    to_length: Load,
    gradient: Load,
    direction: Load,
    length: Load,
    norms: Load,
    _: int,
) -> None:
    require(len(length.shape) == len(direction.shape) and norms.shape == length.shape)
    writer.assign(to_length, (gradient * direction).sum() / norms)
    writer.assign(to_direction, length / norms * (gradient - direction * (to_length / norms)))


LOWERINGS: dict[str, Callable] = {
    "native_layer_norm.default": _layer_norm,
    "native_layer_norm_backward.default": _layer_norm_backward,
    "native_batch_norm.default": _batch_norm,
    "native_batch_norm_backward.default": _batch_norm_backward,
    "native_group_norm.default": _group_norm,
    "native_group_norm_backward.default": _group_norm_backward,
    "_weight_norm_interface.default": _weight_norm,
    "_weight_norm_interface_backward.default": _weight_norm_backward,
}
