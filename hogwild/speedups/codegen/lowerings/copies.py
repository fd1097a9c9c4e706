"""Kernels that only fill, copy or look up."""

from collections.abc import Callable, Sequence

from hogwild.runtime.jit.values import FLOAT, LONG, where
from hogwild.speedups.codegen.lowerings.pointwise import as_node
from hogwild.speedups.codegen.statements import Constant, Load, apply, position
from hogwild.speedups.codegen.writer import Writer, require


def fill(writer: Writer, out: Load, value: float) -> None:
    writer.assign(out, as_node(value, out.dtype))


def _copy(writer: Writer, out: Load, source: Load, *_: object) -> None:
    require(isinstance(source, Load) and source.buffer != out.buffer)
    writer.assign(out, source)


def _cat(writer: Writer, out: Load, parts: Sequence[Load], dim: int) -> None:
    start = 0
    for part in parts:
        writer.assign(out.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


def _stack(writer: Writer, out: Load, parts: Sequence[Load], dim: int) -> None:
    _cat(writer, out, [part.unsqueeze(dim) for part in parts], dim)


def _select_backward(writer: Writer, out: Load, gradient: Load, _: object, dim: int, index: int) -> None:
    fill(writer, out, 0)
    writer.assign(out.narrow(dim, index % out.shape[dim], 1), gradient.unsqueeze(dim))


def _slice_backward(
    writer: Writer, out: Load, gradient: Load, _: object, dim: int, start: int, end: int, step: int
) -> None:
    dim %= len(out.shape)
    start = slice(start, end).indices(out.shape[dim])[0]
    length = gradient.shape[dim]
    if step != 1 or dim == len(out.shape) - 1 or out.dtype != FLOAT:
        fill(writer, out, 0)
        writer.assign(out.narrow(dim, start, length, step), gradient)
        return
    # As one statement, which can become a part of the sum that follows.
    place = position(out.shape, [own == dim for own in range(len(out.shape))], -start)
    inside = gradient.looked_up(dim, place)
    padded = apply(
        lambda place, size, own: where(place.is_index_in(size), own, 0), place, Constant(LONG, length), inside
    )
    writer.assign(out, padded)


def _embedding(writer: Writer, out: Load, table: Load, ids: Load, *_: object) -> None:
    writer.check_indices(ids, table.shape[0])
    writer.assign(out, table.looked_up(0, ids.unsqueeze(-1)).permute(1))


def _index_select(writer: Writer, out: Load, source: Load, dim: int, ids: Load) -> None:
    require(source.shape and ids.shape)
    dim %= len(source.shape)
    writer.check_indices(ids, source.shape[dim])
    writer.assign(
        out, source.looked_up(dim, ids.permute(*[0 if own == dim else None for own in range(len(out.shape))]))
    )


LOWERINGS: dict[str, Callable] = {
    **dict.fromkeys(
        ["zeros.default", "zeros_like.default", "new_zeros.default", "zero.default"],
        lambda writer, out, *_: fill(writer, out, 0),
    ),
    **dict.fromkeys(
        ["ones.default", "ones_like.default", "new_ones.default"], lambda writer, out, *_: fill(writer, out, 1)
    ),
    "fill.Scalar": lambda writer, out, _, value: fill(writer, out, value),
    "scalar_tensor.default": lambda writer, out, value, *_: fill(writer, out, value),
    "clone.default": _copy,
    "_to_copy.default": _copy,
    "copy.default": lambda writer, out, _, source, *__: _copy(writer, out, source),
    "cat.default": _cat,
    "stack.default": _stack,
    "select_backward.default": _select_backward,
    "slice_backward.default": _slice_backward,
    "embedding.default": _embedding,
    "index_select.default": _index_select,
}
