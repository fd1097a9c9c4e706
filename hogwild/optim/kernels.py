"""The update rules of `reference`, compiled by Numba and cached on disk.

All rules but `descent` take the weights, two state arrays, row numbers (none for a dense gradient), a gradient
for each and the settings. Each reads a state value once and divides by its own sum, so a racing write cannot shrink
the divisor.
"""

import numpy as np
from numpy import ndarray

from hogwild.runtime.native import compiled, inlined, prefetch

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
    firsts, count = np.empty(len(rows), np.int64), 0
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
def _visit(weights: ndarray, first: ndarray, second: ndarray, rows: ndarray, firsts: ndarray, turn: int) -> tuple:
    """The entry and the row whose turn it is."""
    if len(rows) == 0:
        return turn, turn
    if turn + _AHEAD < len(firsts):
        coming = rows[firsts[turn + _AHEAD]]
        _fetch(weights, coming)
        _fetch(first, coming)
        _fetch(second, coming)
    return firsts[turn], rows[firsts[turn]]


@inlined
def _gather(
    total: ndarray, weights: ndarray, row: int, gradients: ndarray, later: ndarray, entry: int, decay: float
) -> None:
    for column in range(len(total)):
        total[column] = gradients[entry, column] + decay * weights[row, column]
    repeat = later[entry]
    while repeat >= 0:
        for column in range(len(total)):
            total[column] += gradients[repeat, column]
        repeat = later[repeat]


@compiled
def descent(weights: ndarray, rows: ndarray, gradients: ndarray, settings: ndarray) -> None:
    _check(rows, len(weights))
    rate = settings[0]
    for entry in range(len(rows)):
        _fetch(weights, rows[min(entry + _AHEAD, len(rows) - 1)])
        target, gradient = weights[rows[entry]], gradients[entry]
        for column in range(len(target)):
            target[column] -= rate * gradient[column]


@compiled
def project(weights: ndarray, rows: ndarray, max_norm: float) -> None:
    """Scale each of these rows down to at most that length."""
    for row in rows:
        target, squares = weights[row], weights.dtype.type(0)
        for column in range(len(target)):
            squares += target[column] * target[column]
        if squares > max_norm * max_norm:
            factor = weights.dtype.type(max_norm / np.sqrt(squares))
            for column in range(len(target)):
                target[column] *= factor


@compiled
def sum_of_row_squares(rows: ndarray, gradients: ndarray, height: int) -> float:
    """The squared norm of a sparse gradient, in which a row may come more than once."""
    firsts, later = _chain(rows, gradients, height)
    total, squares = np.empty(gradients.shape[1], gradients.dtype), 0.0
    for entry in firsts:
        _gather(total, gradients, entry, gradients, later, entry, gradients.dtype.type(0))
        for column in range(len(total)):
            squares += total[column] * total[column]
    return squares


@compiled
def adagrad(weights: ndarray, sums: ndarray, _: ndarray, rows: ndarray, gradients: ndarray, settings: ndarray) -> None:
    rate, decay, eps = settings
    firsts, later = _chain(rows, gradients, len(weights))
    total = np.empty_like(weights[0])
    for turn in range(len(firsts)):
        entry, row = _visit(weights, sums, sums, rows, firsts, turn)
        _gather(total, weights, row, gradients, later, entry, decay)
        for column in range(len(total)):
            square = sums[row, column] + total[column] * total[column]
            sums[row, column] = square
            weights[row, column] -= rate * total[column] / (np.sqrt(square) + eps)


@compiled
def row_adagrad(
    weights: ndarray, sums: ndarray, _: ndarray, rows: ndarray, gradients: ndarray, settings: ndarray
) -> None:
    rate, decay, eps = settings
    firsts, later = _chain(rows, gradients, len(weights))
    total = np.empty_like(weights[0])
    for turn in range(len(firsts)):
        entry, row = _visit(weights, sums, sums, rows, firsts, turn)
        _gather(total, weights, row, gradients, later, entry, decay)
        norm = weights.dtype.type(0)
        for column in range(len(total)):
            norm += total[column] * total[column]
        square = sums[row, 0] + norm / weights.dtype.type(len(total))
        sums[row, 0] = square
        step = rate / (np.sqrt(square) + eps)
        for column in range(len(total)):
            weights[row, column] -= step * total[column]


@compiled
def rmsprop(
    weights: ndarray, squares: ndarray, velocities: ndarray, rows: ndarray, gradients: ndarray, settings: ndarray
) -> None:
    rate, decay, eps, keep, gain, momentum = settings
    firsts, later = _chain(rows, gradients, len(weights))
    total = np.empty_like(weights[0])
    for turn in range(len(firsts)):
        entry, row = _visit(weights, squares, velocities, rows, firsts, turn)
        _gather(total, weights, row, gradients, later, entry, decay)
        for column in range(len(total)):
            square = keep * squares[row, column] + gain * total[column] * total[column]
            squares[row, column] = square
            total[column] /= np.sqrt(square) + eps
        if momentum:
            for column in range(len(total)):
                total[column] += momentum * velocities[row, column]
                velocities[row, column] = total[column]
        for column in range(len(total)):
            weights[row, column] -= rate * total[column]


@compiled
def adam(
    weights: ndarray, means: ndarray, squares: ndarray, rows: ndarray, gradients: ndarray, settings: ndarray
) -> None:
    rate, decay, eps, mean_gain, keep, gain, floor = settings
    firsts, later = _chain(rows, gradients, len(weights))
    total = np.empty_like(weights[0])
    for turn in range(len(firsts)):
        entry, row = _visit(weights, means, squares, rows, firsts, turn)
        _gather(total, weights, row, gradients, later, entry, decay)
        for column in range(len(total)):
            mean = means[row, column]
            mean += mean_gain * (total[column] - mean)
            square = keep * squares[row, column] + gain * total[column] * total[column]
            means[row, column], squares[row, column] = mean, square
            weights[row, column] -= rate * mean / (max(np.sqrt(square), floor * abs(mean)) + eps)


_check(np.empty(0, np.int64), 0)  # starts the compiler, so that a fork server does that once for all workers
