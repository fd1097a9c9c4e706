"""Lets one recording serve every call, though the function computes with Python numbers that change."""

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from hogwild.jit.capture.graph import Variable
from hogwild.runtime import nested

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_SAFE = (operator.add, operator.sub, operator.mul, operator.neg, abs, float, bool)
_SAFE_COMPARISONS = tuple(getattr(operator, name) for name in _COMPARISONS)


class Notes(Protocol):
    """Where a number writes down what is done with it."""

    @property
    def is_listening(self) -> bool:
        """False in another thread, and after the rehearsal."""

    def compute(self, function: Callable, operands: tuple, can_fail: bool) -> Variable: ...

    def expect(self, variable: Variable, value: Any) -> None: ...


class Number:
    """Stands in for an int or a float. Arithmetic on it is done again in each replay, by Python's own rules.

    Any other use fixes its value, and the recording then serves only calls in which it has that value.
    """

    __slots__ = ("value", "variable", "_notes")

    def __init__(self, value: Any, variable: Variable, notes: Notes) -> None:
        self.value = value
        self.variable = variable
        self._notes = notes

    def fixed(self) -> Any:
        if self._notes.is_listening:
            self._notes.expect(self.variable, self.value)
        return self.value

    def derived(self, function: Callable, *operands: Any) -> Any:
        """A result that is no number, such as that of a comparison, is fixed."""
        value = function(*[operand.value if type(operand) is Number else operand for operand in operands])
        if not self._notes.is_listening:
            return value
        is_safe = function in _SAFE or function in _SAFE_COMPARISONS
        is_safe |= function in _DIVISIONS and type(operands[1]) is not Number
        variables = tuple(operand.variable if type(operand) is Number else operand for operand in operands)
        result = Number(value, self._notes.compute(function, variables, not is_safe), self._notes)
        return result if type(value) in nested.NUMBER_TYPES else result.fixed()

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        """It makes torch accept a number. Mostly `FunctionWatch` has replaced it before this."""
        args, kwargs = fixed((args, kwargs or {}))
        return function(*args, **kwargs)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        return lifted(function if method == "__call__" else getattr(function, method))(*operands, **options)

    def __array_function__(self, function: Callable, types: Any, args: tuple, kwargs: dict) -> Any:
        return lifted(function)(*args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.fixed(), dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for the user's `isinstance`

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        if name.startswith("__"):
            raise AttributeError(name)
        return lifted(getattr(type(self.value), name), self) if callable(attribute) else getattr(self.fixed(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.fixed(),)

    def __round__(self, *digits: int) -> Any:
        return self.derived(round, self, *digits)

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __int__(self) -> int:
        return fixed(self.derived(int, self))

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __str__(self) -> str:
        return str(self.fixed())

    def __format__(self, form: str) -> str:
        return format(self.fixed(), form)


def fixed(value: Any) -> Any:
    """With a plain number for each stand-in inside it."""
    if type(value) is slice:
        return slice(*fixed((value.start, value.stop, value.step)))
    if type(value) is Number:
        return value.fixed()
    return nested.substitute(value, (Number, slice), fixed)


def is_scalar(value: object) -> bool:
    return type(value) is Number or type(value) in nested.NUMBER_TYPES or type(value) is bool


def lifted(function: Callable, *first: Any) -> Callable:
    """For a pure function of numbers."""

    def call(*args: Any, **kwargs: Any) -> Any:
        args = (*first, *args)
        number = next((argument for argument in args if type(argument) is Number), None)
        if number is None or kwargs or not all(is_scalar(argument) or argument is None for argument in args):
            return function(*fixed(args), **fixed(kwargs))
        return number.derived(function, *args)

    return call


def _binary(function: Callable, is_reflected: bool) -> Callable:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        return lifted(function)(*((other, self) if is_reflected else (self, other)))

    return method


def _unary(function: Callable) -> Callable:
    return lambda self: self.derived(function, self)


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Number, f"__{_name.rstrip('_')}__", _binary(getattr(operator, _name), is_reflected=False))
for _name in _ARITHMETIC:
    setattr(Number, f"__r{_name.rstrip('_')}__", _binary(getattr(operator, _name), is_reflected=True))
for _function in (operator.neg, operator.pos, abs, bool, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _unary(_function))
