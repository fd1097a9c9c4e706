"""The passes of an averaging over a table's rows. A message's row is a move, its squared length, and 1 if it moved."""

import numpy as np

from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import kernel
from hogwild.jit.codegen.llvm.values import BOOL, LONG, where


@kernel
def report(code: Code, dtype: np.dtype) -> None:
    """Without an anchor a move is the row's whole value, and only a node that has moved the row reports it."""
    table = code.matrix(dtype)
    rows, entries = code.array(LONG)
    moved_here, _ = code.array(BOOL)
    anchors = code.matrix(dtype)
    slots, _ = code.array(LONG)
    seen = code.matrix(dtype)
    message = code.matrix(dtype)
    for entry in code.range(entries):
        live = table[rows[entry]]
        anchor = anchors[slots[entry]]
        copy = seen[entry]
        move = message[entry]
        is_reported = moved_here[entry] | slots[entry].differs(0)
        for span in code.spans(table.width, dtype):
            values = live[span]
            copy[span] = values
            move[span] = where(is_reported, values - anchor[span], 0)
        move[table.width] = code.sum_of_squares(move, table.width)
        move[table.width + 1] = moved_here[entry]


@kernel
def squared_lengths(code: Code, dtype: np.dtype) -> None:
    matrix = code.matrix(dtype)
    rows, entries = code.array(LONG)
    width = code.integer()
    lengths, _ = code.array(dtype)
    for entry in code.range(entries):
        lengths[entry] = code.sum_of_squares(matrix[rows[entry]], width)


@kernel
def agree(code: Code, dtype: np.dtype) -> None:
    """Turn the sums of the moves into the rows' agreed values."""
    message = code.matrix(dtype)
    of_total, _ = code.array(dtype)
    of_momentum, _ = code.array(dtype)
    anchors = code.matrix(dtype)
    momenta = code.matrix(dtype)
    slots, entries = code.array(LONG)
    for entry in code.range(entries):
        slot = slots[entry]
        total = message[entry]
        anchor = anchors[slot]
        momentum = momenta[slot]
        with code.when(slot.differs(0)):
            for span in code.spans(anchors.width, dtype):
                momentum[span] = of_total[entry] * total[span] + of_momentum[entry] * momentum[span]
                anchor[span] += momentum[span]
                total[span] = anchor[span]
        with code.when(slot.equals(0)):
            movers = total[anchors.width + 1]
            for span in code.spans(anchors.width, dtype):
                total[span] /= movers


@kernel
def correct(code: Code, dtype: np.dtype) -> None:
    """A correction, not a copy, keeps the updates that landed during the exchange. Without any, it is exact."""
    table = code.matrix(dtype)
    rows, entries = code.array(LONG)
    seen = code.matrix(dtype)
    agreed = code.matrix(dtype)
    for entry in code.range(entries):
        live = table[rows[entry]]
        for span in code.spans(table.width, dtype):
            now = live[span]
            old = seen[entry][span]
            new = agreed[entry][span]
            live[span] = where(now.equals(old), new, now + (new - old))
