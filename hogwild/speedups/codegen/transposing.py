"""The kernel for a copy into the transposed layout. It turns square blocks around in registers."""

from collections.abc import Sequence

from hogwild.runtime.jit.arrays import Span
from hogwild.runtime.jit.code import Code
from hogwild.runtime.jit.engine import Kernel, kernel
from hogwild.runtime.jit.values import FLOAT, Value, at_most
from hogwild.speedups.codegen.statements import Load, Statement

_SHORTEST = 4


def kernel_and_sizes(statement: Statement) -> tuple[Kernel, Sequence[int]] | None:
    """None unless this coalesced statement is such a copy, from one address to another."""
    target, source = statement
    if not (isinstance(source, Load) and source.buffer >= 0 and not source.lookups and source.offset != target.offset):
        return None
    if not (source.dtype == target.dtype == FLOAT and len(target.shape) <= 3 and 1 in source.strides[:-1]):
        return None
    along_source = source.strides.index(1)
    if target.strides[-1] != 1 or min(target.shape[-1], target.shape[along_source]) < _SHORTEST:
        return None
    outer = 1 - along_source if len(target.shape) == 3 else None
    target = target.permute(outer, along_source, -1)
    source = source.permute(outer, -1, along_source)
    return _transpose(), [*target.shape, *target.strides[:2], *source.strides[:2]]


@kernel
def _transpose(code: Code) -> None:
    targets = code.pointer(FLOAT)
    sources = code.pointer(FLOAT)
    matrices, height, width = (code.integer() for _ in range(3))
    target_size, target_stride, source_size, source_stride = (code.integer() for _ in range(4))
    lanes = code.lanes(FLOAT)
    for matrix in code.range(matrices):
        for column in code.range(width, lanes):
            for row in code.range(height, lanes):
                source = sources.offset(matrix * source_size + column * source_stride + row)
                target = targets.offset(matrix * target_size + row * target_stride + column)
                reading = Span(0, lanes, code.first_lanes(height - row, lanes))
                writing = Span(0, lanes, code.first_lanes(width - column, lanes))
                # At an edge the last line stands in for those beyond it. It is written last, and so ends up right.
                last_read = width - column - 1
                last_written = height - row - 1
                block = [source.offset(at_most(last_read, line) * source_stride)[reading] for line in range(lanes)]
                for line, values in reversed(list(enumerate(_turned(block)))):
                    target.offset(at_most(last_written, line) * target_stride)[writing] = values


def _turned(block: list[Value]) -> list[Value]:
    """Each round interleaves the lines of the upper half with those of the lower."""
    lanes = len(block)
    half = lanes // 2
    low = [lane // 2 + lanes * (lane % 2) for lane in range(lanes)]
    high = [place + half for place in low]
    for _ in range(lanes.bit_length() - 1):
        block = [block[line].shuffle(block[line + half], places) for line in range(half) for places in (low, high)]
    return block
