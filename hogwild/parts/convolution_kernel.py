"""A convolution's backward pass over only the gradient's non-zero entries. Importing this compiles or loads it."""

import numpy as np
from numpy import ndarray

from hogwild.runtime.native import LANES, add_lanes, compiled


@compiled
def backward(gradient: ndarray, images: ndarray, filters: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """All are channels-last, so a filter's row meets one run of an image's memory. Stride 1, no padding.

    Runs are rounded up to whole vectors. The extra lanes meet zeros in the filters and are cut from their gradient.
    """
    count, out_height, out_width, outputs = gradient.shape
    _, height, width, channels = images.shape
    rows, run = filters.shape[1], filters.shape[2] * channels
    span = -(-run // LANES) * LANES
    padded = np.zeros((outputs, rows, span), np.float32)
    padded[:, :, :run] = filters.reshape(outputs, rows, run)
    weights, to_weights = padded.reshape(-1), np.zeros(padded.size, np.float32)
    size = height * width * channels
    image, to_images = np.zeros(size + LANES, np.float32), np.zeros(count * size + LANES, np.float32)
    to_bias = np.zeros(outputs, np.float32)
    # Unsigned indices spare a check for negative ones; tables spare a division for each entry.
    places = np.arange(out_height * out_width * outputs)
    positions = places // outputs
    corners = (positions // out_width * width + positions % out_width) * channels
    output_of, found = (places % outputs).astype(np.uint32), np.empty(len(places) + 1, np.uint32)
    for sample in range(count):
        pixels, entries = images[sample].reshape(-1), gradient[sample].reshape(-1)
        for place in range(np.uint64(size)):
            image[place] = pixels[place]
        total = np.uint64(0)
        for place in range(np.uint64(len(entries))):  # without a branch, which the processor could not predict
            found[total] = place
            total += np.uint64(entries[place] != 0)
        for entry in found[:total]:
            value, corner, output = entries[entry], corners[entry], output_of[entry]
            to_bias[output] += value
            for row in range(rows):
                in_image, in_filter = corner + row * width * channels, (output * rows + row) * span
                for lane in range(0, span, LANES):
                    add_lanes(to_weights, in_filter + lane, value, image, in_image + lane)
                    add_lanes(to_images, sample * size + in_image + lane, value, weights, in_filter + lane)
    to_filters = to_weights.reshape(padded.shape)[:, :, :run].copy().reshape(filters.shape)
    return to_images[: count * size].reshape(images.shape), to_filters, to_bias


backward(*[np.zeros((1, 1, 1, 1), np.float32)] * 3)
