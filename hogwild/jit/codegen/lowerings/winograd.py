"""Convolutions with filters of 3 by 3 by Winograd's method, which needs a quarter of the multiplications.

A square of 6 by 6 inputs gives 4 by 4 outputs. Inputs and filters count as polynomials, and are evaluated at six points
in each direction. At each of the 36 pairs of points, the convolution is one product of matrices over the channels.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from hogwild.jit.codegen.expressions import Load
from hogwild.jit.codegen.lowerings.products import add_product
from hogwild.jit.codegen.lowerings.windows import Pair, windows_of
from hogwild.jit.codegen.statements import Loop, Matrix, Transform
from hogwild.jit.codegen.writer import Writer, has_unit_stride

_OUTPUTS = 4
_INPUTS = 6
_POINTS = (0, 1, -1, 2, -0.5)
"""And infinity. These lose the fewest digits."""
_LEAST_PRODUCTS = 1 << 24
"""Fewer would not repay the time to compile the transforms."""
_TRANSFORM_COST = 8
"""Of one entry, in multiplications."""
_SQUARES_IN_A_BLOCK = 32
_MOST_TASKS = 16
_PARTIAL_SUMS_BYTES = 1 << 22


def _matrix(rows: np.ndarray) -> Matrix:
    return tuple(map(tuple, rows.tolist()))


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_OTHERS = [[other for other in _POINTS if other != point] for point in _POINTS]
_SCALES = [math.prod(point - other for other in others) for point, others in zip(_POINTS, _OTHERS, strict=True)]
_OF_INPUTS = np.array([*([*np.poly(others)[::-1], 0] for others in _OTHERS), np.poly(_POINTS)[::-1]])
_OF_FILTERS = _powers(3) / np.array([*_SCALES, 1])[:, None]
_OF_OUTPUTS = _powers(_OUTPUTS)


def is_faster(writer: Writer, filters: Load, outputs: Load) -> bool:
    """For a convolution with no stride, dilation or groups."""
    results, height, width, channels = filters.shape
    lanes = writer.target.lanes(filters.dtype)
    if (height, width) != (3, 3) or results % lanes or channels % lanes:
        return False
    plain = 9 * channels * outputs.numel
    squares = outputs.shape[0] * math.prod(_squares_in(outputs))
    products = squares * channels * results
    entries = squares * (channels + results) + channels * results
    return plain >= _LEAST_PRODUCTS and _INPUTS**2 * (products + 2 * _TRANSFORM_COST * entries) < 0.8 * plain


@dataclass
class Winograd:
    """As a plain convolution, for maps with their channels last."""

    writer: Writer
    filters: Load
    padding: Pair

    def forward(self, outputs: Load, inputs: Load, bias: Load | None) -> None:
        writer = self.writer
        sources = _input_squares(self._padded_inputs(inputs, outputs))
        whole = self._room_for(outputs, _output_size(outputs), (0, 0))
        filters = self._transformed_filters(self.filters.permute(3, 1, 2, 0))
        bias = bias and writer.copy_of(bias)  # it might share a buffer with the inputs, which moves on
        with self._in_blocks(outputs) as blocks:
            products = self._times(self._transformed(blocks.part(sources), _OF_INPUTS), filters)
            target = blocks.part(_output_squares(whole))
            writer.steps.append(Transform(target, products, bias and bias.expand(target.shape), _matrix(_OF_OUTPUTS.T)))
        if whole is not outputs:
            writer.assign(outputs, _inside(whole, outputs, (0, 0)))

    def backward(self, inputs: Load, outputs: Load, bias: Load | None = None) -> None:
        writer = self.writer
        sources = _output_squares(self._padded(outputs, _output_size(outputs), (0, 0)))
        whole = self._room_for(inputs, _input_size(outputs), self.padding)
        filters = self._transformed_filters(self.filters)
        with self._in_blocks(outputs) as blocks:
            products = self._times(self._transformed(blocks.part(sources), _OF_OUTPUTS), filters)
            writer.assign(blocks.part(whole), 0)
            target = blocks.part(_input_squares(whole))
            writer.steps.append(Transform(target, products, target, _matrix(_OF_INPUTS.T)))
        if bias or whole is not inputs:
            inside = _inside(whole, inputs, self.padding)
            writer.assign(inputs, inside + bias if bias else inside)

    def filter_gradient(self, result: Load, inputs: Load, outputs: Load) -> None:
        writer = self.writer
        input_squares = _input_squares(self._padded_inputs(inputs, outputs))
        output_squares = _output_squares(self._padded(outputs, _output_size(outputs), (0, 0)))
        shape = inputs.shape[3], _INPUTS, _INPUTS, outputs.shape[3]
        tasks, _ = self._tasks_and_samples(outputs)
        partial_sums = writer.assign(writer.temporary((tasks, *shape), result.dtype, (0, 2, 3, 1, 4)), 0)
        with self._in_blocks(outputs) as blocks:
            left = self._transformed(blocks.part(input_squares), _OF_INPUTS).permute(3, 4, 5, None, 0, 1, 2)
            right = self._transformed(blocks.part(output_squares), _OF_OUTPUTS).permute(3, 4, None, 5, 0, 1, 2)
            sums = blocks.loop.part(partial_sums.unsqueeze(1)).permute(1, 2, 0, 3, None, None, None)
            add_product(writer, 3, sums, left, right, sums)
        total = writer.assign(writer.temporary((1, *shape), result.dtype, (0, 2, 3, 1, 4)), partial_sums.sum())
        small = writer.temporary((shape[0], 3, 3, shape[3]), result.dtype)
        writer.steps.append(Transform(_in_a_line(small), _in_a_line(total.select(0, 0)), None, _matrix(_OF_FILTERS.T)))
        writer.assign(result.permute(3, 1, 2, 0), small)

    def _tasks_and_samples(self, outputs: Load) -> tuple[int, int]:
        """A block has few enough samples to stay in the cache, and enough to repay fetching the filters."""
        count = outputs.shape[0]
        wanted = max(_SQUARES_IN_A_BLOCK, self.filters.shape[0] // 2) / math.prod(_squares_in(outputs))
        samples = next((size for size in range(math.ceil(wanted), count) if count % size == 0), count)
        most = min(_MOST_TASKS, _PARTIAL_SUMS_BYTES // (4 * self.filters.numel * self.filters.dtype.itemsize))
        return next((tasks for tasks in range(most, 1, -1) if count // samples % tasks == 0), 1), samples

    @contextmanager
    def _in_blocks(self, outputs: Load) -> Iterator["_Blocks"]:
        tasks, samples = self._tasks_and_samples(outputs)
        with self.writer.loop(tasks, outputs.shape[0] // (tasks * samples)) as loop:
            yield _Blocks(loop, samples)

    def _transformed(self, squares: Load, matrix: np.ndarray) -> Load:
        target = self.writer.temporary((*squares.shape[:3], _INPUTS, _INPUTS, squares.shape[5]), squares.dtype)
        self.writer.steps.append(Transform(target, squares, None, _matrix(matrix)))
        return target

    def _transformed_filters(self, filters: Load) -> Load:
        """Both go by the summed channel, row, column and the other channel."""
        target = self.writer.temporary(
            (filters.shape[0], _INPUTS, _INPUTS, filters.shape[3]), filters.dtype, (1, 2, 0, 3)
        )
        source = self.writer.with_unit_stride(filters)
        self.writer.steps.append(Transform(_in_a_line(target), _in_a_line(source), None, _matrix(_OF_FILTERS)))
        return target

    def _times(self, squares: Load, filters: Load) -> Load:
        target = self.writer.temporary((*squares.shape[:5], filters.shape[3]), squares.dtype)
        left = squares.permute(3, 4, 0, 1, 2, None, 5)
        right = filters.permute(1, 2, None, None, None, 3, 0)
        add_product(self.writer, 1, target.permute(3, 4, 0, 1, 2, 5, None), left, right)
        return target

    def _room_for(self, maps: Load, size: Pair, padding: Pair) -> Load:
        """The maps themselves, if the squares cover them exactly."""
        if maps.shape[1:3] == size and has_unit_stride(maps) and not any(padding):
            return maps
        return self.writer.temporary((maps.shape[0], *size, maps.shape[3]), maps.dtype)

    def _padded(self, maps: Load, size: Pair, padding: Pair) -> Load:
        def make() -> Load:
            whole = self._room_for(maps, size, padding)
            if whole.shape != maps.shape:
                self.writer.assign(whole, 0)
            if whole is not maps:
                self.writer.assign(_inside(whole, maps, padding), maps)
            return whole

        return self.writer.once(maps, (*size, *padding), make)

    def _padded_inputs(self, inputs: Load, outputs: Load) -> Load:
        return self._padded(inputs, _input_size(outputs), self.padding)


@dataclass
class _Blocks:
    loop: Loop
    samples: int

    def part(self, whole: Load) -> Load:
        """One block of its samples."""
        return self.loop.part(whole.split(0, self.samples).split(0, self.loop.steps))


def _squares_in(outputs: Load) -> Pair:
    return [-(-size // _OUTPUTS) for size in outputs.shape[1:3]]


def _output_size(outputs: Load) -> Pair:
    return tuple(_OUTPUTS * count for count in _squares_in(outputs))


def _input_size(outputs: Load) -> Pair:
    return tuple(size + 2 for size in _output_size(outputs))


def _input_squares(whole: Load) -> Load:
    counts = [size // _OUTPUTS for size in whole.shape[1:3]]
    return windows_of(whole, counts, (_INPUTS, _INPUTS), (_OUTPUTS, _OUTPUTS), (1, 1))


def _output_squares(whole: Load) -> Load:
    return windows_of(whole, _squares_in(whole), (_OUTPUTS, _OUTPUTS), (_OUTPUTS, _OUTPUTS), (1, 1))


def _inside(whole: Load, like: Load, padding: Pair) -> Load:
    return whole.narrow(1, padding[0], like.shape[1]).narrow(2, padding[1], like.shape[2])


def _in_a_line(squares: Load) -> Load:
    return squares.permute(0, None, None, 1, 2, 3)
