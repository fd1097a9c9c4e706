"""Lets one recording serve every step, though the loss reads `current_worker()`'s step, epoch or progress."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from hogwild.context import Context, Worker, active_context

_READERS: dict[str, Callable[[Context], int | float]] = {
    "step": lambda context: context.step,
    "progress": lambda context: context.progress,
    "epoch": lambda context: context.worker.epoch,
    "seed": lambda context: context.worker.seed,
}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Position:
    """Where the run stands, as far as one recording depends on it."""

    def __init__(self, context: Context) -> None:
        self._values = {name: read(context) for name, read in _READERS.items()}
        self._used: set[str] = set()
        self.conditions: list[tuple[Callable[[], Any], Any]] = []
        """What Python has taken a decision on, and the value that it had."""

    def number(self, name: str) -> "Number":
        def read() -> int | float:
            self._used.add(name)
            return self._values[name]

        return Number(read, self)

    def refresh(self) -> None:
        for name in self._used:
            self._values[name] = _READERS[name](active_context())

    def conditions_hold(self) -> bool:
        self.refresh()
        return all(compute() == value for compute, value in self.conditions)

    def stand_in_for(self, worker: Worker) -> Worker:
        numbers: dict[str, Any] = {name: self.number(name) for name in ("epoch", "seed")}
        return replace(worker, **numbers)


class Number:
    """Stands in for an int or a float. Arithmetic on it is done again at each step, by Python's own rules.

    Any other use fixes its value, and the recording then holds only for as long as the value does.
    """

    __array_ufunc__ = None

    def __init__(self, compute: Callable[[], Any], position: Position) -> None:
        self.compute = compute
        self._position = position

    def fixed(self) -> Any:
        value = self.compute()
        self._position.conditions.append((self.compute, value))
        return value

    def derived(self, function: Callable, *operands: Any) -> "Number":
        def compute() -> Any:
            return function(*[operand.compute() if isinstance(operand, Number) else operand for operand in operands])

        return Number(compute, self._position)

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        """It makes torch accept a number in the place of a tensor. The recorder has replaced it before this."""
        return NotImplemented

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.compute())  # for the user's `isinstance`

    def __neg__(self) -> "Number":
        return self.derived(operator.neg, self)

    def __abs__(self) -> "Number":
        return self.derived(abs, self)

    def __round__(self, digits: int | None = None) -> "Number":
        return self.derived(round, self, digits)

    def __bool__(self) -> bool:
        return self.derived(bool, self).fixed()

    def __int__(self) -> int:
        return self.derived(int, self).fixed()

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __format__(self, form: str) -> str:
        return format(self.fixed(), form)


def _method(name: str, is_reflected: bool) -> Callable:
    function = getattr(operator, name)

    def method(self: Number, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        if not isinstance(other, int | float):
            return function(*[operand.fixed() if operand is self else operand for operand in operands])
        result = self.derived(function, *operands)
        return result.fixed() if name in _COMPARISONS else result

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Number, f"__{_name}__", _method(_name, is_reflected=False))
for _name in _ARITHMETIC:
    setattr(Number, f"__r{_name}__", _method(_name, is_reflected=True))
