"""The kernels for a product. Each adds up a tile of rows and columns in registers."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hogwild.runtime.jit.arrays import Array, Span, Variable
from hogwild.runtime.jit.code import Code
from hogwild.runtime.jit.engine import kernel
from hogwild.runtime.jit.values import FLOAT, Value, multiply_add
from hogwild.speedups.codegen.calls import Address, KernelCall
from hogwild.speedups.codegen.statements import Product

_MOST_ROWS = 12


class _Tile(NamedTuple):
    rows: int
    columns: int
    strides: tuple[tuple[int, ...], ...]
    """Of the target, the two factors and, if there is one, the start."""
    summed: int


def calls_of(product: Product, lanes: int) -> Iterator[KernelCall]:
    """One for the whole tiles, and others for the rows and columns that are left."""
    row_dim = len(product.target.shape) - product.summed - 2
    shape = product.target.shape
    # AVX-512 has twice the registers, and the factors need a few.
    registers, widest = (24, 4) if lanes == 16 else (12, 2)
    dims = [dim for dim, size in enumerate(shape) if size > 1 or dim in (row_dim, row_dim + 1)]
    summed = sum(dim > row_dim + 1 for dim in dims)
    for first_column, column_tiles, columns in _pieces(shape[row_dim + 1], widest * lanes):
        height = _tile_height(shape[row_dim], min(_MOST_ROWS, registers // -(-columns // lanes)))
        for first_row, row_tiles, rows in _pieces(shape[row_dim], height):
            loads = [
                load.narrow(row_dim, first_row, row_tiles)
                .narrow(row_dim + 1, first_column, column_tiles)
                .permute(*dims)
                for load in (product.target, product.left, product.right, product.start)
                if load
            ]
            tile = _Tile(rows, columns, tuple(load.strides for load in loads), summed)
            yield KernelCall(_tiles(tile), [*map(Address.of, loads), *loads[0].shape])


def _pieces(size: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Where each starts, how many tiles it has, and their length."""
    whole, rest = divmod(size, length)
    if whole:
        yield 0, whole, length
    if rest:
        yield size - rest, 1, rest


def _tile_height(rows: int, most: int) -> int:
    """A divisor spares a second kernel."""
    return next((height for height in range(most, most // 2, -1) if rows % height == 0), most)


@kernel
def _tiles(code: Code, tile: _Tile) -> None:
    arrays = [code.pointer(FLOAT) for _ in tile.strides]
    sizes = [code.integer() for _ in tile.strides[0]]
    row_dim = len(sizes) - tile.summed - 2
    column_dim = row_dim + 1
    steps = {row_dim: tile.rows, column_dim: tile.columns}
    lanes = code.lanes(FLOAT)
    spans = []
    for start in range(0, tile.columns, lanes):
        left = tile.columns - start
        spans.append(Span(start, lanes, code.first_lanes(code.constant(left), lanes) if left < lanes else None))

    def inside(dims: Sequence[int], arrays: list[Array], body: Callable[[list[Array]], None]) -> None:
        if not dims:
            body(arrays)
            return
        dim = dims[0]
        for index in code.range(sizes[dim]):
            distances = [strides[dim] * steps.get(dim, 1) for strides in tile.strides]
            moved = [array.offset(index * own) if own else array for array, own in zip(arrays, distances, strict=True)]
            inside(dims[1:], moved, body)

    def line(arrays: list[Array], operand: int, row: int) -> Array:
        return arrays[operand].offset(row * tile.strides[operand][row_dim])

    def first_value(arrays: list[Array], row: int, span: Span) -> Value:
        if len(arrays) == 3:
            return code.constant(0, FLOAT, lanes)
        start = line(arrays, 3, row)
        return start[span] if tile.strides[3][column_dim] else start[0].expand(lanes)

    def whole_tile(arrays: list[Array]) -> None:
        sums = [[Variable(first_value(arrays, row, span)) for span in spans] for row in range(tile.rows)]

        def add_term(arrays: list[Array]) -> None:
            rights = [arrays[2][span] for span in spans]
            for row, row_sums in enumerate(sums):
                factor = line(arrays, 1, row)[0].expand(lanes)
                for right, so_far in zip(rights, row_sums, strict=True):
                    so_far.value = multiply_add(factor, right, so_far.value)

        inside(range(column_dim + 1, len(sizes)), arrays, add_term)
        for row, row_sums in enumerate(sums):
            target = line(arrays, 0, row)
            for span, so_far in zip(spans, row_sums, strict=True):
                target[span] = so_far.value

    inside([*range(row_dim), column_dim, row_dim], arrays, whole_tile)
