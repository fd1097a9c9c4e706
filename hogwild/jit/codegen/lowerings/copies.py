"""Kernels that only fill or copy."""

from collections.abc import Callable, Sequence
from functools import partial

from hogwild.jit.codegen.expressions import Load, Position, indices, require, scalar, where
from hogwild.jit.codegen.llvm.values import BOOL, DOUBLE, LONG
from hogwild.jit.codegen.writer import Writer


def _fill(writer: Writer, out: Load, value: float) -> None:
    writer.assign(out, bool(value) if out.dtype == BOOL else value)


def copy(writer: Writer, out: Load, source: Load, *_: object) -> None:
    require(isinstance(source, Load))
    writer.assign(out, source.to(out.dtype))


def _arange(writer: Writer, out: Load, start: float, step: float) -> None:
    dtype = DOUBLE if out.dtype.kind == "f" else LONG
    steps = Position(0, out.shape, (1,)).to(dtype)
    writer.assign(out, (scalar(start, dtype) + scalar(step, dtype) * steps).to(out.dtype))


def _cat(writer: Writer, out: Load, parts: Sequence[Load], dim: int) -> None:
    start = 0
    for part in parts:
        copy(writer, out.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


def _stack(writer: Writer, out: Load, parts: Sequence[Load], dim: int) -> None:
    _cat(writer, out, [part.unsqueeze(dim) for part in parts], dim)


def _select_backward(writer: Writer, out: Load, gradient: Load, _: object, dim: int, index: int) -> None:
    writer.assign(out, 0)
    writer.assign(out.select(dim, index % out.shape[dim]), gradient)


def _slice_backward(
    writer: Writer, out: Load, gradient: Load, _: object, dim: int, start: int, end: int, step: int
) -> None:
    dim %= len(out.shape)
    start = slice(start, end).indices(out.shape[dim])[0]
    length = gradient.shape[dim]
    if step != 1 or 1 in (out.strides[dim], gradient.strides[dim]):
        writer.assign(out, 0)
        writer.assign(out.narrow(dim, start, length, step), gradient)
        return
    # As one statement, which can become a part of the sum that follows.
    index = indices(out.shape, dim, -start)
    writer.assign(out, where(index.is_index_in(scalar(length, LONG)), gradient.looked_up(dim, index), 0))


def _pad(writer: Writer, out: Load, x: Load, padding: Sequence[int], value: float) -> None:
    inside = out
    for pair, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        dim = -1 - pair
        length = x.shape[dim] + min(before, 0) + min(after, 0)
        require(length > 0)
        x = x.narrow(dim, max(-before, 0), length)
        inside = inside.narrow(dim, max(before, 0), length)
    if inside.numel < out.numel:
        _fill(writer, out, value)
    writer.assign(inside, x)


def _flip(writer: Writer, out: Load, x: Load, dims: Sequence[int]) -> None:
    for dim in dims if x.shape else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    writer.assign(out, x)


def _repeat(writer: Writer, out: Load, x: Load, repeats: Sequence[int]) -> None:
    while len(x.shape) < len(repeats):
        x = x.unsqueeze(0)
    for dim in reversed(range(len(repeats))):
        out = out.split(dim, x.shape[dim])
        x = x.unsqueeze(dim)
    writer.assign(out, x)


def _triangle(writer: Writer, out: Load, x: Load, diagonal: int, is_lower: bool) -> None:
    above = Position(-diagonal, x.shape[-2:], (-1, 1))
    writer.assign(out, where(above <= 0 if is_lower else above >= 0, x, 0))


LOWERINGS: dict[str, Callable] = {
    "zeros.default zeros_like.default new_zeros.default zero.default": lambda writer, out, *_: _fill(writer, out, 0),
    "ones.default ones_like.default new_ones.default": lambda writer, out, *_: _fill(writer, out, 1),
    "fill.Scalar full.default full_like.default": lambda writer, out, _, value, *__: _fill(writer, out, value),
    "new_full.default": lambda writer, out, _, __, value, *___: _fill(writer, out, value),
    "scalar_tensor.default": lambda writer, out, value, *_: _fill(writer, out, value),
    "arange.default": lambda writer, out, *_: _arange(writer, out, 0, 1),
    "arange.start": lambda writer, out, start, *_: _arange(writer, out, start, 1),
    "arange.start_step": lambda writer, out, start, _, step, *__: _arange(writer, out, start, step),
    "clone.default _to_copy.default": copy,
    "copy.default fill.Tensor": lambda writer, out, _, source, *__: copy(writer, out, source),
    "cat.default": _cat,
    "stack.default": _stack,
    "select_backward.default": _select_backward,
    "slice_backward.default": _slice_backward,
    "constant_pad_nd.default": _pad,
    "flip.default": _flip,
    "repeat.default": _repeat,
    "tril.default": partial(_triangle, is_lower=True),
    "triu.default": partial(_triangle, is_lower=False),
}
