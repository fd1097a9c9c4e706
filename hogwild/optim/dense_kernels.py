"""Takes an update rule over all the dense parameters of a group in one call, and changes each number where it lies.

Tensors come as addresses. `settings` has the type of the weights.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from hogwild.optim import rule_kernels
from hogwild.runtime.native import array_at, compiled, expanded

# The columns of a table of parameters. GRADIENT is a place in the list of gradients, and the rest are addresses or 0.
SIZE, GRADIENT, WEIGHTS, FIRST, SECOND, THIRD, STEP, DOUBLE_STEP = range(8)
_BLOCK = 4096
_SINGLE = np.zeros(1, np.float32)
_DOUBLE = np.zeros(1, np.float64)


@compiled
def sum_of_squares(sizes: ndarray, gradients: ndarray, like: ndarray) -> float:
    total = 0.0
    for place in range(len(sizes)):
        for start in range(0, sizes[place], _BLOCK):  # in blocks, since a long float32 sum loses its small terms
            block = array_at(gradients[place] + start * like.itemsize, min(_BLOCK, sizes[place] - start), like)
            part = like.dtype.type(0)
            for at in range(len(block)):
                part += block[at] * block[at]
            total += part
    return total


@compiled
def extrapolate(size: int, gradient_at: int, previous_at: int, result_at: int, settings: ndarray) -> None:
    """As `Stabilizer.extrapolate`, of the gradient times a factor."""
    gradient = array_at(gradient_at, size, settings)
    previous = array_at(previous_at, size, settings)
    result = array_at(result_at, size, settings)
    factor = settings[0]
    reach = settings[1]
    for at in range(size):
        slope = factor * gradient[at]
        result[at] = previous[at] + reach * (slope - previous[at])
        previous[at] = slope


@expanded
def _over_parameters(rule: Callable, table: ndarray, gradients: ndarray, settings: ndarray) -> None:
    for place in range(len(table)):
        size = table[place, SIZE]
        if table[place, STEP]:
            array_at(table[place, STEP], 1, _SINGLE)[0] += 1
        if table[place, DOUBLE_STEP]:
            array_at(table[place, DOUBLE_STEP], 1, _DOUBLE)[0] += 1
        rule(
            array_at(table[place, WEIGHTS], size, settings),
            array_at(gradients[table[place, GRADIENT]], size, settings),
            array_at(table[place, FIRST], size if table[place, FIRST] else 0, settings),
            array_at(table[place, SECOND], size if table[place, SECOND] else 0, settings),
            array_at(table[place, THIRD], size if table[place, THIRD] else 0, settings),
            settings,
        )


@compiled
def sgd(table: ndarray, gradients: ndarray, settings: ndarray) -> None:
    _over_parameters(rule_kernels.sgd, table, gradients, settings)


@compiled
def adagrad(table: ndarray, gradients: ndarray, settings: ndarray) -> None:
    _over_parameters(rule_kernels.adagrad, table, gradients, settings)


@compiled
def rmsprop(table: ndarray, gradients: ndarray, settings: ndarray) -> None:
    _over_parameters(rule_kernels.rmsprop, table, gradients, settings)


@compiled
def adam(table: ndarray, gradients: ndarray, settings: ndarray) -> None:
    _over_parameters(rule_kernels.adam, table, gradients, settings)
