"""Each update rule, once, for a flat run of weights. `dense_kernels` and `kernels` take them over parameters and rows.

A rule gets the weights, their gradient, three arrays of state (empty where unused) and its settings in the weights'
type. These begin with the rate, the weight decay and a factor on the gradient. No rule writes to the gradient, so two
parameters may share one. Each reads a state value once and divides by its own sum, so a racing write cannot shrink
the divisor.
"""

import numpy as np
from numpy import ndarray

from hogwild.runtime.native import inlined


@inlined
def _flushed(value: float, like: ndarray) -> float:
    """Averages decay into the denormal range, where some processors are a hundred times as slow."""
    kind = like.dtype.type
    return kind(0) if abs(value) < kind(100 * np.finfo(like.dtype).tiny) else value


@inlined
def sgd(weights: ndarray, gradient: ndarray, velocity: ndarray, _: ndarray, __: ndarray, settings: ndarray) -> None:
    rate, decay, factor, momentum, gain, own_share, carried_share = settings[:7]
    if len(velocity) == 0:
        for at in range(len(weights)):
            weights[at] -= rate * (factor * gradient[at] + decay * weights[at])
    for at in range(len(velocity)):
        slope = factor * gradient[at] + decay * weights[at]
        carried = _flushed(momentum * velocity[at] + gain * slope, weights)
        velocity[at] = carried
        weights[at] -= rate * (own_share * slope + carried_share * carried)


@inlined
def adagrad(weights: ndarray, gradient: ndarray, sums: ndarray, _: ndarray, __: ndarray, settings: ndarray) -> None:
    rate, decay, factor, eps = settings[:4]
    for at in range(len(weights)):
        slope = factor * gradient[at] + decay * weights[at]
        square = sums[at] + slope * slope
        sums[at] = square
        weights[at] -= rate * slope / (np.sqrt(square) + eps)


@inlined
def row_adagrad(weights: ndarray, gradient: ndarray, sums: ndarray, _: ndarray, __: ndarray, settings: ndarray) -> None:
    """The run of weights is one row, and `sums` holds one number."""
    rate, decay, factor, eps = settings[:4]
    norm = weights.dtype.type(0)
    for at in range(len(weights)):
        slope = factor * gradient[at] + decay * weights[at]
        norm += slope * slope
    square = sums[0] + norm / weights.dtype.type(len(weights))
    sums[0] = square
    step = rate / (np.sqrt(square) + eps)
    for at in range(len(weights)):
        weights[at] -= step * (factor * gradient[at] + decay * weights[at])


@inlined
def rmsprop(
    weights: ndarray, gradient: ndarray, squares: ndarray, velocity: ndarray, means: ndarray, settings: ndarray
) -> None:
    """With `means` it is centered."""
    rate, decay, factor, eps, keep, gain, momentum = settings[:7]
    for at in range(len(weights)):
        slope = factor * gradient[at] + decay * weights[at]
        square = _flushed(keep * squares[at] + gain * slope * slope, weights)
        squares[at] = square
        if len(means):
            mean = _flushed(means[at] + gain * (slope - means[at]), weights)
            means[at] = mean
            square = max(square - mean * mean, weights.dtype.type(0))
        change = slope / (np.sqrt(square) + eps)
        if len(velocity):
            change = _flushed(momentum * velocity[at] + change, weights)
            velocity[at] = change
        weights[at] -= rate * change


@inlined
def adam(
    weights: ndarray, gradient: ndarray, means: ndarray, squares: ndarray, peaks: ndarray, settings: ndarray
) -> None:
    """With `peaks` it is AMSGrad. `shrink` is AdamW's decay."""
    rate, decay, factor, eps, mean_gain, keep, gain, floor, shrink = settings[:9]
    for at in range(len(weights)):
        slope = factor * gradient[at] + decay * weights[at]
        mean = _flushed(means[at] + mean_gain * (slope - means[at]), weights)
        square = _flushed(keep * squares[at] + gain * slope * slope, weights)
        means[at] = mean
        squares[at] = square
        if len(peaks):
            square = max(square, peaks[at])
            peaks[at] = square
        change = rate * mean / (max(np.sqrt(square), floor * abs(mean)) + eps)
        weights[at] -= shrink * weights[at] + change
