"""Elementary functions, right to a few units in the last place. NaN and infinity go as in torch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hogwild.jit.codegen.llvm.values import (
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    Value,
    alike,
    at_least,
    at_most,
    constant,
    intrinsic,
    multiply_add,
    rarely,
    where,
)


class _Format(NamedTuple):
    bits: np.dtype
    fraction_bits: int
    bias: int
    exp_limits: tuple[int, int]
    """Beyond them the result is 0 or infinite."""
    exp_terms: int
    log_terms: int
    log1p_terms: int
    sine_terms: int
    half_pi: tuple[float, float, float]
    """Each part is what rounding has left of the one before."""
    largest_angle: float

    @property
    def rounder(self) -> float:
        """Adding it leaves no bits for a fraction."""
        return 1.5 * 2**self.fraction_bits


_FORMATS = {
    FLOAT: _Format(
        INT, 23, 127, (-105, 89), 8, 5, 7, 5, (1.5707963705062866, -4.371138828673793e-08, -1.7151245e-15), 1e5
    ),
    DOUBLE: _Format(
        LONG, 52, 1023, (-746, 710), 14, 11, 16, 9, (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33), 1e9
    ),
}
_LOG_2_HEAD = 0.693359375  # so short that its product with an exponent is exact
_LOG_2_TAIL = -2.121944400546905827679e-4
_TANH_SERIES = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]
# A fit of erf(x) / x by a quotient of polynomials in x², with a relative error of 2e-8.
# Beyond the limit erf rounds to 1.
_ERF_LIMIT = 3.92
_ERF_ABOVE = [1.128379146, 0.1904052846, 0.05274855648, 0.003765564454, 0.0002848812744, 2.050092173e-06]
_ERF_BELOW = [1.0, 0.5020750311, 0.1141086142, 0.01496911026, 0.001162522358, 3.809169138e-05]
_AVX_512_BYTES = 64


def exp(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    x = at_most(at_least(x, form.exp_limits[0]), form.exp_limits[1])
    shifted = multiply_add(x, 1 / math.log(2), form.rounder)
    power = shifted - form.rounder
    rest = multiply_add(power, -_LOG_2_TAIL, multiply_add(power, -_LOG_2_HEAD, x))
    result = _polynomial(rest, [1 / math.factorial(term) for term in range(form.exp_terms)])
    if x.lanes * x.dtype.itemsize == _AVX_512_BYTES:
        name = f"x86.avx512.mask.scalef.{'ps' if x.dtype == FLOAT else 'pd'}.512"
        settings = [(f"i{x.lanes}", "-1"), ("i32", "4")]  # all lanes, and the current way of rounding
        return x.derive(x.text.call(x.type, name, [result.typed, power.typed, result.typed, *settings]))
    # In two halves, since the whole power of two may lie outside the normal numbers.
    doubly_biased = (shifted.view(form.bits) + 2 * form.bias) & (4 * form.bias + 3)
    half = doubly_biased >> 1
    for exponent in (half, doubly_biased - half):
        result = result * (exponent << form.fraction_bits).view(x.dtype)
    return result


def expm1(x: Value) -> Value:
    series = [1 / math.factorial(term + 1) for term in range(_FORMATS[x.dtype].exp_terms)]
    return where(abs(x) < 0.35, x * _polynomial(x, series), exp(x) - 1)


def log(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    root_half = int(np.array(math.sqrt(0.5), x.dtype).view(form.bits))
    is_tiny = x < float(np.finfo(x.dtype).tiny)
    bits = where(is_tiny, x * 2.0**form.fraction_bits, x).view(form.bits)
    moved = bits + ((form.bias << form.fraction_bits) - root_half)
    biased = (moved >> form.fraction_bits).to(INT).to(x.dtype)
    power = where(is_tiny, biased - form.fraction_bits, biased) - form.bias
    near_one = ((moved & ((1 << form.fraction_bits) - 1)) + root_half).view(x.dtype)
    ratio = (near_one - 1) / (near_one + 1)
    series = [2 / (2 * term + 1) for term in range(form.log_terms)]
    rest = multiply_add(ratio, _polynomial(ratio * ratio, series), power * _LOG_2_TAIL)
    result = where(x < math.inf, multiply_add(power, _LOG_2_HEAD, rest), x)
    return where(x > 0, result, where(x.equals(0), -math.inf, constant(x.text, math.nan, x.dtype)))


def log1p(x: Value) -> Value:
    """The second factor makes up for the digits that adding 1 has lost."""
    total = x + 1
    kept = total - 1
    return where(kept.equals(0), x, log(total) * where(kept.equals(x), 1, x / kept))


def log1p_to_one(x: Value) -> Value:
    """For x from 0 to 1, where half of the work of `log1p` is needless."""
    ratio = x / (x + 2)
    series = [2 / (2 * term + 1) for term in range(_FORMATS[x.dtype].log1p_terms)]
    return ratio * _polynomial(ratio * ratio, series)


def tanh(x: Value) -> Value:
    size = abs(x)
    if x.dtype == DOUBLE:
        grown = expm1(2 * at_most(size, 20))
        return intrinsic("copysign", grown / (grown + 2), x)
    large = 1 - 2 / (exp(size + size) + 1)
    return where(size < 0.35, x * _polynomial(x * x, _TANH_SERIES), intrinsic("copysign", large, x))


def erf(x: Value) -> Value:
    if x.dtype == DOUBLE:
        return _erf_of_double(x)
    square = x * x
    quotient = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    return where(square > _ERF_LIMIT**2, intrinsic("copysign", 1, x), quotient)


def _erf_of_double(x: Value) -> Value:
    """Near 0 by its series, and elsewhere through a fit of exp(x²) erfc(x), which is smooth in 1 / (x + 3)."""
    series = [2 / math.sqrt(math.pi) * (-1) ** term / math.factorial(term) / (2 * term + 1) for term in range(13)]

    def scaled(points: np.ndarray) -> np.ndarray:
        return np.array([math.exp(point * point) * math.erfc(point) for point in 1 / points - 3])

    fit = np.polynomial.Chebyshev.interpolate(scaled, 17, domain=(1 / 9, 1 / 3.5))
    shift, scale = fit.mapparms()
    size = at_most(abs(x), 6)
    coefficients = np.polynomial.chebyshev.cheb2poly(fit.coef).tolist()
    rest = _polynomial(float(scale) / (size + 3) + float(shift), coefficients) * exp(-(size * size))
    return where(size < 0.5, x * _polynomial(x * x, series), intrinsic("copysign", 1 - rest, x))


def sin(x: Value) -> Value:
    return _sine(x, 0, "sin")


def cos(x: Value) -> Value:
    return _sine(x, 1, "cos")


def _sine(x: Value, quarter_turns: int, name: str) -> Value:
    """The C library takes an angle that is too large to be reduced exactly."""
    form = _FORMATS[x.dtype]
    shifted = multiply_add(x, 2 / math.pi, form.rounder)
    quarters = shifted - form.rounder
    rest = x
    for part in form.half_pi:
        rest = multiply_add(quarters, -part, rest)
    square = rest * rest
    terms = range(form.sine_terms)
    sine = rest * _polynomial(square, [(-1) ** term / math.factorial(2 * term + 1) for term in terms])
    cosine = _polynomial(square, [(-1) ** term / math.factorial(2 * term) for term in terms])
    quadrant = shifted.view(form.bits) + quarter_turns
    result = where((quadrant & 1).differs(0), cosine, sine)
    result = where((quadrant & 2).differs(0), -result, result)
    return rarely(abs(x) > form.largest_angle, lambda: intrinsic(name, x), result)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """From the constant one up."""
    total = alike(coefficients[-1], x)[0]
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total
