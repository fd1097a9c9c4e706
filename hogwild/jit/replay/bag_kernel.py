"""The backward pass of a sparse `EmbeddingBag` with offsets."""

import numpy as np

from hogwild.jit.codegen.llvm.arrays import Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import kernel
from hogwild.jit.codegen.llvm.hashing import HashTable, table_size
from hogwild.jit.codegen.llvm.values import INT, LONG, at_least, at_most, where

_IDS_AHEAD = 16


def spread_bags(
    gradient: np.ndarray, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None, mean: bool, padding: int
) -> tuple[np.ndarray, np.ndarray]:
    """From each bag's gradient to that of each distinct row in the bags."""
    named = np.empty(len(ids), np.int64)
    rows = np.empty((len(ids), gradient.shape[1]), gradient.dtype)
    buckets = np.empty(table_size(len(ids)), np.int32)
    given = [np.ascontiguousarray(ids, np.int64), np.ascontiguousarray(offsets, np.int64)]
    if weights is not None:
        given.append(np.ascontiguousarray(weights))
    count = int(_spread(gradient.dtype, weights is not None, mean)(gradient, named, rows, buckets, padding, *given))
    return named[:count], rows[:count]


@kernel
def _spread(code: Code, dtype: np.dtype, has_weights: bool, mean: bool) -> None:
    gradient = code.matrix(dtype)
    named, _ = code.array(LONG)
    rows = code.matrix(dtype)
    table = HashTable(code, *code.array(INT), named)
    padding = code.integer()
    ids, entries = code.array(LONG)
    offsets, offset_count = code.array(LONG)
    weights = code.array(dtype)[0] if has_weights else None
    count = Variable(code.constant(0))
    for bag in code.range(gradient.height):
        start = at_least(offsets[bag], 0)
        following = offsets[at_most(bag + 1, offset_count - 1)]
        end = where(bag + 1 < offset_count, at_most(following, entries), entries)
        size = Variable(code.constant(0 if mean else 1))
        for entry in code.range(end, start=start) if mean else ():
            size.value += ids[entry].differs(padding).to(LONG)
        share = 1 / size.value.to(dtype)
        source = gradient[bag]
        for entry in code.range(end, start=start):
            table.prefetch(ids[at_most(entry + _IDS_AHEAD, entries - 1)])
            row = ids[entry]
            with code.when(row.differs(padding)):
                scale = weights[entry] if weights else share
                bucket = table.bucket_of(row)
                known = table.buckets[bucket].to(LONG)
                is_new = known < 0
                index = where(is_new, count.value, known)
                table.buckets[bucket] = index
                named[index] = row
                count.value += is_new.to(LONG)
                target = rows[index]
                for span in code.spans(gradient.width, dtype):
                    target[span] = where(is_new, 0, target[span]) + scale * source[span]
    code.finish(count.value)
