"""The backward pass of a sparse `EmbeddingBag` with offsets."""

import numpy as np
from numpy import ndarray

from hogwild.runtime.native import compiled


@compiled
def spread_bags(
    gradient: ndarray, ids: ndarray, offsets: ndarray, weights: ndarray, mean: bool, padding: int
) -> tuple[ndarray, ndarray]:
    """From each bag's gradient to that of each row in it."""
    named = np.empty(len(ids), np.int64)
    rows = np.empty((len(ids), gradient.shape[1]), gradient.dtype)
    count = 0
    for bag in range(len(gradient)):
        start = offsets[bag]
        end = min(len(ids), offsets[bag + 1]) if bag + 1 < len(offsets) else len(ids)
        source = gradient[bag]
        size = 0
        for entry in range(start, end):
            size += ids[entry] != padding
        for entry in range(start, end):
            if ids[entry] != padding and count < len(ids):
                scale = gradient.dtype.type(weights[entry] if len(weights) else 1 / size if mean else 1)
                named[count] = ids[entry]
                target = rows[count]
                for column in range(len(source)):
                    target[column] = scale * source[column]
                count += 1
    return named[:count], rows[:count]
