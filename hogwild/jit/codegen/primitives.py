"""The instructions behind each function that an expression can apply."""

import operator
from collections.abc import Callable
from functools import partial

from hogwild.jit.codegen.llvm import elementary
from hogwild.jit.codegen.llvm.values import Value, at_least, at_most, intrinsic, where

OPERATORS: dict[str, Callable[..., Value]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": Value.equals,
    "!=": Value.differs,
}
PRIMITIVES: dict[str, Callable[..., Value]] = {
    **OPERATORS,
    "neg": operator.neg,
    "abs": abs,
    "not": operator.invert,
    "is_index_in": Value.is_index_in,
    "at_least": at_least,
    "at_most": at_most,
    "where": where,
    "sqrt": partial(intrinsic, "sqrt"),
    "floor": partial(intrinsic, "floor"),
    "ceil": partial(intrinsic, "ceil"),
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "log1p_to_one": elementary.log1p_to_one,
    "tanh": elementary.tanh,
    "erf": elementary.erf,
    "sin": elementary.sin,
    "cos": elementary.cos,
}
COSTLY = frozenset({"exp", "expm1", "log", "log1p", "log1p_to_one", "tanh", "erf", "sin", "cos"})
"""Each takes about as long as ten others."""
