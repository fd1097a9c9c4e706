"""Each update rule, once, for a flat run of weights. `dense_kernels` and `row_kernels` loop over them.

A rule's settings begin with the rate, the weight decay and a factor on the gradient. No rule writes to the gradient, so
two parameters may share one. Each reads a state value once and divides by its own sum, so a racing write cannot shrink
the divisor.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hogwild.jit.codegen.llvm.arrays import Array, Span
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.values import Value, at_least, sqrt, where

States = Sequence[Array | None]
"""Three arrays of state. None is one that the settings do not use."""


@dataclass
class Run:
    code: Code
    size: Value
    weights: Array
    gradient: Array
    settings: Sequence[Value]

    def slopes(self) -> Iterator[tuple[Span, Value]]:
        """The gradient with its factor and the weight decay."""
        _, decay, factor = self.settings[:3]
        for span in self.code.spans(self.size, self.weights.dtype):
            # Without decay, an infinite weight must not give 0 times infinity.
            yield span, factor * self.gradient[span] + where(decay.differs(0), decay * self.weights[span], 0)


def _flushed(value: Value) -> Value:
    """Averages decay into the denormal range, where some processors are a hundred times as slow."""
    return where(abs(value) < 100 * float(np.finfo(value.dtype).tiny), 0, value)


def sgd(run: Run, states: States) -> None:
    rate, _, _, momentum, gain, own_share, carried_share = run.settings
    velocity = states[0]
    for span, slope in run.slopes():
        if velocity:
            carried = _flushed(momentum * velocity[span] + gain * slope)
            velocity[span] = carried
            slope = own_share * slope + carried_share * carried
        run.weights[span] -= rate * slope


def adagrad(run: Run, states: States) -> None:
    rate, _, _, eps = run.settings
    sums = states[0]
    assert sums
    for span, slope in run.slopes():
        square = sums[span] + slope * slope
        sums[span] = square
        run.weights[span] -= rate * slope / (sqrt(square) + eps)


def row_adagrad(run: Run, states: States) -> None:
    """The run of weights is one row, and its state is one number."""
    rate, _, _, eps = run.settings
    sums = states[0]
    assert sums
    norm = run.code.zeros(sums.dtype)
    for _, slope in run.slopes():
        norm.value += slope * slope
    square = sums[0] + norm.value.sum() / run.size.to(sums.dtype)
    sums[0] = square
    step = rate / (sqrt(square) + eps)
    for span, slope in run.slopes():
        run.weights[span] -= step * slope


def rmsprop(run: Run, states: States) -> None:
    """With `means` it is centered."""
    rate, _, _, eps, keep, gain, momentum = run.settings
    squares, velocity, means = states
    assert squares
    for span, slope in run.slopes():
        square = _flushed(keep * squares[span] + gain * slope * slope)
        squares[span] = square
        if means:
            mean = means[span]
            mean = _flushed(mean + gain * (slope - mean))
            means[span] = mean
            square = at_least(square - mean * mean, 0)
        change = slope / (sqrt(square) + eps)
        if velocity:
            change = _flushed(momentum * velocity[span] + change)
            velocity[span] = change
        run.weights[span] -= rate * change


def adadelta(run: Run, states: States) -> None:
    rate, _, _, eps, keep, gain = run.settings
    squares, changes, _ = states
    assert squares and changes
    for span, slope in run.slopes():
        square = _flushed(keep * squares[span] + gain * slope * slope)
        squares[span] = square
        earlier = changes[span]
        change = sqrt((earlier + eps) / (square + eps)) * slope
        changes[span] = _flushed(keep * earlier + gain * change * change)
        run.weights[span] -= rate * change


def adam(run: Run, states: States) -> None:
    """With `peaks` it is AMSGrad. `shrink` is AdamW's decay."""
    rate, _, _, eps, mean_gain, keep, gain, floor, shrink = run.settings
    means, squares, peaks = states
    assert means and squares
    for span, slope in run.slopes():
        mean = means[span]
        mean = _flushed(mean + mean_gain * (slope - mean))
        square = _flushed(keep * squares[span] + gain * slope * slope)
        means[span] = mean
        squares[span] = square
        if peaks:
            square = at_least(square, peaks[span])
            peaks[span] = square
        change = rate * mean / (at_least(sqrt(square), floor * abs(mean)) + eps)
        run.weights[span] = run.weights[span] * (1 - shrink) - change


RULES: dict[str, tuple[Callable[[Run, States], None], int]] = {
    "sgd": (sgd, 7),
    "adagrad": (adagrad, 4),
    "row_adagrad": (row_adagrad, 4),
    "rmsprop": (rmsprop, 7),
    "adadelta": (adadelta, 6),
    "adam": (adam, 9),
}
"""Each with the number of its settings."""


def read_settings(code: Code, rule: str, dtype: np.dtype) -> list[Value]:
    """Takes the next parameter."""
    settings, _ = code.array(dtype)
    return [settings[index] for index in range(RULES[rule][1])]


def apply(rule: str, run: Run, states: States) -> None:
    RULES[rule][0](run, [*states, None, None, None][:3])
