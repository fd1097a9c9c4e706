"""Collects the statements that stand for a graph's kernels."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from hogwild.runtime.jit.values import BOOL, FLOAT, INT, LONG, Value
from hogwild.speedups.codegen.statements import (
    CHECK,
    Apply,
    Constant,
    Load,
    Node,
    Product,
    Statement,
    apply,
    loads_in,
    rewrite,
    total,
)
from hogwild.speedups.graph.graph import Buffer, Operation, View

Step = Operation | Statement | Product
DTYPES: dict[torch.dtype, np.dtype] = {torch.float32: FLOAT, torch.int64: LONG, torch.int32: INT, torch.bool: BOOL}
CASTS: dict[np.dtype, Callable[[Value], Value]] = {
    FLOAT: lambda value: value.to(FLOAT),
    LONG: lambda value: value.to(LONG),
    INT: lambda value: value.to(INT),
    BOOL: lambda value: value.to(BOOL),
}
_LONGEST_SUM = 1 << 16
"""Torch's kernel is faster on a longer one."""


class LeftToTorch(Exception):
    """This call of a kernel gets no machine code."""


def require(condition: object) -> None:
    if not condition:
        raise LeftToTorch


def require_floats(*loads: Load | None) -> None:
    require(all(load is None or load.dtype == FLOAT for load in loads))


def cast(node: Node, dtype: np.dtype) -> Node:
    return node if isinstance(node, Load) and node.dtype == dtype else Apply(CASTS[dtype], (node,))


class Writer:
    def __init__(self, buffers: Sequence[Buffer], lanes: int) -> None:
        self.buffers = list(buffers)
        self.lanes = lanes
        self.steps: list[Step] = []
        self.copies: dict[Load, Load] = {}
        """Contiguous copies of operands, for as long as those stay the same."""

    def temporary(self, shape: Sequence[int]) -> Load:
        """Contiguous float32."""
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        number = len(self.buffers)
        self.buffers.append(
            Buffer(FLOAT.itemsize * math.prod(shape), View(number, torch.float32, 0, tuple(shape), strides))
        )
        return Load(number, FLOAT, 0, tuple(shape), strides)

    def assign(self, target: Load, value: Node) -> Load:
        """Operands broadcast as in NumPy. Where the target is broadcast, the value must reduce."""
        shapes = [reversed(load.shape) for load in [target, *loads_in(value)]]
        shape = [max(sizes) for sizes in itertools.zip_longest(*shapes, fillvalue=1)][::-1]
        require(math.prod(shape) <= _LONGEST_SUM * target.numel)
        self.steps.append(Statement(target.expand(shape), rewrite(value, lambda load: load.expand(shape))))
        return target

    def check(self, is_bad: Node) -> None:
        """A batch for which this holds anywhere is left to the eager step, which raises torch's own error."""
        self.assign(Load(CHECK, FLOAT, 0, (), ()), total(cast(is_bad, FLOAT)))

    def check_indices(self, indices: Load, size: int) -> None:
        self.check(apply(lambda index, limit: ~index.to(LONG).is_index_in(limit), indices, Constant(LONG, size)))

    def with_unit_stride(self, load: Load) -> Load:
        """In its last dimension."""
        if has_unit_stride(load):
            return load
        if load not in self.copies:
            self.copies[load] = self.assign(self.temporary(load.shape), load)
        return self.copies[load]

    def forget_copies(self, changed: set[int]) -> None:
        if changed:
            self.copies = {load: copy for load, copy in self.copies.items() if load.buffer not in changed}


def has_unit_stride(load: Load) -> bool:
    return load.shape[-1] == 1 or load.strides[-1] == 1


def reads_of(step: Step) -> set[int]:
    if isinstance(step, Operation):
        return step.reads
    if isinstance(step, Product):
        return {load.buffer for load in (step.left, step.right, step.start) if load}
    return {load.buffer for load in loads_in(step.value) if load.buffer >= 0}


def writes_of(step: Step) -> set[int]:
    return step.writes if isinstance(step, Operation) else {step.target.buffer} - {CHECK}
