"""The Numba kernels around a compiled graph. Each number is read and written where it lies, in one pass.

Tensors come as addresses, so that one call serves all parameters. `like` is an empty array that gives their type.
"""

import numpy as np
from numba import njit
from numpy import ndarray

from hogwild.runtime.native import array_at, compiled

SGD, ADAM, RMSPROP, ADAGRAD = range(4)
# The columns of a table of parameters. GRADIENT is a place in the list of gradients, and the rest are addresses.
SIZE, GRADIENT, WEIGHTS, PREVIOUS, STEP, FIRST_STATE = range(6)
WIDTH = FIRST_STATE + 3
_NEGLIGIBLE = 1e-36  # averages decay into the denormal range, where some processors are a hundred times as slow


@compiled
def sum_of_squares(values: ndarray) -> float:
    total, flat = 0.0, values.reshape(-1)
    for start in range(0, len(flat), 4096):  # in blocks, since a long float32 sum loses its small terms
        part, block = values.dtype.type(0), flat[start : start + 4096]
        for index in range(len(block)):
            part += block[index] * block[index]
        total += part
    return total


@compiled
def dense_sum_of_squares(sizes: ndarray, gradients: ndarray, like: ndarray) -> float:
    total = 0.0
    for place in range(len(sizes)):
        total += sum_of_squares(array_at(gradients[place], sizes[place], like))
    return total


@compiled
def correct(table: ndarray, gradients: ndarray, factor: float, damping: float, like: ndarray) -> None:
    """Scale the gradients by `factor`, and then extrapolate them as `Stabilizer` does."""
    scale, reach = like.dtype.type(factor), like.dtype.type(2 - damping)
    for row in table:
        gradient = array_at(gradients[row[GRADIENT]], row[SIZE], like)
        if factor != 1:
            for index in range(len(gradient)):
                gradient[index] *= scale
        if row[PREVIOUS]:
            previous = array_at(row[PREVIOUS], row[SIZE], like)
            for index in range(len(gradient)):
                old, previous[index] = previous[index], gradient[index]
                gradient[index] = old + reach * (gradient[index] - old)


@compiled
def dense_step(
    rule: int, table: ndarray, gradients: ndarray, settings: tuple, like: ndarray, step_like: ndarray
) -> None:
    """One parameter group's step, as torch's optimizer of that name takes it."""
    for row in table:
        size, count = row[SIZE], 0.0
        if row[STEP]:
            step = array_at(row[STEP], 1, step_like)
            step[0] += 1
            count = float(step[0])
        weights, gradient = array_at(row[WEIGHTS], size, like), array_at(gradients[row[GRADIENT]], size, like)
        first = array_at(row[FIRST_STATE], size if row[FIRST_STATE] else 0, like)
        second = array_at(row[FIRST_STATE + 1], size if row[FIRST_STATE + 1] else 0, like)
        third = array_at(row[FIRST_STATE + 2], size if row[FIRST_STATE + 2] else 0, like)
        rate, sign, decay = settings[0], like.dtype.type(settings[1]), like.dtype.type(settings[2])
        if sign != 1 or decay != 0:
            for index in range(size):
                gradient[index] = sign * gradient[index] + decay * weights[index]
        if rule == SGD:
            _sgd(weights, gradient, first, rate, settings[3], settings[4], settings[5])
        elif rule == ADAM:
            _adam(weights, gradient, first, second, third, rate, count, settings)
        elif rule == RMSPROP:
            _rmsprop(weights, gradient, first, second, third, rate, settings[3], settings[4], settings[5])
        else:
            _adagrad(weights, gradient, first, rate / (1 + (count - 1) * settings[3]), settings[4])


@njit(inline="always")
def _flushed(value: float, kind: type) -> float:
    return kind(0) if abs(value) < kind(_NEGLIGIBLE) else value


@compiled
def _sgd(
    weights: ndarray,
    gradient: ndarray,
    velocity: ndarray,
    rate: float,
    momentum: float,
    dampening: float,
    nesterov: float,
) -> None:
    kind = weights.dtype.type
    step, keep, gain = kind(rate), kind(momentum), kind(1 - dampening)
    own, carried = kind(1 if nesterov else 0), kind(momentum if nesterov else 1)
    for index in range(len(velocity)):
        velocity[index] = _flushed(keep * velocity[index] + gain * gradient[index], kind)
        gradient[index] = own * gradient[index] + carried * velocity[index]
    for index in range(len(weights)):
        weights[index] -= step * gradient[index]


