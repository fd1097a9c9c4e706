"""Takes an update rule over all the dense parameters of a group in one call, and changes each number where it lies.

Tensors come as addresses.
"""

import numpy as np

from hogwild.jit.codegen.llvm.arrays import Array, Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import kernel
from hogwild.jit.codegen.llvm.values import DOUBLE, FLOAT, LONG
from hogwild.jit.update import rule_kernels

# The columns of a table of parameters. GRADIENT is an index into the list of gradients, and START an offset from that.
# The rest are addresses or 0.
SIZE, GRADIENT, WEIGHTS, FIRST, SECOND, THIRD, STEP, DOUBLE_STEP, START = range(9)
_PIECE = 1 << 13


def in_pieces(table: list[list[int]], itemsize: int) -> np.ndarray:
    """With several rows for a large parameter, so that threads can share it. Only the first counts the step."""
    pieces = []
    for size, gradient, *addresses, step, double_step in table:
        for start in range(0, size, _PIECE):
            moved = [address and address + start * itemsize for address in addresses]
            steps = (0, 0) if start else (step, double_step)
            pieces.append([min(_PIECE, size - start), gradient, *moved, *steps, start])
    return np.array(pieces, np.int64)


@kernel
def sum_of_squares(code: Code, dtype: np.dtype) -> None:
    sizes, count = code.array(LONG)
    gradients, _ = code.array(LONG)
    total = Variable(code.constant(0, DOUBLE))
    for index in code.range(count):
        total.value += code.sum_of_squares(Array.at(gradients[index], dtype), sizes[index])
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
    begin, end = code.tasks()
    for index in code.range(end, start=begin):
        row = table[index]
        for column, step_type in ((STEP, FLOAT), (DOUBLE_STEP, DOUBLE)):
            with code.when(row[column].differs(0)):
                Array.at(row[column], step_type)[0] += 1
        states = [Array.at(row[FIRST + state], dtype) if is_used else None for state, is_used in enumerate(has_state)]
        gradient = Array.at(gradients[row[GRADIENT]], dtype).offset(row[START])
        run = rule_kernels.Run(code, row[SIZE], Array.at(row[WEIGHTS], dtype), gradient, settings)
        rule_kernels.apply(rule, run, states)
