"""The kernel for a copy into the transposed layout. It turns square blocks around in registers."""

import numpy as np

from hogwild.jit.codegen.calls import Address, KernelCall
from hogwild.jit.codegen.expressions import Load
from hogwild.jit.codegen.llvm.arrays import Span
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import kernel
from hogwild.jit.codegen.llvm.values import Value, at_most
from hogwild.jit.codegen.statements import Assign
from hogwild.jit.codegen.target import Target

SHORTEST = 4


def call_of(statement: Assign, processor: Target) -> KernelCall | None:
    """None unless this coalesced statement is such a copy."""
    target = statement.target
    source = statement.value
    if not (target and isinstance(source, Load)) or source.lookups or target.lookups or source.dtype.kind != "f":
        return None
    if len(target.shape) > 4 or 1 not in source.strides[:-1] or target.strides[-1] != 1:
        return None
    rows = source.strides.index(1)
    lanes = processor.lanes(source.dtype)
    if min(target.shape[-1], target.shape[rows]) < (SHORTEST if processor.has_masks else lanes):
        return None
    outer = [None, None, *(dim for dim in range(len(target.shape) - 1) if dim != rows)][-2:]
    target = target.permute(*outer, rows, -1)
    source = source.permute(*outer, -1, rows)
    arguments: list[Address | float] = [Address.of(target), Address.of(source)]
    arguments += [*target.shape[1:], *target.strides[:3], *source.strides[:3]]
    tasks = target.shape[0] * target.shape[1] * -(-target.shape[2] // lanes)
    is_masked = processor.has_free_masks or min(target.shape[2:]) < lanes
    return KernelCall(transpose(source.dtype, is_masked), arguments, tasks, 5 * target.numel / lanes)


@kernel
def transpose(code: Code, dtype: np.dtype, is_masked: bool) -> None:
    targets = code.pointer(dtype)
    sources = code.pointer(dtype)
    matrices, height, width = (code.integer() for _ in range(3))
    target_strides = [code.integer() for _ in range(3)]
    source_strides = [code.integer() for _ in range(3)]
    lanes = code.lanes(dtype)
    bands = (height + (lanes - 1)) // lanes
    begin, end = code.tasks()
    for task in code.range(end, start=begin):
        matrix = task // bands
        outer, inner = matrix // matrices, matrix % matrices
        first_target = targets.offset(outer * target_strides[0] + inner * target_strides[1])
        first_source = sources.offset(outer * source_strides[0] + inner * source_strides[1])
        for column in code.range(width, lanes):
            row = task % bands * lanes
            reading = writing = Span(0, lanes)
            if is_masked:
                reading = Span(0, lanes, code.first_lanes(height - row, lanes))
                writing = Span(0, lanes, code.first_lanes(width - column, lanes))
            else:  # the last block overlaps the one before, and writes the same values there
                row = at_most(row, height - lanes)
                column = at_most(column, width - lanes)
            source = first_source.offset(column * source_strides[2] + row)
            target = first_target.offset(row * target_strides[2] + column)
            # At an edge the last line stands in for those beyond it. It is written last, and so ends up right.
            last_read = width - column - 1
            last_written = height - row - 1
            block = [source.offset(at_most(last_read, line) * source_strides[2])[reading] for line in range(lanes)]
            for line, values in reversed(list(enumerate(_turned(block)))):
                target.offset(at_most(last_written, line) * target_strides[2])[writing] = values


def _turned(block: list[Value]) -> list[Value]:
    """Each round interleaves the lines of the upper half with those of the lower."""
    lanes = len(block)
    half = lanes // 2
    low = [lane // 2 + lanes * (lane % 2) for lane in range(lanes)]
    high = [lane + half for lane in low]
    for _ in range(lanes.bit_length() - 1):
        block = [block[line].shuffle(block[line + half], order) for line in range(half) for order in (low, high)]
    return block
