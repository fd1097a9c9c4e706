"""Takes an update rule over the rows that a gradient names. Numba compiles these, and caches them on disk.

Each takes the weights, two state arrays (empty where unused), row numbers (none for a dense gradient), a gradient for
each and the settings.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from hogwild.optim import rule_kernels
from hogwild.runtime.native import array_at, compiled, expanded, inlined, prefetch

_AHEAD = 6
_LONGEST_FETCH = 1024


@compiled
def _check(rows: ndarray, height: int) -> None:
    for row in rows:
        if not 0 <= row < height:
            raise IndexError("a sparse gradient names a row outside its parameter")


@compiled
def _chain(rows: ndarray, gradients: ndarray, height: int) -> tuple[ndarray, ndarray]:
    """The first entry of each distinct row, and for each entry the next of the same row, or -1.

    A hash table as large as the batch finds them, so the cost does not grow with the parameter.
    """
    later = np.full(len(gradients), -1, np.int64)
    if len(rows) == 0:
        return np.arange(len(gradients)), later
    _check(rows, height)
    size = 4
    while size < 2 * len(rows):
        size *= 2
    latest = np.full(size, -1, np.int64)
    firsts = np.empty(len(rows), np.int64)
    count = 0
    for entry in range(len(rows)):
        bucket = (rows[entry] * 2654435761 >> 12) & (size - 1)
        while latest[bucket] >= 0 and rows[latest[bucket]] != rows[entry]:
            bucket = (bucket + 1) & (size - 1)
        if latest[bucket] >= 0:
            later[latest[bucket]] = entry
        else:
            firsts[count] = entry
            count += 1
        latest[bucket] = entry
    return firsts[:count], later


@inlined
def _fetch(table: ndarray, row: int) -> None:
    """Rows lie far apart, or in another core's cache, so the processor cannot foresee them."""
    start = np.intp(table.ctypes.data) + row * table.strides[0]
    for offset in range(0, min(table.strides[0], _LONGEST_FETCH) + 60, 64):
        prefetch(start + offset)


@inlined
def _add_up(total: ndarray, gradients: ndarray, later: ndarray, entry: int) -> None:
    for column in range(len(total)):
        total[column] = gradients[entry, column]
    repeat = later[entry]
    while repeat >= 0:
        for column in range(len(total)):
            total[column] += gradients[repeat, column]
        repeat = later[repeat]


@expanded
def _row_of(table: ndarray, row: int) -> ndarray:
    """Unlike a slice it has no count of references, which would cost more than the row's update."""
    return array_at(np.intp(table.ctypes.data) + row * table.strides[0], table.shape[1], table)


@expanded
def _over_rows(
    rule: Callable,
    weights: ndarray,
    first: ndarray,
    second: ndarray,
    rows: ndarray,
    gradients: ndarray,
    settings: ndarray,
) -> None:
    firsts, later = _chain(rows, gradients, len(weights))
    total = np.empty((1, weights.shape[1]), weights.dtype)
    unused = array_at(0, 0, weights)
    for turn in range(len(firsts)):
        entry = firsts[turn]
        row = rows[entry] if len(rows) else entry
        if turn + _AHEAD < len(firsts) and len(rows):
            coming = rows[firsts[turn + _AHEAD]]
            _fetch(weights, coming)
            _fetch(first, coming)
            if len(second):
                _fetch(second, coming)
        gradient = _row_of(gradients, entry)
        if later[entry] >= 0:
            _add_up(total[0], gradients, later, entry)
            gradient = _row_of(total, 0)
        rule(_row_of(weights, row), gradient, _row_of(first, row), _row_of(second, row), unused, settings)
    total[:] = 0  # a use, or Numba would free it while a row still points there


@compiled
def sgd(weights: ndarray, _: ndarray, __: ndarray, rows: ndarray, gradients: ndarray, settings: ndarray) -> None:
    """Without momentum or decay, so repeated rows need not be added up first."""
    _check(rows, len(weights))
    unused = array_at(0, 0, weights)
    for entry in range(len(rows)):
        _fetch(weights, rows[min(entry + _AHEAD, len(rows) - 1)])
        rule_kernels.sgd(_row_of(weights, rows[entry]), _row_of(gradients, entry), unused, unused, unused, settings)


@compiled
def project(weights: ndarray, rows: ndarray, max_norm: float) -> None:
    """Scale each of these rows down to at most that length."""
    for row in rows:
        target = weights[row]
        squares = weights.dtype.type(0)
        for column in range(len(target)):
            squares += target[column] * target[column]
        if squares > max_norm * max_norm:
            factor = weights.dtype.type(max_norm / np.sqrt(squares))
            for column in range(len(target)):
                target[column] *= factor


@compiled
def sum_of_squares(values: ndarray) -> float:
    total = values.dtype.type(0)
    for at in range(len(values)):
        total += values[at] * values[at]
    return total


@compiled
def sum_of_row_squares(rows: ndarray, gradients: ndarray, height: int) -> float:
    """The squared norm of a sparse gradient, in which a row may come more than once."""
    firsts, later = _chain(rows, gradients, height)
    total = np.empty(gradients.shape[1], gradients.dtype)
    squares = 0.0
    for entry in firsts:
        _add_up(total, gradients, later, entry)
        for column in range(len(total)):
            squares += total[column] * total[column]
    return squares


@compiled
def adagrad(
    weights: ndarray, first: ndarray, second: ndarray, rows: ndarray, gradients: ndarray, settings: ndarray
) -> None:
    _over_rows(rule_kernels.adagrad, weights, first, second, rows, gradients, settings)


@compiled
def row_adagrad(
    weights: ndarray, first: ndarray, second: ndarray, rows: ndarray, gradients: ndarray, settings: ndarray
) -> None:
    _over_rows(rule_kernels.row_adagrad, weights, first, second, rows, gradients, settings)


@compiled
def rmsprop(
    weights: ndarray, first: ndarray, second: ndarray, rows: ndarray, gradients: ndarray, settings: ndarray
) -> None:
    _over_rows(rule_kernels.rmsprop, weights, first, second, rows, gradients, settings)


@compiled
def adam(
    weights: ndarray, first: ndarray, second: ndarray, rows: ndarray, gradients: ndarray, settings: ndarray
) -> None:
    _over_rows(rule_kernels.adam, weights, first, second, rows, gradients, settings)


_check(np.empty(0, np.int64), 0)  # starts the compiler, so that a fork server does that once for all workers
