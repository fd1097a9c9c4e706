"""2x2 max pooling along whole rows, which fill vectors at any depth. Importing this compiles or loads it."""

import functools

import numpy as np
from numpy import ndarray

from hogwild.runtime.native import compiled


def halve(images: ndarray, values: ndarray, indices: ndarray) -> None:
    """All are contiguous and channels-last. Ties and NaN go as in torch, and `indices` are torch's."""
    _, _, width, channels = images.shape
    rows = [array.reshape(*array.shape[:2], -1) for array in (images, values, indices)]
    scratch = np.empty((width - 1) * channels, np.float32), np.empty((width - 1) * channels, np.int32)
    _pool(*rows, *_tables(width, channels), np.uint64(channels), np.int32(width), *scratch)


@functools.lru_cache(maxsize=16)
def _tables(width: int, channels: int) -> tuple[ndarray, ndarray]:
    """For each entry of a result's row: where its window starts in an image's row, and in which column."""
    window, channel = np.indices((width // 2, channels)).reshape(2, -1)
    return (2 * window * channels + channel).astype(np.uint32), 2 * window


@compiled
def _pool(
    images: ndarray,
    values: ndarray,
    indices: ndarray,
    corners: ndarray,
    columns: ndarray,
    channels: np.uint64,
    width: np.int32,
    largest: ndarray,
    offsets: ndarray,
) -> None:
    for sample in range(len(images)):
        for row in range(values.shape[1]):
            upper = images[sample, 2 * row]
            lower = images[sample, 2 * row + 1]
            for place in range(np.uint64(len(largest))):  # a window at every column; each second one is kept below
                best = _larger((upper[place], np.int32(0)), (upper[place + channels], np.int32(1)))
                best = _larger(best, (lower[place], width))
                largest[place], offsets[place] = _larger(best, (lower[place + channels], np.int32(width + 1)))
            row_values = values[sample, row]
            row_indices = indices[sample, row]
            for place in range(np.uint64(len(corners))):
                row_values[place] = largest[corners[place]]
                row_indices[place] = 2 * row * width + columns[place] + offsets[corners[place]]


@compiled
def _larger(first: tuple, second: tuple) -> tuple:
    return second if (second[0] > first[0]) | (second[0] != second[0]) else first


halve(np.zeros((1, 2, 2, 1), np.float32), np.zeros((1, 1, 1, 1), np.float32), np.zeros((1, 1, 1, 1), np.int64))
