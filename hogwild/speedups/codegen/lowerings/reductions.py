"""Sums, means and softmax."""

import operator
from collections.abc import Callable, Collection, Sequence

from hogwild.runtime.jit.elementary import exp, log
from hogwild.speedups.codegen.statements import Load, Reduce, apply, total
from hogwild.speedups.codegen.writer import Writer, require, require_floats


def reduced_like(writer: Writer, x: Load, dims: Collection[int]) -> Load:
    """A temporary with size 1 in these dimensions."""
    return writer.temporary([1 if dim in dims else size for dim, size in enumerate(x.shape)])


def _with_kept_dims(out: Load, x: Load, dims: Sequence[int] | None) -> Load:
    require_floats(out, x)
    require(x.shape)
    if len(out.shape) < len(x.shape):
        for dim in sorted(dim % len(x.shape) for dim in dims or range(len(x.shape))):
            out = out.unsqueeze(dim)
    return out


def _sum(writer: Writer, out: Load, x: Load, dims: Sequence[int] | None = None, *_: object) -> None:
    writer.assign(_with_kept_dims(out, x, dims), total(x))


def _mean(writer: Writer, out: Load, x: Load, dims: Sequence[int] | None = None, *_: object) -> None:
    writer.assign(_with_kept_dims(out, x, dims), apply(operator.truediv, total(x), x.numel // out.numel))


def _peak_and_sum(writer: Writer, x: Load, dim: int) -> tuple[Load, Load]:
    """The largest entry along a dimension, and room for a sum along it."""
    require_floats(x)
    require(x.shape)
    dims = [dim % len(x.shape)]
    return writer.assign(reduced_like(writer, x, dims), Reduce("max", x)), reduced_like(writer, x, dims)


def _log_softmax(writer: Writer, out: Load, x: Load, dim: int, _: bool) -> None:
    peak, logarithm = _peak_and_sum(writer, x, dim)
    writer.assign(logarithm, apply(log, total(apply(lambda x, peak: exp(x - peak), x, peak))))
    writer.assign(out, apply(lambda x, peak, logarithm: x - peak - logarithm, x, peak, logarithm))


def _softmax(writer: Writer, out: Load, x: Load, dim: int, _: bool) -> None:
    peak, sums = _peak_and_sum(writer, x, dim)
    writer.assign(out, apply(lambda x, peak: exp(x - peak), x, peak))
    writer.assign(sums, total(out))
    writer.assign(out, apply(operator.truediv, out, sums))


def _log_softmax_backward(writer: Writer, out: Load, gradient: Load, y: Load, dim: int, _: object) -> None:
    require(y.shape)
    sums = writer.assign(reduced_like(writer, y, [dim % len(y.shape)]), total(gradient))
    writer.assign(out, apply(lambda gradient, y, sums: gradient - exp(y) * sums, gradient, y, sums))


def _softmax_backward(writer: Writer, out: Load, gradient: Load, y: Load, dim: int, _: object) -> None:
    require(y.shape)
    sums = writer.assign(reduced_like(writer, y, [dim % len(y.shape)]), total(apply(operator.mul, gradient, y)))
    writer.assign(out, apply(lambda gradient, y, sums: y * (gradient - sums), gradient, y, sums))


LOWERINGS: dict[str, Callable] = {
    "sum.default": lambda writer, out, x, _: _sum(writer, out, x),
    "sum.dim_IntList": _sum,
    "mean.default": lambda writer, out, x, _: _mean(writer, out, x),
    "mean.dim": _mean,
    "_log_softmax.default": _log_softmax,
    "_log_softmax_backward_data.default": _log_softmax_backward,
    "_softmax.default": _softmax,
    "_softmax_backward_data.default": _softmax_backward,
}
