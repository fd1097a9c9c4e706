"""Kernels that compute each entry by itself."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from hogwild.runtime.jit.elementary import erf, exp, log, log1p, sigmoid, tanh
from hogwild.runtime.jit.values import BOOL, FLOAT, LONG, Value, at_least, at_most, sqrt, where
from hogwild.speedups.codegen.statements import Constant, Load, Node, apply
from hogwild.speedups.codegen.writer import Writer, cast, require, require_floats

Function = Callable[..., Value]
Operand = Load | float
_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _softplus_backward(gradient: Value, x: Value, beta: Value, threshold: Value) -> Value:
    power = exp(x * beta)
    return where(x * beta > threshold, gradient, gradient * power / (power + 1))


def _silu_backward(gradient: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


def _gelu_backward(gradient: Value, x: Value) -> Value:
    density = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return gradient * (0.5 * (1 + erf(x * math.sqrt(0.5))) + x * density)


def _tanh_gelu_backward(gradient: Value, x: Value) -> Value:
    gate = tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))
    slope = (1 - gate * gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
    return gradient * (0.5 * (1 + gate) + 0.5 * x * slope)


_ARITHMETIC: dict[str, Function] = {
    "add.Tensor add.Scalar": lambda x, other, alpha: x + alpha * other,
    "sub.Tensor sub.Scalar": lambda x, other, alpha: x - alpha * other,
    "rsub.Tensor rsub.Scalar": lambda x, other, alpha: other - alpha * x,
    "mul.Tensor mul.Scalar": operator.mul,
    "neg.default": operator.neg,
    "abs.default": abs,
    "relu.default": lambda x: at_least(x, 0),
}
_FLOATING: dict[str, Function] = {
    "div.Tensor div.Scalar": operator.truediv,
    "reciprocal.default": lambda x: 1 / x,
    "sqrt.default": sqrt,
    "rsqrt.default": lambda x: 1 / sqrt(x),
    "exp.default": exp,
    "log.default": log,
    "log1p.default": log1p,
    "sgn.default sign.default": lambda x: (x > 0).to(FLOAT) - (x < 0).to(FLOAT),
    "sigmoid.default": sigmoid,
    "sigmoid_backward.default": lambda gradient, y: gradient * (1 - y) * y,
    "tanh.default": tanh,
    "tanh_backward.default": lambda gradient, y: gradient * (1 - y * y),
    "threshold_backward.default": lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    "leaky_relu.default": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward.default": lambda gradient, x, slope, _: where(x > 0, gradient, gradient * slope),
    "softplus.default": _softplus,
    "softplus_backward.default": _softplus_backward,
    "silu.default": lambda x: x / (1 + exp(-x)),
    "silu_backward.default": _silu_backward,
}
_COMPARISONS: dict[str, Function] = {
    "eq.Tensor eq.Scalar": lambda x, other: x.equals(other),
    "ne.Tensor ne.Scalar": lambda x, other: x.differs(other),
    "lt.Tensor lt.Scalar": operator.lt,
    "le.Tensor le.Scalar": operator.le,
    "gt.Tensor gt.Scalar": operator.gt,
    "ge.Tensor ge.Scalar": operator.ge,
}
_LOGICAL: dict[str, Function] = {
    "bitwise_and.Tensor logical_and.default": operator.and_,
    "bitwise_or.Tensor logical_or.default": operator.or_,
    "bitwise_not.default logical_not.default": operator.invert,
}
_POWERS: dict[float, Function] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
}
_GELUS: dict[str, Function] = {
    "none": lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    "tanh": lambda x: 0.5 * x * (1 + tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))),
}


def as_node(operand: Operand, dtype: np.dtype) -> Node:
    if isinstance(operand, Load):
        return cast(operand, dtype)
    if dtype == FLOAT:
        require(isinstance(operand, int | float))
        return Constant(FLOAT, float(operand))
    require(isinstance(operand, int) and abs(operand) < 2**63)
    return Constant(dtype, int(operand))


def _computed_in(
    types: tuple[np.dtype, ...], function: Function, writer: Writer, out: Load, *operands: Operand
) -> None:
    require(out.dtype in types)
    writer.assign(out, apply(function, *[as_node(operand, out.dtype) for operand in operands]))


def _comparison(function: Function, writer: Writer, out: Load, *operands: Operand) -> None:
    types = {operand.dtype for operand in operands if isinstance(operand, Load)}
    require(types <= {FLOAT, LONG})
    writer.assign(out, apply(function, *[as_node(operand, FLOAT if FLOAT in types else LONG) for operand in operands]))


def _power(writer: Writer, out: Load, x: Load, exponent: float) -> None:
    require_floats(out, x)
    require(exponent in _POWERS)
    writer.assign(out, apply(_POWERS[exponent], x))


def _clamp(writer: Writer, out: Load, x: Load, least: float | None, most: float | None = None) -> None:
    require(out.dtype in (FLOAT, LONG) and not any(bound is not None and math.isnan(bound) for bound in (least, most)))
    value = cast(x, out.dtype)
    for function, bound in ((at_least, least), (at_most, most)):
        if bound is not None:
            value = apply(function, value, as_node(bound, out.dtype))
    writer.assign(out, value)


def _where(writer: Writer, out: Load, condition: Load, if_true: Operand, if_false: Operand) -> None:
    require(condition.dtype == BOOL)
    writer.assign(out, apply(where, condition, as_node(if_true, out.dtype), as_node(if_false, out.dtype)))


def _gelu(writer: Writer, out: Load, x: Load, approximate: str) -> None:
    writer.assign(out, apply(_GELUS[approximate], x))


def _gelu_gradient(writer: Writer, out: Load, gradient: Load, x: Load, approximate: str) -> None:
    writer.assign(out, apply(_tanh_gelu_backward if approximate == "tanh" else _gelu_backward, gradient, x))


def _log_sigmoid(writer: Writer, out: Load, saved: Load, x: Load) -> None:
    writer.assign(saved, apply(lambda x: exp(-abs(x)), x))
    writer.assign(out, apply(lambda x, power: at_most(x, 0) - log1p(power), x, saved))


def _log_sigmoid_backward(writer: Writer, out: Load, gradient: Load, x: Load, saved: Load) -> None:
    writer.assign(out, apply(lambda own, x, power: own * where(x < 0, 1, power) / (1 + power), gradient, x, saved))


def _by_name(functions: dict[str, Function], lowering: Callable) -> dict[str, Callable]:
    return {name: partial(lowering, function) for names, function in functions.items() for name in names.split()}


LOWERINGS: dict[str, Callable] = {
    **_by_name(_ARITHMETIC, partial(_computed_in, (FLOAT, LONG))),
    **_by_name(_FLOATING, partial(_computed_in, (FLOAT,))),
    **_by_name(_LOGICAL, partial(_computed_in, (BOOL,))),
    **_by_name(_COMPARISONS, _comparison),
    "pow.Tensor_Scalar": _power,
    "clamp.default": _clamp,
    "clamp_min.default": _clamp,
    "where.self": _where,
    "masked_fill.Scalar": lambda writer, out, x, mask, value: _where(writer, out, mask, value, x),
    "gelu.default": _gelu,
    "gelu_backward.default": _gelu_gradient,
    "log_sigmoid_forward.default": _log_sigmoid,
    "log_sigmoid_backward.default": _log_sigmoid_backward,
}
