"""Sums, means, norms and softmax."""

import math
from collections.abc import Callable, Sequence

from hogwild.jit.codegen.expressions import Load, Node, exp, log, require, scalar, sqrt, where
from hogwild.jit.codegen.llvm.values import BOOL, DOUBLE
from hogwild.jit.codegen.writer import Writer

Dims = Sequence[int] | None


def _reduced_dims(x: Load, dims: Dims) -> list[int]:
    return sorted(dim % len(x.shape) for dim in dims or range(len(x.shape))) if x.shape else []


def _with_kept_dims(out: Load, x: Load, dims: Dims) -> Load:
    if len(out.shape) < len(x.shape):
        for dim in _reduced_dims(x, dims):
            out = out.unsqueeze(dim)
    return out


def exact_mean(x: Node, count: int) -> Node:
    """Rounded once, so that equal values have themselves as their mean."""
    return (x.to(DOUBLE).sum() / scalar(count, DOUBLE)).to(x.dtype)


def _sum(writer: Writer, out: Load, x: Load, dims: Dims = None, *_: object) -> None:
    writer.assign(_with_kept_dims(out, x, dims), x.to(out.dtype).sum())


def _mean(writer: Writer, out: Load, x: Load, dims: Dims = None, *_: object) -> None:
    writer.assign(_with_kept_dims(out, x, dims), x.to(out.dtype).sum() / scalar(x.numel // out.numel, out.dtype))


def _variance(
    finish: Callable[[Node], Node], writer: Writer, out: Load, x: Load, dims: Dims, correction: float | None, _: bool
) -> None:
    count = x.numel // out.numel
    freedom = count - (1 if correction is None else correction)
    require(freedom > 0 and x.dtype.kind == "f")
    apart = x - writer.reduced(exact_mean(x, count), x, _reduced_dims(x, dims))
    drift = writer.reduced(apart.sum(), x, _reduced_dims(x, dims))  # what rounding the mean has left
    squares = ((apart * apart).sum() - drift * drift / scalar(count, x.dtype)).at_least(0)
    writer.assign(_with_kept_dims(out, x, dims), finish(squares / scalar(freedom, x.dtype)))


def norm(writer: Writer, out: Load, x: Load, order: float, dims: Dims, *_: object) -> None:
    require(order in (1, 2))
    writer.assign(_with_kept_dims(out, x, dims), sqrt((x * x).sum()) if order == 2 else abs(x).sum())


def _any(writer: Writer, out: Load, x: Load, dim: int | None = None, *_: object) -> None:
    writer.assign(_with_kept_dims(out, x, None if dim is None else [dim]), x.any())


def _all(writer: Writer, out: Load, x: Load, dim: int | None = None, *_: object) -> None:
    writer.assign(_with_kept_dims(out, x, None if dim is None else [dim]), ~(~x.to(BOOL)).any())


def _largest(writer: Writer, out: Load, x: Load, dims: Dims = None, *_: object) -> None:
    writer.assign(_with_kept_dims(out, x, dims), where(x.differs(x).any(), math.nan, x.max()))


def _smallest(writer: Writer, out: Load, x: Load, dims: Dims = None, *_: object) -> None:
    writer.assign(_with_kept_dims(out, x, dims), where(x.differs(x).any(), math.nan, -(-x).max()))


def _log_softmax(writer: Writer, out: Load, x: Load, dim: int, _: bool) -> None:
    dims = _reduced_dims(x, [dim])
    peak = writer.reduced(x.max(), x, dims)
    sums = writer.reduced(exp(x - peak).sum(), x, dims)
    writer.assign(out, x - peak - writer.reduced(log(sums), sums, ()))


def softmax(writer: Writer, out: Load, x: Load, dim: int, is_safe: bool) -> tuple[Load, Load]:
    """If it `is_safe`, a row that is all minus infinity gives zeros. Returns each row's peak and sum."""
    dims = _reduced_dims(x, [dim])
    largest = x.max()
    peak = writer.reduced(where(largest.equals(-math.inf), 0, largest) if is_safe else largest, x, dims)
    writer.assign(out, exp(x - peak))
    total = out.sum()
    sums = writer.reduced(where(total.equals(0), 1, total) if is_safe else total, x, dims)
    writer.assign(out, out * (1 / sums))
    return peak, sums


def _log_softmax_backward(writer: Writer, out: Load, gradient: Load, y: Load, dim: int, _: object) -> None:
    writer.assign(out, gradient - exp(y) * writer.reduced(gradient.sum(), y, _reduced_dims(y, [dim])))


def softmax_backward(writer: Writer, out: Load, gradient: Load, y: Load, dim: int, *_: object) -> None:
    writer.assign(out, y * (gradient - writer.reduced((gradient * y).sum(), y, _reduced_dims(y, [dim]))))


LOWERINGS: dict[str, Callable] = {
    "sum.default": lambda writer, out, x, _: _sum(writer, out, x),
    "sum.dim_IntList": _sum,
    "mean.default": lambda writer, out, x, _: _mean(writer, out, x),
    "mean.dim": _mean,
    "var.correction": lambda *arguments: _variance(lambda variance: variance, *arguments),
    "std.correction": lambda *arguments: _variance(sqrt, *arguments),
    "linalg_vector_norm.default": norm,
    "any.default any.dim _is_any_true.default": _any,
    "all.default all.dim _is_all_true.default": _all,
    "amax.default max.default": _largest,
    "amin.default min.default": _smallest,
    "_log_softmax.default": _log_softmax,
    "_log_softmax_backward_data.default": _log_softmax_backward,
    "_softmax.default": lambda writer, out, x, dim, _: softmax(writer, out, x, dim, is_safe=False),
    "_safe_softmax.default": lambda writer, out, x, dim, _: softmax(writer, out, x, dim, is_safe=True),
    "_softmax_backward_data.default": softmax_backward,
}
