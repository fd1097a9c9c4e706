"""Takes an update rule over all the dense parameters of a group in one call, and changes each number where it lies.

Tensors come as addresses.
"""

import numpy as np

from hogwild.optim import rule_kernels
from hogwild.runtime.jit.arrays import Array, Variable
from hogwild.runtime.jit.code import Code
from hogwild.runtime.jit.engine import kernel
from hogwild.runtime.jit.values import DOUBLE, FLOAT, LONG

# The columns of a table of parameters. GRADIENT is a place in the list of gradients, and the rest are addresses or 0.
SIZE, GRADIENT, WEIGHTS, FIRST, SECOND, THIRD, STEP, DOUBLE_STEP = range(8)


@kernel
def sum_of_squares(code: Code, dtype: np.dtype) -> None:
    sizes, count = code.array(LONG)
    gradients, _ = code.array(LONG)
    total = Variable(code.constant(0, DOUBLE))
    for place in code.range(count):
        total.value += code.sum_of_squares(Array.at(gradients[place], dtype), sizes[place])
    code.finish(total.value)


@kernel
def extrapolate(code: Code, dtype: np.dtype) -> None:
    """As `Stabilizer.extrapolate`, of the gradient times a factor."""
    size = code.integer()
    gradient = code.pointer(dtype)
    previous = code.pointer(dtype)
    result = code.pointer(dtype)
    factor = code.number(dtype)
    reach = code.number(dtype)
    for span in code.spans(size, dtype):
        slope = factor * gradient[span]
        result[span] = previous[span] + reach * (slope - previous[span])
        previous[span] = slope


@kernel
def over_parameters(code: Code, rule: str, dtype: np.dtype, has_state: tuple[bool, ...]) -> None:
    table = code.matrix(LONG)
    gradients, _ = code.array(LONG)
    settings = rule_kernels.read_settings(code, rule, dtype)
    for place in code.range(table.height):
        row = table[place]
        for column, step_type in ((STEP, FLOAT), (DOUBLE_STEP, DOUBLE)):
            with code.when(row[column].differs(0)):
                Array.at(row[column], step_type)[0] += 1
        states = [Array.at(row[FIRST + own], dtype) if is_used else None for own, is_used in enumerate(has_state)]
        gradient = Array.at(gradients[row[GRADIENT]], dtype)
        run = rule_kernels.Run(code, row[SIZE], Array.at(row[WEIGHTS], dtype), gradient, settings)
        rule_kernels.apply(rule, run, states)
