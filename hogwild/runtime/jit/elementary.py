"""Elementary functions in float32, right to a few units in the last place. NaN and infinity go as in torch."""

import math
from collections.abc import Sequence

from hogwild.runtime.jit.values import FLOAT, INT, Value, alike, at_least, at_most, intrinsic, multiply_add, where

_LOG_2_HEAD = 0.693359375  # so short that its product with an exponent is exact
_LOG_2_TAIL = math.log(2) - _LOG_2_HEAD
_ROUNDER = 1.5 * 2**23  # adding it leaves no bits for a fraction
_BIAS = 127
_FRACTION_BITS = 23
_ROOT_HALF_BITS = 0x3F3504F3
_SMALLEST_NORMAL = 2.0**-126
_EXP_SERIES = [1 / math.factorial(power) for power in range(8)]
_ATANH_SERIES = [2 / power for power in (1, 3, 5, 7, 9)]
_TANH_SERIES = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]
# Abramowitz and Stegun, formula 7.1.26.
_ERF_SCALE = 0.3275911
_ERF_SERIES = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


def exp(x: Value) -> Value:
    x = at_most(at_least(x, -105), 89)
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    rest = multiply_add(power, -_LOG_2_TAIL, multiply_add(power, -_LOG_2_HEAD, x))
    # In two halves, since the whole power of two may lie outside the normal numbers.
    doubly_biased = (shifted.view(INT) + 2 * _BIAS) & 0x1FF
    half = doubly_biased >> 1
    return _polynomial(rest, _EXP_SERIES) * _from_exponent(half) * _from_exponent(doubly_biased - half)


def log(x: Value) -> Value:
    is_tiny = x < _SMALLEST_NORMAL
    bits = where(is_tiny, x * 2.0**_FRACTION_BITS, x).view(INT)
    moved = bits + ((_BIAS << _FRACTION_BITS) - _ROOT_HALF_BITS)
    power = (moved >> _FRACTION_BITS).to(FLOAT) - where(is_tiny, _BIAS + _FRACTION_BITS, _BIAS)
    near_one = ((moved & ((1 << _FRACTION_BITS) - 1)) + _ROOT_HALF_BITS).view(FLOAT)
    ratio = (near_one - 1) / (near_one + 1)
    rest = multiply_add(ratio, _polynomial(ratio * ratio, _ATANH_SERIES), power * _LOG_2_TAIL)
    result = where(x < math.inf, multiply_add(power, _LOG_2_HEAD, rest), x)
    return where(x > 0, result, where(x.equals(0), -math.inf, math.nan))


def log1p(x: Value) -> Value:
    """The second factor makes up for the digits that adding 1 has lost."""
    total = x + 1
    kept = total - 1
    return where(kept.equals(0), x, log(total) * where(kept.equals(x), 1, x / kept))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    size = abs(x)
    large = 1 - 2 / (exp(size + size) + 1)
    return where(size < 0.35, x * _polynomial(x * x, _TANH_SERIES), intrinsic("copysign", large, x))


def erf(x: Value) -> Value:
    """Right to 6e-7, which is not a relative error."""
    rest = _polynomial(1 / multiply_add(abs(x), _ERF_SCALE, 1), _ERF_SERIES) * exp(-(x * x))
    return intrinsic("copysign", 1 - rest, x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """From the constant one up."""
    total = alike(coefficients[-1], x)[0]
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _from_exponent(biased: Value) -> Value:
    return (biased << _FRACTION_BITS).view(FLOAT)
