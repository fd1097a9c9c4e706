"""Products of matrices."""

import math
from collections.abc import Callable, Sequence

from hogwild.jit.codegen import tiles
from hogwild.jit.codegen.expressions import Load, Node, require, scalar
from hogwild.jit.codegen.statements import Product, has_distinct_entries, merged_dims
from hogwild.jit.codegen.writer import Writer, has_unit_stride

_TERMS_IN_A_BLOCK = 768
"""That many lines of a tile's right factor stay in the second-level cache."""
_COPY_CYCLES = 6
"""For transposing one vector."""


def add_product(writer: Writer, summed: int, target: Load, left: Load, right: Load, start: Load | None = None) -> None:
    """The dimensions are as in `Product`. Each operand has all of them, with size 1 in those that it lacks."""
    loads = [load for load in (target, left, right, start) if load]
    require(target.dtype.kind == "f" and all(load.dtype == target.dtype for load in loads))
    shape = [max(sizes) for sizes in zip(*(load.shape for load in loads), strict=True)]
    column_dim = len(shape) - summed - 1
    if not writer.target.has_masks and shape[column_dim] % writer.target.lanes(target.dtype):
        order = [dim for dim in range(len(shape)) if dim != column_dim]
        loads[2] = writer.copy_of(right, [*order, column_dim])  # a tile reads past its last column
    loads = [load.expand(shape) for load in loads]
    outer_sizes, outer = _outer_dims_and_rows(writer, loads, column_dim)
    summed_sizes, inner = merged_dims(loads, range(column_dim + 1, len(shape)))
    require(len(inner) <= tiles.MOST_SUMMED)
    sizes = [*outer_sizes, shape[column_dim], *(summed_sizes or [1])]
    dims: list[int | None] = [*outer, column_dim, *inner] if inner else [*outer, column_dim, None]
    loads = [load.as_strided(sizes, load.permute(*dims).strides) for load in loads]
    first = len(outer) + 1
    blocks = min(sizes[first], -(-math.prod(sizes[first:]) // _TERMS_IN_A_BLOCK))
    length = -(-sizes[first] // blocks)
    for begin in range(0, sizes[first], length):
        block = [load.narrow(first, begin, min(length, sizes[first] - begin)) for load in loads]
        added = block[0] if begin else block[3] if start else None
        writer.steps.append(Product(block[0], block[1], block[2], added, len(sizes) - first))
    writer.forget_copies([target.buffer])


def _outer_dims_and_rows(writer: Writer, loads: Sequence[Load], column_dim: int) -> tuple[list[int], list[int | None]]:
    """As `merged_dims`, with the rows last. Unless entries overlap, they are those that fill the tiles best."""
    target = loads[0].permute(*range(column_dim + 1))
    if not has_distinct_entries(target.shape, target.strides):
        return list(target.shape[:-1]), list(range(column_dim))
    sizes, dims = merged_dims(loads, range(column_dim))
    choices = [index for index in reversed(range(len(dims))) if not loads[2].strides[dims[index]]]
    if not choices:
        return [*sizes, 1], [*dims, None]

    def cycles(index: int) -> float:
        return tiles.cycles_for_a_term(sizes[index], target.shape[-1], target.dtype, writer.target) / sizes[index]

    best = min(choices, key=cycles)
    if cycles(choices[0]) <= 1.15 * cycles(best):  # the innermost lie closest together
        best = choices[0]
    order = [*(index for index in range(len(dims)) if index != best), best]
    return [sizes[index] for index in order], [dims[index] for index in order]


def matmul(writer: Writer, out: Load, left: Load, right: Load, start: Load | None = None) -> Load:
    """Of the last two dimensions. It computes the product or its transpose, whichever is cheaper."""
    result = out
    start = start and start.expand(out.shape)
    if 1 in (*left.shape[-2:], right.shape[-1]):
        _with_vector(writer, out, left, right, start)
        return result
    if _cycles(writer, transposed(out), transposed(left)) < _cycles(writer, out, right):
        out, right, left = map(transposed, (out, left, right))
        start = start and transposed(start)
    target = out if has_unit_stride(out) else writer.temporary(out.shape, out.dtype)
    if start and not has_unit_stride(start):
        start = writer.assign(target, start)
    columns = transposed(writer.with_unit_stride(right)).unsqueeze(-3)
    add_product(writer, 1, target.unsqueeze(-1), left.unsqueeze(-2), columns, start and start.unsqueeze(-1))
    if target is not out:
        writer.assign(out, target)
    return result


def transposed(load: Load) -> Load:
    return load.permute(*range(len(load.shape) - 2), -1, -2)


def _with_vector(writer: Writer, out: Load, left: Load, right: Load, start: Load | None) -> None:
    """It uses no entry twice, so a tile would gain nothing."""
    value: Node = left.unsqueeze(-2) * transposed(right).unsqueeze(-3)
    if left.shape[-1] > 1:
        value = value.sum()
    writer.assign(out.unsqueeze(-1), value + start.unsqueeze(-1) if start else value)


def _cycles(writer: Writer, out: Load, right: Load) -> float:
    *matrices, rows, columns = out.shape
    terms = math.prod(matrices) * right.shape[-2]
    copied = out.numel * (not has_unit_stride(out)) + right.numel * (not writer.has_unit_stride(right))
    copying = _COPY_CYCLES * copied / writer.target.lanes(out.dtype)
    return terms * tiles.cycles_for_a_term(rows, columns, out.dtype, writer.target) + copying


def _with_start(writer: Writer, out: Load, start: Load, left: Load, right: Load, beta: float, alpha: float) -> None:
    if beta == alpha == 1:
        matmul(writer, out, left, right, start)
        return
    scaled = scalar(alpha, out.dtype) * matmul(writer, writer.temporary(out.shape, out.dtype), left, right)
    writer.assign(out, scaled + scalar(beta, out.dtype) * start if beta else scaled)


LOWERINGS: dict[str, Callable] = {
    "mm.default bmm.default": matmul,
    "addmm.default baddbmm.default": _with_start,
    "mv.default": lambda writer, out, left, right: writer.assign(out.unsqueeze(1), (left * right).sum()),
    "dot.default": lambda writer, out, left, right: writer.assign(out, (left * right).sum()),
}
