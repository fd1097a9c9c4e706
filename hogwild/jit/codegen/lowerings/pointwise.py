"""Kernels that compute each entry by itself."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from hogwild.jit.codegen.expressions import (
    Constant,
    Load,
    Node,
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    log1p_to_one,
    require,
    scalar,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from hogwild.jit.codegen.llvm.values import BOOL, DOUBLE, FLOAT, LONG
from hogwild.jit.codegen.writer import Writer

Function = Callable[..., Node]
Operand = Load | float
_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def as_node(operand: Operand, dtype: np.dtype) -> Node:
    return operand.to(dtype) if isinstance(operand, Load) else scalar(operand, dtype)


def maximum(x: Node, other: Node) -> Node:
    return where(other.differs(other), other, x.at_least(other))


def minimum(x: Node, other: Node) -> Node:
    return where(other.differs(other), other, x.at_most(other))


def lerp(x: Node, end: Node, weight: Node) -> Node:
    return where(abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


def _softplus(writer: Writer, out: Load, x: Load, beta: float, threshold: float) -> None:
    scaled = x if beta == 1 else x * scalar(beta, x.dtype)
    soft = scaled.at_least(0) + log1p_to_one(exp(-abs(scaled)))
    writer.assign(
        out, where(scaled > scalar(threshold, x.dtype), x, soft if beta == 1 else soft / scalar(beta, x.dtype))
    )


def _softplus_backward(gradient: Node, x: Node, beta: Node, threshold: Node) -> Node:
    scaled = x * beta
    power = exp(scaled)
    return where(scaled > threshold, gradient, gradient * power / (power + 1))


def _silu_backward(gradient: Node, x: Node) -> Node:
    gate = sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


def _gelu(writer: Writer, out: Load, x: Load, approximate: str) -> None:
    inner = _GELU_SCALE * (x + _GELU_CUBIC * x * x * x)
    writer.assign(out, 0.5 * x * (1 + (tanh(inner) if approximate == "tanh" else erf(x * math.sqrt(0.5)))))


def _gelu_backward(writer: Writer, out: Load, gradient: Load, x: Load, approximate: str) -> None:
    if approximate == "tanh":
        gate = tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))
        slope = 0.5 * (1 - gate * gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
    else:
        scaled = x * math.sqrt(0.5)
        gate = erf(scaled)
        slope = exp(-(scaled * scaled)) * (1 / math.sqrt(2 * math.pi))
    writer.assign(out, gradient * (0.5 * (1 + gate) + x * slope))


def _elu_backward(
    writer: Writer, out: Load, gradient: Load, alpha: float, scale: float, inner: float, is_result: bool, x: Load
) -> None:
    below, above, rate = (scalar(number, out.dtype) for number in (alpha * scale, scale, inner))
    slope = x + below if is_result else below * exp(x * rate)
    writer.assign(out, where(x <= 0, gradient * rate * slope, gradient * above))


# Each operand is first given the type of the result.
_FUNCTIONS: dict[str, Function] = {
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "neg.default": operator.neg,
    "abs.default": abs,
    "maximum.default clamp_min.Tensor": maximum,
    "minimum.default clamp_max.Tensor": minimum,
    "addcmul.default": lambda x, first, second, value: x + value * first * second,
    "addcdiv.default": lambda x, first, second, value: x + value * first / second,
    "lerp.Scalar lerp.Tensor": lerp,
    "reciprocal.default": lambda x: 1 / x,
    "sqrt.default": sqrt,
    "rsqrt.default": lambda x: 1 / sqrt(x),
    "exp.default": exp,
    "expm1.default": expm1,
    "log.default": log,
    "log2.default": lambda x: log(x) * (1 / math.log(2)),
    "log10.default": lambda x: log(x) * (1 / math.log(10)),
    "log1p.default": log1p,
    "erf.default": erf,
    "sin.default": sin,
    "cos.default": cos,
    "floor.default": floor,
    "ceil.default": ceil,
    "sgn.default sign.default": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "bitwise_and.Tensor bitwise_and.Scalar": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar": operator.xor,
    "bitwise_not.default": operator.invert,
    "relu.default": lambda x: x.at_least(0),
    "threshold_backward.default": lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    "sigmoid.default": sigmoid,
    "sigmoid_backward.default": lambda gradient, y: gradient * (1 - y) * y,
    "tanh.default": tanh,
    "tanh_backward.default": lambda gradient, y: gradient * (1 - y * y),
    "leaky_relu.default": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward.default": lambda gradient, x, slope, _: where(x > 0, gradient, gradient * slope),
    "elu.default": lambda x, alpha, scale, inner: where(x > 0, x * scale, expm1(x * inner) * (alpha * scale)),
    "softplus_backward.default": _softplus_backward,
    "silu.default": lambda x: x / (1 + exp(-x)),
    "silu_backward.default": _silu_backward,
    "hardtanh.default": lambda x, least, most: x.at_least(least).at_most(most),
    "hardtanh_backward.default": lambda gradient, x, least, most: where((x <= least) | (x >= most), 0, gradient),
    "hardsigmoid.default": lambda x: (x + 3).at_least(0).at_most(6) / 6,
    "hardsigmoid_backward.default": lambda gradient, x: where(
        (x > -3) & (x < 3), gradient * float(FLOAT.type(1 / 6)), 0
    ),
    "hardswish.default": lambda x: x * (x + 3).at_least(0).at_most(6) / 6,
    "hardswish_backward.default": lambda gradient, x: where(
        x <= -3, 0, where(x < 3, gradient * (x / 3 + 0.5), gradient)
    ),
}
_COMPARISONS: dict[str, Function] = {
    "eq.Tensor eq.Scalar": lambda x, other: x.equals(other),
    "ne.Tensor ne.Scalar": lambda x, other: x.differs(other),
    "lt.Tensor lt.Scalar": operator.lt,
    "le.Tensor le.Scalar": operator.le,
    "gt.Tensor gt.Scalar": operator.gt,
    "ge.Tensor ge.Scalar": operator.ge,
    "isnan.default": lambda x: x.differs(x),
    "logical_and.default": lambda x, other: x.to(BOOL) & other.to(BOOL),
    "logical_or.default": lambda x, other: x.to(BOOL) | other.to(BOOL),
    "logical_not.default": lambda x: ~x.to(BOOL),
}
_POWERS: dict[float, Function] = {
    0: lambda x: Constant(x.dtype, 1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _operands_as(dtype: np.dtype, operands: tuple[Operand, ...]) -> list[Node]:
    """Torch would compute in the wider type of a tensor, and only then round for a result in place."""
    tensors = [operand for operand in operands if isinstance(operand, Load) and operand.shape]
    require(not any(tensor.dtype.kind == dtype.kind and tensor.dtype.itemsize > dtype.itemsize for tensor in tensors))
    return [as_node(operand, dtype) for operand in operands]


def _in_type_of_result(function: Function, writer: Writer, out: Load, *operands: Operand) -> None:
    writer.assign(out, function(*_operands_as(out.dtype, operands)))


def _sum(function: Function, writer: Writer, out: Load, x: Load, other: Operand, alpha: float) -> None:
    first, second = _operands_as(out.dtype, (x, other))
    writer.assign(out, function(first, second if alpha == 1 else scalar(alpha, out.dtype) * second))


def _comparison(function: Function, writer: Writer, out: Load, *operands: Operand) -> None:
    types = {operand.dtype for operand in operands if isinstance(operand, Load)}
    floats = {dtype for dtype in types if dtype.kind == "f"}
    require(len(floats) <= 1)
    dtype = floats.pop() if floats else LONG
    require(dtype != LONG or len(types) == 1 or LONG not in types)
    writer.assign(out, function(*[as_node(operand, dtype) for operand in operands]).to(out.dtype))


def _power(writer: Writer, out: Load, x: Load, exponent: float) -> None:
    base = x.to(out.dtype)
    if exponent in _POWERS:
        writer.assign(out, _POWERS[exponent](base))
        return
    require(isinstance(exponent, float) and not exponent.is_integer() and out.dtype == FLOAT)
    # In float64, since the logarithm's rounding grows with the result. Only minus infinity may be negative.
    logarithm = log(where(base.equals(-math.inf), math.inf, base).to(DOUBLE))
    writer.assign(out, exp(logarithm * scalar(exponent, DOUBLE)).to(FLOAT))


def _clamp(writer: Writer, out: Load, x: Load, least: Operand | None, most: Operand | None = None) -> None:
    value = x.to(out.dtype)
    for plain, with_nan, bound in ((Node.at_least, maximum, least), (Node.at_most, minimum, most)):
        if bound is not None:
            may_be_nan = isinstance(bound, Load) or math.isnan(bound)
            value = (with_nan if may_be_nan else plain)(value, as_node(bound, out.dtype))
    writer.assign(out, value)


def _where(writer: Writer, out: Load, condition: Load, if_true: Operand, if_false: Operand) -> None:
    writer.assign(out, where(condition, as_node(if_true, out.dtype), as_node(if_false, out.dtype)))


def _log_sigmoid(writer: Writer, out: Load, saved: Load, x: Load) -> None:
    writer.assign(saved, exp(-abs(x)))
    writer.assign(out, x.at_most(0) - log1p_to_one(saved))


def _log_sigmoid_backward(writer: Writer, out: Load, gradient: Load, x: Load, saved: Load) -> None:
    writer.assign(out, gradient * where(x < 0, 1, saved) / (1 + saved))


add = partial(_sum, operator.add)
multiply = partial(_in_type_of_result, operator.mul)
LOWERINGS: dict[str, Callable] = {
    **{names: partial(_in_type_of_result, function) for names, function in _FUNCTIONS.items()},
    **{names: partial(_comparison, function) for names, function in _COMPARISONS.items()},
    "add.Tensor add.Scalar": add,
    "sub.Tensor sub.Scalar": partial(_sum, operator.sub),
    "rsub.Tensor rsub.Scalar": lambda writer, out, x, other, alpha: _sum(operator.sub, writer, out, other, x, alpha),
    "pow.Tensor_Scalar": _power,
    "clamp.default clamp.Tensor clamp_min.default": _clamp,
    "clamp_max.default": lambda writer, out, x, most: _clamp(writer, out, x, None, most),
    "where.self": _where,
    "masked_fill.Scalar masked_fill.Tensor": lambda writer, out, x, mask, value: _where(writer, out, mask, value, x),
    "softplus.default": _softplus,
    "gelu.default": _gelu,
    "gelu_backward.default": _gelu_backward,
    "elu_backward.default": _elu_backward,
    "log_sigmoid_forward.default": _log_sigmoid,
    "log_sigmoid_backward.default": _log_sigmoid_backward,
}
