"""The kernel for a transform. The matrix is a part of its code, so an entry of 0 or 1 costs no multiplication."""

import math
from collections.abc import Sequence

import numpy as np

from hogwild.jit.codegen.calls import Address, KernelCall
from hogwild.jit.codegen.llvm.arrays import Array, Span
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import kernel
from hogwild.jit.codegen.llvm.values import Value, multiply_add
from hogwild.jit.codegen.statements import Matrix, Transform

_OUTER = 3
_CYCLES_FOR_AN_ENTRY = 0.5


def call_of(transform: Transform) -> KernelCall:
    """The squares of different tasks, which go along the first dimension, must not overlap."""
    target = transform.target
    loads = [load for load in (target, transform.source, transform.start) if load]
    arguments: list[Address | float] = [*target.shape[1:_OUTER], target.shape[-1]]
    for load in loads:
        arguments += [Address.of(load), *load.strides[:-1]]
    cycles = _CYCLES_FOR_AN_ENTRY * max(math.prod(load.shape) for load in loads)
    return KernelCall(_transform(target.dtype, transform.matrix, len(loads)), arguments, target.shape[0], cycles)


@kernel
def _transform(code: Code, dtype: np.dtype, matrix: Matrix, operands: int) -> None:
    rows, columns, channels = (code.integer() for _ in range(3))
    given = [(code.pointer(dtype), [code.integer() for _ in range(_OUTER + 2)]) for _ in range(operands)]
    vector = Span(0, code.lanes(dtype))
    begin, end = code.tasks()
    for task in code.range(end, start=begin):
        for row in code.range(rows):
            for column in code.range(columns):
                for channel in code.range(channels, vector.lanes):
                    squares = [
                        _Square(array.offset(task * steps[0] + row * steps[1] + column * steps[2] + channel), steps)
                        for array, steps in given
                    ]
                    _transform_square(matrix, vector, *squares)


class _Square:
    def __init__(self, first: Array, strides: Sequence[Value]) -> None:
        self._first = first
        self._row_stride, self._column_stride = strides[_OUTER:]

    def line(self, row: int, length: int) -> list[Array]:
        entries = [self._first.offset(row * self._row_stride)]
        while len(entries) < length:
            entries.append(entries[-1].offset(self._column_stride))
        return entries


def _transform_square(
    matrix: Matrix, vector: Span, target: _Square, source: _Square, start: _Square | None = None
) -> None:
    size = len(matrix[0])
    halves = []
    for row in range(size):
        line = [entry[vector] for entry in source.line(row, size)]
        halves.append([_dot(factors, line) for factors in matrix])
    for row, factors in enumerate(matrix):
        values = [_dot(factors, column) for column in zip(*halves, strict=True)]
        if start:
            values = [value + entry[vector] for value, entry in zip(values, start.line(row, len(matrix)), strict=True)]
        for value, entry in zip(values, target.line(row, len(matrix)), strict=True):
            entry[vector] = value


def _dot(factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
    (factor, value), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = value if factor == 1 else value * factor
    for factor, value in others:
        total = total + value if factor == 1 else total - value if factor == -1 else multiply_add(value, factor, total)
    return total
