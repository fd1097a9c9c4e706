"""A convolution's backward pass over only the gradient's non-zero entries. Importing this compiles or loads it."""

import functools

import numpy as np
from numpy import ndarray

from hogwild.runtime.native import LANES, add_lanes, compiled


def backward(gradient: ndarray, images: ndarray, filters: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """All are channels-last, so a filter's row meets one run of an image's memory. Stride 1, no padding.

    Runs are rounded up to whole vectors. The extra lanes meet zeros in the filters and are cut from their gradient.
    Arrays are prepared here, since each such expression would add up to a second to compiling.
    """
    count, height, width, channels = images.shape
    outputs = len(filters)
    rows = filters.shape[1]
    run = filters.shape[2] * channels
    padded = np.zeros((outputs, rows, -(-run // LANES) * LANES), np.float32)
    padded[:, :, :run] = filters.reshape(outputs, rows, run)
    to_images = np.zeros(images.size + LANES, np.float32)
    to_padded = np.zeros_like(padded)
    to_bias = np.zeros(outputs, np.float32)
    corners, output_of = _tables(*gradient.shape[1:], width, channels)
    _accumulate(
        (gradient.reshape(count, -1), images.reshape(count, -1), padded.reshape(-1)),
        (to_images, to_padded.reshape(-1), to_bias),
        (corners, output_of, rows, padded.shape[2], width * channels),
        (np.zeros(height * width * channels + LANES, np.float32), np.empty(len(corners) + 1, np.uint32)),
    )
    return to_images[: images.size].reshape(images.shape), to_padded[:, :, :run].reshape(filters.shape), to_bias


@functools.lru_cache(maxsize=16)
def _tables(out_height: int, out_width: int, outputs: int, width: int, channels: int) -> tuple[ndarray, ndarray]:
    """For each entry of a sample's gradient: where its patch of the image starts, and its filter."""
    row, column, output = np.indices((out_height, out_width, outputs)).reshape(3, -1)
    return (row * width + column) * channels, output.astype(np.uint32)


@compiled
def _accumulate(given: tuple, results: tuple, layout: tuple, scratch: tuple) -> None:
    (gradient, images, weights) = given
    (to_images, to_weights, to_bias) = results
    (corners, output_of, rows, span, image_row) = layout
    (image, found) = scratch
    size = images.shape[1]
    for sample in range(len(images)):
        pixels = images[sample]
        entries = gradient[sample]
        for place in range(np.uint64(size)):  # unsigned indices spare a check for negative ones
            image[place] = pixels[place]
        total = np.uint64(0)
        for place in range(np.uint64(len(corners))):  # without a branch, which the processor could not predict
            found[total] = place
            total += np.uint64(entries[place] != 0)
        for entry in found[:total]:
            value = entries[entry]
            corner = corners[entry]
            output = output_of[entry]
            to_bias[output] += value
            for row in range(rows):
                in_image = corner + row * image_row
                in_filter = (output * rows + row) * span
                for lane in range(0, span, LANES):
                    add_lanes(to_weights, in_filter + lane, value, image, in_image + lane)
                    add_lanes(to_images, sample * size + in_image + lane, value, weights, in_filter + lane)


backward(*[np.zeros((1, 1, 1, 1), np.float32)] * 3)