@compiled
def _adam(
    weights: ndarray,
    gradient: ndarray,
    means: ndarray,
    squares: ndarray,
    peaks: ndarray,
    rate: float,
    count: float,
    settings: tuple,
) -> None:
    kind, (first, second, eps, decoupled) = weights.dtype.type, settings[3:]
    correction = np.sqrt(1 - second**count)
    step, floor, shrink = kind(rate * correction / (1 - first**count)), kind(eps * correction), kind(rate * decoupled)
    mean_gain, keep, gain = kind(1 - first), kind(second), kind(1 - second)
    for index in range(len(peaks)):
        peaks[index] = max(peaks[index], keep * squares[index] + gain * gradient[index] * gradient[index])
    divisors = peaks if len(peaks) else squares
    for start in range(0, len(weights), 1024):  # a block stays in the nearest cache between the two loops
        own, mean, square = gradient[start : start + 1024], means[start : start + 1024], squares[start : start + 1024]
        for index in range(len(own)):
            mean[index] = _flushed(mean[index] + mean_gain * (own[index] - mean[index]), kind)
            square[index] = _flushed(keep * square[index] + gain * own[index] * own[index], kind)
        target, divisor = weights[start : start + 1024], divisors[start : start + 1024]
        for index in range(len(own)):
            target[index] -= shrink * target[index] + step * mean[index] / (np.sqrt(divisor[index]) + floor)


@compiled
def _rmsprop(
    weights: ndarray,
    gradient: ndarray,
    squares: ndarray,
    velocity: ndarray,
    means: ndarray,
    rate: float,
    alpha: float,
    eps: float,
    momentum: float,
) -> None:
    kind = weights.dtype.type
    step, keep, gain, floor, carried = kind(rate), kind(alpha), kind(1 - alpha), kind(eps), kind(momentum)
    for index in range(len(squares)):
        squares[index] = _flushed(keep * squares[index] + gain * gradient[index] * gradient[index], kind)
    for index in range(len(means)):
        means[index] = _flushed(means[index] + gain * (gradient[index] - means[index]), kind)
        gradient[index] /= np.sqrt(squares[index] - means[index] * means[index]) + floor
    for index in range(len(squares) - len(means)):
        gradient[index] /= np.sqrt(squares[index]) + floor
    for index in range(len(velocity)):
        gradient[index] = velocity[index] = _flushed(carried * velocity[index] + gradient[index], kind)
    for index in range(len(weights)):
        weights[index] -= step * gradient[index]


@compiled
def _adagrad(weights: ndarray, gradient: ndarray, sums: ndarray, rate: float, eps: float) -> None:
    step, floor = weights.dtype.type(rate), weights.dtype.type(eps)
    for index in range(len(weights)):
        sums[index] += gradient[index] * gradient[index]
        weights[index] -= step * gradient[index] / (np.sqrt(sums[index]) + floor)


@njit(inline="always")
def _mixed(bits: np.uint32) -> np.uint32:
    """MurmurHash3's finalizer: each bit of the result depends on all bits of the argument."""
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@compiled
def fill_mask(mask: ndarray, chance: float, seed: int, number: int) -> None:
    """Ones with this chance. They follow from the seed and the mask's number, so there is no state to save."""
    low = _mixed(np.uint32(np.uint32(seed) ^ _mixed(np.uint32(number))))
    high, limit = _mixed(np.uint32(np.uint32(seed >> 32) + low)), np.int32(chance * (1 << 30))
    for index in range(len(mask)):
        bits = _mixed(np.uint32(_mixed(np.uint32(np.uint32(index) + low)) ^ high))
        mask[index] = np.int32(bits >> np.uint32(2)) < limit


@compiled
def drop_padding(ids: ndarray, rows: ndarray) -> tuple[ndarray, ndarray]:
    count = 0
    for entry in range(len(ids)):
        if ids[entry] >= 0:
            ids[count] = ids[entry]
            for column in range(rows.shape[1] if count != entry else 0):
                rows[count, column] = rows[entry, column]
            count += 1
    return ids[:count], rows[:count]


@compiled
def spread_bags(
    gradient: ndarray, ids: ndarray, offsets: ndarray, weights: ndarray, mean: bool, padding: int
) -> tuple[ndarray, ndarray]:
    """From each bag's gradient to that of each row in it."""
    named, rows, count = np.empty(len(ids), np.int64), np.empty((len(ids), gradient.shape[1]), gradient.dtype), 0
    for bag in range(len(gradient)):
        start, end = offsets[bag], min(len(ids), offsets[bag + 1]) if bag + 1 < len(offsets) else len(ids)
        size, source = 0, gradient[bag]
        for entry in range(start, end):
            size += ids[entry] != padding
        for entry in range(start, end):
            if ids[entry] != padding and count < len(ids):
                scale = gradient.dtype.type(weights[entry] if len(weights) else 1 / size if mean else 1)
                named[count], target = ids[entry], rows[count]
                for column in range(len(source)):
                    target[column] = scale * source[column]
                count += 1
    return named[:count], rows[:count]
