"""Kernels that read or write where a tensor of indices says."""

from collections.abc import Callable, Sequence
from functools import partial

from hogwild.jit.codegen.expressions import Load, Node, require, scalar, where
from hogwild.jit.codegen.llvm.values import LONG
from hogwild.jit.codegen.lowerings.pointwise import as_node
from hogwild.jit.codegen.writer import Writer


def _embedding(writer: Writer, out: Load, table: Load, ids: Load, *_: object) -> None:
    writer.check_indices(ids, table.shape[0])
    writer.assign(out, table.looked_up(0, ids.unsqueeze(-1)).permute(1))


def _embedding_backward(
    writer: Writer, out: Load, gradient: Load, ids: Load, _: int, padding: int, by_frequency: bool
) -> None:
    require(not by_frequency)
    _require_no_repeats(ids)
    writer.assign(out, 0)
    rows = out.looked_up(0, ids.unsqueeze(-1)).permute(1)
    writer.assign(rows, rows + gradient)
    if padding >= 0:
        writer.assign(out.select(0, padding), 0)


def _slices(writer: Writer, x: Load, dim: int, ids: Load) -> Load:
    require(x.shape and ids.shape)
    dim %= len(x.shape)
    writer.check_indices(ids, x.shape[dim])
    return x.looked_up(dim, ids.permute(*[0 if other == dim else None for other in range(len(x.shape))]))


def _entries(writer: Writer, x: Load, dim: int, ids: Load) -> Load:
    require(x.shape and len(ids.shape) == len(x.shape))
    writer.check_indices(ids, x.shape[dim])
    entries = x.looked_up(dim, ids)
    return entries.as_strided(ids.shape, entries.expand(entries.shape).strides)


def _indexed(writer: Writer, x: Load, indices: Sequence[Load | None]) -> Load:
    """As in NumPy: the indices' shape takes the place of their dimensions, or comes first if those lie apart."""
    given = {dim: index for dim, index in enumerate(indices) if index}
    require(given and all(index.dtype.kind == "i" for index in given.values()))
    others: list[int | None] = [dim for dim in range(len(x.shape)) if dim not in given]
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    for dim, index in given.items():
        size = scalar(x.shape[dim], LONG)
        number = index.permute(*range(len(index.shape)), *[None] * (len(others) - first)).to(LONG)
        wrapped = where(number < 0, number + size, number)
        writer.check(~wrapped.is_index_in(size))
        x = x.looked_up(dim, wrapped)
    count = max(len(index.shape) for index in given.values())
    return x.permute(*others[:first], *[None] * count, *others[first:])


def _write(writer: Writer, out: Load, x: Load, entries: Load, value: Node, adds: bool) -> None:
    """Entry by entry, in order, so repeated indices go as they do in torch."""
    if out != x:
        writer.assign(out, x)
    writer.assign(entries, entries + value if adds else value)


def _index_add(writer: Writer, out: Load, x: Load, dim: int, ids: Load, source: Load, alpha: float) -> None:
    _require_no_repeats(ids)
    value = source if alpha == 1 else scalar(alpha, out.dtype) * source
    _write(writer, out, x, _slices(writer, out, dim, ids), value, adds=True)


def _scatter(writer: Writer, out: Load, x: Load, dim: int, ids: Load, source: Load | float, adds: bool = False) -> None:
    entries = _entries(writer, out, dim, ids)
    if isinstance(source, Load):
        require(len(source.shape) == len(ids.shape))
        source = source.as_strided(ids.shape, source.strides)
    _require_no_repeats(ids.permute(dim))
    _write(writer, out, x, entries, as_node(source, out.dtype), adds)


def _index_put(
    writer: Writer, out: Load, x: Load, indices: Sequence[Load | None], values: Load, adds: bool, *_: object
) -> None:
    _require_no_repeats(*indices)
    entries = _indexed(writer, out, indices)
    require(len(values.shape) <= len(entries.shape))
    _write(writer, out, x, entries, values, adds)


def _require_no_repeats(*indices: Load | None) -> None:
    """An index that is broadcast would look like a dimension to reduce."""
    for index in filter(None, indices):
        require(all(stride or size == 1 for size, stride in zip(index.shape, index.strides, strict=True)))


LOWERINGS: dict[str, Callable] = {
    "embedding.default": _embedding,
    "embedding_dense_backward.default": _embedding_backward,
    "index_select.default": lambda writer, out, x, dim, ids: writer.assign(out, _slices(writer, x, dim, ids)),
    "index_add.default": _index_add,
    "gather.default": lambda writer, out, x, dim, ids, _: writer.assign(out, _entries(writer, x, dim, ids)),
    "scatter.src scatter.value": _scatter,
    "scatter_add.default": partial(_scatter, adds=True),
    "index.Tensor": lambda writer, out, x, indices: writer.assign(out, _indexed(writer, x, indices)),
    "index_put.default _index_put_impl.default": _index_put,
}
