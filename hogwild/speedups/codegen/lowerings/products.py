"""Products of small matrices. For large ones torch's BLAS is as fast, since it copies blocks into the cache."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from hogwild.speedups.codegen.statements import Load, Node, Product, apply, total
from hogwild.speedups.codegen.writer import Writer, has_unit_stride, require, require_floats

_LARGEST_FACTOR = 1 << 18
_LONGEST_SUM = 1 << 13
_COPY_COST = 0.6
"""Of transposing one number, in multiplications of a vector."""


def add_product(
    writer: Writer, shape: Sequence[int], summed: int, target: Load, left: Load, right: Load, start: Load | None
) -> None:
    """Each operand has all the dimensions, with size 1 in those that it lacks."""
    expanded = [load.expand(shape) for load in (target, left, right)]
    writer.steps.append(Product(expanded[0], expanded[1], expanded[2], start and start.expand(shape), summed))


def _batched(writer: Writer, out: Load, left: Load, right: Load, start: Load | None = None) -> None:
    """Computes the product or its transpose, whichever fills the vectors better and needs less copying."""
    require_floats(out, left, right, start)
    start = start and start.expand(out.shape)
    require(start is None or start.buffer != out.buffer)
    if 1 in (*left.shape[1:], right.shape[2]):
        _with_vector(writer, out, left, right, start)
        return
    if _cost(writer, _transposed(out), _transposed(left)) < _cost(writer, out, right):
        out, right, left = map(_transposed, (out, left, right))
        start = start and _transposed(start)
    require(right.numel <= _LARGEST_FACTOR * right.shape[0] and right.shape[1] <= _LONGEST_SUM)
    if start and start.strides[2]:
        start = writer.with_unit_stride(start)
    target = out if has_unit_stride(out) else writer.temporary(out.shape)
    add_product(
        writer,
        (*out.shape, left.shape[2]),
        1,
        target.unsqueeze(3),
        left.permute(0, 1, None, 2),
        writer.with_unit_stride(right).permute(0, None, 2, 1),
        start and start.unsqueeze(3),
    )
    if target is not out:
        writer.assign(out, target)


def _with_vector(writer: Writer, out: Load, left: Load, right: Load, start: Load | None) -> None:
    """It uses no entry twice, so a tile would gain nothing."""
    value: Node = apply(operator.mul, left.permute(0, 1, None, 2), right.permute(0, None, 2, 1))
    if left.shape[2] > 1:
        value = total(value)
    writer.assign(out.unsqueeze(3), apply(operator.add, value, start.unsqueeze(3)) if start else value)


def _cost(writer: Writer, out: Load, right: Load) -> float:
    matrices, rows, columns = out.shape
    copied = [load for load in (out, right) if not (has_unit_stride(load) or load in writer.copies)]
    return matrices * rows * right.shape[1] * -(-columns // writer.lanes) + _COPY_COST * sum(
        own.numel for own in copied
    )


def _transposed(load: Load) -> Load:
    return load.permute(0, 2, 1)


def _mm(writer: Writer, out: Load, left: Load, right: Load, start: Load | None = None) -> None:
    _batched(writer, out.unsqueeze(0), left.unsqueeze(0), right.unsqueeze(0), start)


def _with_start(
    product: Callable, writer: Writer, out: Load, start: Load, left: Load, right: Load, *scales: float
) -> None:
    require(scales == (1, 1))
    product(writer, out, left, right, start)


LOWERINGS: dict[str, Callable] = {
    "mm.default": _mm,
    "bmm.default": _batched,
    "addmm.default": partial(_with_start, _mm),
    "baddbmm.default": partial(_with_start, _batched),
}
