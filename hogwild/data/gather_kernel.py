"""Copies a batch's rows out of a large array, and asks for later rows meanwhile, since each lies far from the last."""

from collections.abc import Callable

import numpy as np

from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import can_run_code, kernel
from hogwild.jit.codegen.llvm.values import INT, LONG, at_most

_BYTES_AHEAD = 8192
_SHORTEST_ROW_BYTES = 1024


def row_copier(source: np.ndarray, target: np.ndarray) -> Callable[[np.ndarray], object]:
    """Both are contiguous. The function must be given as many rows as `target` has, and all in range."""
    row_bytes = target.nbytes // len(target)
    if row_bytes < _SHORTEST_ROW_BYTES or row_bytes % INT.itemsize or not can_run_code():
        return lambda rows: source.take(rows, 0, target, "clip")  # any other mode goes through a copy
    gather = _gather(row_bytes)
    words = [array.reshape(-1).view(INT) for array in (source, target)]
    return lambda rows: gather(*words, np.ascontiguousarray(rows, LONG))


@kernel
def _gather(code: Code, row_bytes: int) -> None:
    source, _ = code.array(INT)
    target, _ = code.array(INT)
    rows, count = code.array(LONG)
    width = code.constant(row_bytes // INT.itemsize)
    ahead = max(2, _BYTES_AHEAD // row_bytes)
    for entry in code.range(count):
        row = source.offset(rows[entry] * width)
        coming = source.offset(rows[at_most(entry + ahead, count - 1)] * width)
        copy = target.offset(entry * width)
        for span in code.spans(width, INT):
            coming.prefetch(span.start, for_writing=False)
            copy[span] = row[span]
