"""A kernel as it is being written: its parameters, its loops and its branches.

Python runs the body of each `for` and `with` below to write it down, not to compute it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from hogwild.jit.codegen.llvm.arrays import Array, Matrix, Span, Variable
from hogwild.jit.codegen.llvm.values import DOUBLE, INT, LONG, Operand, Text, Value, at_most, constant
from hogwild.jit.codegen.target import Target

_BLOCK = 1 << 14
_DATA = 0
_SHAPE = 2
"""Fields of PyArrayObject, which NumPy's binary interface fixes."""


class Parameter(NamedTuple):
    dtype: np.dtype
    dimensions: int
    """0 for a number."""


class Code:
    """Each parameter takes the next 64-bit word of one list. An array comes as the address of NumPy's object."""

    def __init__(self, target: Target) -> None:
        self.text = Text()
        self.parameters: list[Parameter] = []
        self.target = target
        self._takes_tasks = False
        self._words = 0

    def integer(self) -> Value:
        self.parameters.append(Parameter(LONG, 0))
        return self._next_word()

    def number(self, dtype: np.dtype) -> Value:
        self.parameters.append(Parameter(DOUBLE, 0))
        return self._next_word().view(DOUBLE).to(dtype)

    def pointer(self, dtype: np.dtype) -> Array:
        """An array that is passed as a bare address."""
        return Array.at(self.integer(), dtype)

    def array(self, dtype: np.dtype) -> tuple[Array, Value]:
        """With its length."""
        entries, shape = self._numpy_array(dtype, 1)
        return entries, shape[0]

    def matrix(self, dtype: np.dtype) -> Matrix:
        entries, shape = self._numpy_array(dtype, 2)
        return Matrix(entries, shape[0], shape[1])

    def remaining_words(self) -> Array:
        """For a list of arguments whose length varies."""
        return Array(self.text, "%words", LONG).offset(self._words)

    def tasks(self) -> tuple[Value, Value]:
        """The first of the tasks that this call is to do, and their end. Other threads do the others."""
        self._takes_tasks = True
        return Value(self.text, "%begin", LONG), Value(self.text, "%end", LONG)

    def local_array(self, dtype: np.dtype, length: int) -> Array:
        name = f"%{self.text.new_name()}"
        self.text.lines.insert(0, f"{name} = alloca [{length * dtype.itemsize} x i8], align 64")
        return Array(self.text, name, dtype)

    def lanes(self, dtype: np.dtype) -> int:
        return self.target.lanes(dtype)

    def constant(self, number: float, dtype: np.dtype = LONG, lanes: int = 1) -> Value:
        return constant(self.text, number, dtype, lanes)

    def zeros(self, dtype: np.dtype) -> Variable:
        """A vector to add up in."""
        return Variable(self.constant(0, dtype, self.lanes(dtype)))

    def multiples(self, step: int, lanes: int, dtype: np.dtype = INT) -> Value:
        """The vector 0, step, 2 step and so on."""
        entries = ", ".join(f"i{8 * dtype.itemsize} {lane * step}" for lane in range(lanes))
        return Value(self.text, f"<{entries}>", dtype, lanes)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask. `count` must fit into 32 bits."""
        return self.multiples(1, lanes) < count.to(INT)

    def range(self, stop: Operand, step: int = 1, start: Value | None = None) -> Iterator[Value]:
        counter = Variable(self.constant(0) if start is None else start)
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def spans(self, size: Value, dtype: np.dtype) -> Iterator[Span]:
        """The body is written twice: for the whole vectors, and for what is left."""
        lanes = self.lanes(dtype)
        whole = size & -lanes
        for start in self.range(whole, lanes):
            yield Span(start, lanes)
        with self.when(whole < size):
            yield Span(whole, lanes, self.first_lanes(size - whole, lanes))

    def sum_of_squares(self, array: Array, size: Value) -> Value:
        """As a double. It goes in blocks, since a long sum in float32 would lose its small terms."""
        total = Variable(self.constant(0, DOUBLE))
        for start in self.range(size, _BLOCK):
            block = array.offset(start)
            squares = self.zeros(array.dtype)
            for span in self.spans(at_most(size - start, _BLOCK), array.dtype):
                values = block[span]
                squares.value += values * values
            total.value += squares.value.sum().to(DOUBLE)
        return total.value

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        head = self.text.new_name()
        self.text.lines += [f"br label %{head}", f"{head}:"]
        with self._branch(condition(), head):
            yield

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._branch(condition, None):
            yield

    def finish(self, result: Operand) -> None:
        """Return from the kernel. One that reaches its end returns 0."""
        value = result.to(DOUBLE) if isinstance(result, Value) else self.constant(result, DOUBLE)
        self.text.lines += [f"ret double {value.name}", f"{self.text.new_name()}:"]

    def pause(self) -> None:
        """For a loop that waits for another thread."""
        hint = ("aarch64.hint", [("i32", "1")]) if self.target.is_arm else ("x86.sse2.pause", [])
        self.text.lines.append(self.text.call("void", *hint))

    def call_library(self, name: str) -> Value:
        """A function of the process that takes nothing and returns an int."""
        self.text.declarations.add(f"declare i32 @{name}()")
        return Value(self.text, self.text.assign(f"call i32 @{name}()"), INT)

    def call_function(self, address: Value, *pointers: Array) -> None:
        """A C function that returns an int, which is dropped."""
        function = self.text.assign(f"inttoptr i64 {address.name} to ptr")
        self.text.assign(f"call i32 {function}({', '.join(f'ptr {array.pointer}' for array in pointers)})")

    def call(self, kernel: Value, words: Array, begin: Value, end: Value) -> Value:
        """Some tasks of another kernel, which is given by its address."""
        function = self.text.assign(f"inttoptr i64 {kernel.name} to ptr")
        return kernel.derive(f"call double {function}(ptr {words.pointer}, i64 {begin.name}, i64 {end.name})", DOUBLE)

    def source(self, name: str) -> str:
        tasks = ", i64 %begin, i64 %end" if self._takes_tasks else ""
        head = f"define double @{name}(ptr %words{tasks}) nounwind {{"
        return "\n".join([head, *self.text.lines, "ret double 0.0", "}"])

    @contextmanager
    def _branch(self, condition: Value, then: str | None) -> Iterator[None]:
        inside = self.text.new_name()
        after = self.text.new_name()
        self.text.lines += [f"br i1 {condition.name}, label %{inside}, label %{after}", f"{inside}:"]
        yield
        self.text.lines += [f"br label %{then or after}", f"{after}:"]

    def _numpy_array(self, dtype: np.dtype, dimensions: int) -> tuple[Array, Array]:
        """Its entries and its shape, read as C code reads them. Asking for them in Python would take microseconds."""
        self.parameters.append(Parameter(dtype, dimensions))
        fields = Array.at(self._next_word() + object.__basicsize__, LONG)
        return Array.at(fields[_DATA], dtype), Array.at(fields[_SHAPE], LONG)

    def _next_word(self) -> Value:
        self._words += 1
        return Array(self.text, "%words", LONG)[self._words - 1]
