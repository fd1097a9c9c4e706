"""The kernels for a product. Each adds up a tile of rows and columns in registers.

Sizes and strides are arguments, so a handful of kernels serves all matrix products and convolutions.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hogwild.jit.codegen.calls import Address, KernelCall
from hogwild.jit.codegen.expressions import Load
from hogwild.jit.codegen.llvm.arrays import Array, Span, Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import Kernel, kernel
from hogwild.jit.codegen.llvm.values import FLOAT, Value, at_least, at_most, multiply_add
from hogwild.jit.codegen.statements import Product, has_distinct_entries, has_distinct_slices
from hogwild.jit.codegen.target import Target

MOST_SUMMED = 3
_MOST_ROWS = 8
"""Each needs a register for its address."""
_FEW_ROWS = 4
_OPERANDS = 4
_BEYOND_THE_CACHE = 1 << 19
_CYCLES_FOR_A_KERNEL = 20_000
"""A tile of an unusual size must save this many in each step, to repay its compiling."""
_ZEROS = np.zeros(64)
"""The start of a product that has none."""


class _Tile(NamedTuple):
    """All that a kernel's code depends on."""

    dtype: np.dtype
    height: int
    vectors: int
    is_masked: bool
    ends_in_half: bool = False
    """Whether the last vector has half as many lanes."""
    prefetches: bool = False

    def cycles_for_a_term(self, rows: int) -> float:
        """The multiply-adds, the loads or the latency, whichever takes longest."""
        products = self.height * (self.vectors - self.ends_in_half / 2)
        return -(-rows // self.height) * max(products / 2, (self.height + self.vectors + 2) / 2, 4)


def calls_of(product: Product, processor: Target, repeats: int) -> Iterator[KernelCall]:
    """One for the whole tiles, and one for the columns that are left. A step computes it `repeats` times."""
    shape = product.target.shape
    column_dim = len(shape) - product.summed - 1
    rows, columns = shape[column_dim - 1 : column_dim + 1]
    lanes = processor.lanes(product.target.dtype)
    width = lanes * _best_width(rows, -(-columns // lanes), processor)[1]
    whole, rest = divmod(columns, width)
    if whole:
        yield _call(product, processor, 0, whole, width, repeats)
    if rest:
        yield _call(product, processor, whole * width, 1, rest, repeats)


def usual_kernels(dtype: np.dtype, processor: Target) -> list[Kernel]:
    widest = max(_widths(processor))
    sizes = [(_height(_MOST_ROWS, vectors, processor), vectors) for vectors in range(1, widest + 1)]
    return [_tiles(_Tile(dtype, *size, processor.has_free_masks)) for size in [*sizes, (_FEW_ROWS, widest)]]


def cycles_for_a_term(rows: int, columns: int, dtype: np.dtype, processor: Target) -> float:
    return _best_width(rows, -(-columns // processor.lanes(dtype)), processor)[0]


def _best_width(rows: int, vectors: int, processor: Target) -> tuple[float, int]:
    """The cycles for one term of the sums, and the vectors in a tile."""

    def cycles(width: int) -> float:
        return _Tile(FLOAT, _height(rows, width, processor), width, False).cycles_for_a_term(rows) if width else 0

    costs = [(vectors // width * cycles(width) + cycles(vectors % width), -width) for width in _widths(processor)]
    cost, width = min(costs)
    return cost, -width


def _widths(processor: Target) -> tuple[int, ...]:
    return (4, 3) if processor.registers == 32 else (2,)


def _height(rows: int, vectors: int, processor: Target) -> int:
    """A quarter of the registers is left for the factors."""
    return _FEW_ROWS if rows <= _FEW_ROWS else min(_MOST_ROWS, 3 * processor.registers // 4 // max(1, vectors))


def _tile_for(dtype: np.dtype, rows: int, columns: int, terms: int, processor: Target) -> _Tile:
    """`terms` are those of all the sums that one strip of tiles adds up in a step."""
    lanes = processor.lanes(dtype)
    vectors = -(-columns // lanes)
    usual = _Tile(dtype, _height(rows, vectors, processor), vectors, processor.has_free_masks or columns % lanes != 0)
    ends_in_half = processor.splits_vectors and 0 < columns % lanes <= lanes // 2
    fitted = [usual._replace(height=height, ends_in_half=ends_in_half) for height in range(usual.height, 2, -1)]
    best = min(fitted, key=lambda tile: tile.cycles_for_a_term(rows))
    cycles = best.cycles_for_a_term(rows)
    saved = usual.cycles_for_a_term(rows) - cycles
    return best if terms * saved >= _CYCLES_FOR_A_KERNEL and saved >= 0.05 * cycles else usual


def _call(
    product: Product, processor: Target, first_column: int, column_tiles: int, columns: int, repeats: int
) -> KernelCall:
    shape = product.target.shape
    column_dim = len(shape) - product.summed - 1
    row_dim = column_dim - 1
    terms = math.prod(shape[column_dim + 1 :])
    strips = repeats * column_tiles * math.prod(shape[:row_dim])
    tile = _tile_for(product.target.dtype, shape[row_dim], columns, strips * terms, processor)
    if shape[row_dim] <= 2 * _MOST_ROWS and column_tiles * columns * terms >= _BEYOND_THE_CACHE:
        tile = tile._replace(prefetches=True)  # so few rows would mostly wait for the right factor to arrive
    last_lanes = columns - (tile.vectors - 1) * processor.lanes(tile.dtype)
    row_tiles = -(-shape[row_dim] // tile.height)
    zeros = Load(0, product.target.dtype, 0, shape, (0,) * len(shape))
    loads = [product.target, product.left, product.right, product.start or zeros]
    loads = [load.narrow(column_dim, first_column, column_tiles, columns) for load in loads]
    addresses: list[Address | float] = list(map(Address.of, loads))
    if product.start is None:
        addresses[-1] = _ZEROS.ctypes.data
    outer = [dim for dim in (column_dim, *reversed(range(row_dim))) if loads[0].shape[dim] > 1]
    tiles = row_tiles * math.prod(loads[0].shape[dim] for dim in outer)
    tasks = _tasks(product.target.permute(*range(column_dim + 1)), tiles)
    arguments = [*addresses, shape[row_dim], row_tiles, tiles // tasks, last_lanes]
    arguments.append(0.0 if product.is_rectified else -math.inf)
    arguments += [load.strides[row_dim] for load in loads]
    arguments += [1, 0, 0] * (MOST_SUMMED - product.summed)
    for dim in range(column_dim + 1, len(shape)):
        arguments += [shape[dim], product.left.strides[dim], product.right.strides[dim]]
    arguments.append(len(outer))
    for dim in outer:
        arguments += [loads[0].shape[dim], *(load.strides[dim] for load in loads)]
    return KernelCall(_tiles(tile), arguments, tasks, tiles * (terms + 4) * tile.height * tile.vectors / 2)


def _tasks(target: Load, tiles: int) -> int:
    """Tiles that add to the same entries must stay in one thread."""
    if has_distinct_entries(target.shape, target.strides):
        return tiles
    return target.shape[0] if len(target.shape) > 2 and has_distinct_slices(target.shape, target.strides) else 1


@kernel
def _tiles(code: Code, form: _Tile) -> None:
    dtype, height, vectors, is_masked, ends_in_half, prefetches = form
    arrays = [code.pointer(dtype) for _ in range(_OPERANDS)]
    rows, row_tiles, tiles_in_task, last_lanes = (code.integer() for _ in range(4))
    least = code.number(dtype)
    row_strides = [code.integer() for _ in range(_OPERANDS)]
    summed = [[code.integer() for _ in range(3)] for _ in range(MOST_SUMMED)]
    outer_count = code.integer()
    outer = code.remaining_words()
    lanes = code.lanes(dtype)
    spans = [Span(vector * lanes, lanes) for vector in range(vectors)]
    right_spans = list(spans)
    if is_masked:
        last_width = lanes // 2 if ends_in_half else lanes
        spans[-1] = Span(spans[-1].start, last_width, code.first_lanes(last_lanes, last_width))
    if code.target.has_masks:  # elsewhere `right` is a copy with room behind it
        right_spans = spans

    def add_terms(dims: list[list[Value]], lines: list[Array], right: Array, sums: list[list[Variable]]) -> None:
        if dims:
            size, left_stride, right_stride = dims[0]
            for index in code.range(size):
                distance = index * left_stride
                add_terms(dims[1:], [line.offset(distance) for line in lines], right.offset(index * right_stride), sums)
            return
        for span in spans if prefetches else ():
            right.prefetch(span.start + vectors * lanes, for_writing=False)
        factors = [right[span] for span in right_spans]
        for line, row_sums in zip(lines, sums, strict=True):
            entry = line[0]
            for factor, so_far in zip(factors, row_sums, strict=True):
                so_far.value = multiply_add(entry, factor, so_far.value)

    def tile(moved: list[Array], first_row: Value) -> None:
        # The last row stands in for those beyond it, and gets the same values again.
        def lines(operand: int) -> list[Array]:
            indices = [at_most(first_row + row, rows - 1) for row in range(height)]
            return [moved[operand].offset(index * row_strides[operand]) for index in indices]

        sums = [[Variable(code.constant(0, dtype, span.lanes)) for span in spans] for _ in range(height)]
        add_terms(summed, lines(1), moved[2], sums)
        results = [
            [at_least(so_far.value + line[span], least) for span, so_far in zip(spans, row_sums, strict=True)]
            for line, row_sums in zip(lines(3), sums, strict=True)
        ]
        for line, row_results in zip(lines(0), results, strict=True):
            for span, result in zip(spans, row_results, strict=True):
                line[span] = result

    begin, end = code.tasks()
    done = Variable(begin * tiles_in_task)
    with code.repeat(lambda: done.value < end * tiles_in_task):
        first = done.value % row_tiles
        last = at_most(first + end * tiles_in_task - done.value, row_tiles)
        rest = Variable(done.value // row_tiles)
        offsets = [Variable(code.constant(0)) for _ in arrays]
        for dim in code.range(outer_count):
            numbers = outer.offset(dim * (1 + _OPERANDS))
            index = rest.value % numbers[0]
            rest.value //= numbers[0]
            for operand, offset in enumerate(offsets):
                offset.value += index * numbers[1 + operand]
        moved = [array.offset(offset.value) for array, offset in zip(arrays, offsets, strict=True)]
        for row_tile in code.range(last, start=first):
            tile(moved, row_tile * height)
        done.value += last - first
