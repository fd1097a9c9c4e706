"""A kernel's memory. Nothing here checks an index."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hogwild.jit.codegen.llvm.values import BOOL, BYTE, LONG, Operand, Text, Value, constant, suffix, type_name


@dataclass(frozen=True)
class Span:
    """The entries of one vector in an array."""

    start: Value | int
    lanes: int
    mask: Value | None = None
    """The lanes that lie inside. The others are never touched, and read as 0."""


class Array:
    """Its index is a number, a `Span` or a vector of numbers."""

    def __init__(self, text: Text, pointer: str, dtype: np.dtype) -> None:
        self._text = text
        self.pointer = pointer
        self.dtype = dtype
        self._stored = BYTE if dtype == BOOL else dtype

    @classmethod
    def at(cls, address: Value, dtype: np.dtype) -> "Array":
        return cls(address.text, address.text.assign(f"inttoptr i64 {address.name} to ptr"), dtype)

    def address(self) -> Value:
        return Value(self._text, self._text.assign(f"ptrtoint ptr {self.pointer} to i64"), LONG)

    def offset(self, index: Value | int) -> "Array":
        """The array from this entry on."""
        return Array(self._text, self._pointer_to(index), self.dtype)

    def __getitem__(self, index: Value | int | Span) -> Value:
        span = index if isinstance(index, Span) else Span(index, 1)
        kind = type_name(self._stored, span.lanes)
        pointer = self._pointer_to(span.start)
        if span.mask is None:
            instruction = f"load {kind}, ptr {pointer}, align 1"
        else:
            arguments = [("ptr", pointer), ("i32", "1"), span.mask.typed, (kind, "zeroinitializer")]
            instruction = self._text.call(kind, f"masked.load.{suffix(self._stored, span.lanes)}.p0", arguments)
        return self._loaded(instruction, span.lanes)

    def __setitem__(self, index: Value | int | Span, value: Operand) -> None:
        span = index if isinstance(index, Span) else Span(index, 1)
        stored = self._storable(value, span.lanes)
        pointer = self._pointer_to(span.start)
        if span.mask is None:
            instruction = f"store {stored.type} {stored.name}, ptr {pointer}, align 1"
        else:
            arguments = [stored.typed, ("ptr", pointer), ("i32", "1"), span.mask.typed]
            instruction = self._text.call("void", f"masked.store.{suffix(self._stored, span.lanes)}.p0", arguments)
        self._text.lines.append(instruction)

    def gather(self, indices: Value, mask: Value | None) -> Value:
        lanes = indices.lanes
        kind = type_name(self._stored, lanes)
        name = f"masked.gather.{suffix(self._stored, lanes)}.v{lanes}p0"
        return self._loaded(
            self._text.call(kind, name, [*self._addresses(indices, mask), (kind, "zeroinitializer")]), lanes
        )

    def scatter(self, indices: Value, mask: Value | None, value: Value) -> None:
        lanes = indices.lanes
        name = f"masked.scatter.{suffix(self._stored, lanes)}.v{lanes}p0"
        arguments = [self._storable(value, lanes).typed, *self._addresses(indices, mask)]
        self._text.lines.append(self._text.call("void", name, arguments))

    def load_atomic(self, index: Value | int) -> Value:
        """Of 64 bits. It also makes visible all that the storing thread had written before."""
        return self._loaded(f"load atomic i64, ptr {self._pointer_to(index)} acquire, align 8", 1)

    def store_atomic(self, index: Value | int, value: Operand) -> None:
        stored = self._storable(value, 1)
        self._text.lines.append(f"store atomic i64 {stored.name}, ptr {self._pointer_to(index)} release, align 8")

    def update_atomic(self, index: Value | int, how: Literal["xchg", "add"], value: int) -> Value:
        """Returns the old value."""
        return self._loaded(f"atomicrmw {how} ptr {self._pointer_to(index)}, i64 {value} acq_rel", 1)

    def prefetch(self, index: Value | int, for_writing: bool) -> None:
        """Ask for a cache line that will soon be needed."""
        arguments = [("ptr", self._pointer_to(index)), ("i32", str(int(for_writing))), ("i32", "3"), ("i32", "1")]
        self._text.lines.append(self._text.call("void", "prefetch.p0", arguments))

    def _pointer_to(self, index: Value | int) -> str:
        if not isinstance(index, Value):
            if not index:
                return self.pointer
            index = constant(self._text, index, LONG)
        element = type_name(self._stored, 1)
        return self._text.assign(f"getelementptr {element}, ptr {self.pointer}, {index.type} {index.name}")

    def _addresses(self, indices: Value, mask: Value | None) -> list[tuple[str, str]]:
        if mask is None:
            mask = constant(self._text, True, BOOL, indices.lanes)
        return [(f"<{indices.lanes} x ptr>", self._pointer_to(indices)), ("i32", "1"), mask.typed]

    def _loaded(self, instruction: str, lanes: int) -> Value:
        return Value(self._text, self._text.assign(instruction), self._stored, lanes).to(self.dtype)

    def _storable(self, value: Operand, lanes: int) -> Value:
        if not isinstance(value, Value):
            return constant(self._text, value, self._stored, lanes)
        return value.to(self.dtype).to(self._stored).expand(lanes)


@dataclass(frozen=True)
class Matrix:
    """Contiguous."""

    entries: Array
    height: Value
    width: Value

    def __getitem__(self, row: Value) -> Array:
        return self.entries.offset(row * self.width)


class Variable:
    """A value that changes from one round of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = f"%{initial.text.new_name()}"
        initial.text.lines.insert(0, f"{self._slot} = alloca {initial.type}")
        self.value = initial

    @property
    def value(self) -> Value:
        return self._initial.derive(f"load {self._initial.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Value) -> None:
        new = new.expand(self._initial.lanes)
        new.text.lines.append(f"store {new.type} {new.name}, ptr {self._slot}")
