"""Copies the same list of tensors again and again. Torch would take a microsecond for each."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from hogwild.jit.codegen.llvm.arrays import Array
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import can_run_code, kernel
from hogwild.jit.codegen.llvm.values import INT, LONG
from hogwild.runtime import internals


def copier(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], object]:
    """The tensors must outlast it, and keep their memory."""
    if not targets:
        return lambda: None
    if not (can_run_code() and all(map(_is_block, [*targets, *sources]))):
        return partial(internals.copy_all, list(targets), list(sources))
    pairs = zip(targets, sources, strict=True)
    table = [(target.data_ptr(), source.data_ptr(), source.nbytes // INT.itemsize) for target, source in pairs]
    return _copy_blocks().bind(np.array(table, LONG))


def _is_block(tensor: Tensor) -> bool:
    is_plain = internals.has_values(tensor) and tensor.is_cpu
    return is_plain and tensor.is_contiguous() and tensor.element_size() >= INT.itemsize


@kernel
def _copy_blocks(code: Code) -> None:
    table = code.matrix(LONG)
    for index in code.range(table.height):
        row = table[index]
        target = Array.at(row[0], INT)
        source = Array.at(row[1], INT)
        for span in code.spans(row[2], INT):
            target[span] = source[span]
