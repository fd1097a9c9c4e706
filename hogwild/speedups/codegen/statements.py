"""What a kernel computes: one expression for each entry of a target, over operands that are views of buffers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from hogwild.runtime.jit.values import DOUBLE, FLOAT, LONG, Value

POSITION = -1
"""In place of a buffer: the load gives its own address."""
CHECK = -2
"""In place of a target's buffer: the step stops unless the value is 0."""


class Lookup(NamedTuple):
    """A dimension whose index is computed. One outside `size` counts as 0, so no kernel leaves its memory."""

    value: "Node"
    size: int
    stride: int


class Load(NamedTuple):
    buffer: int
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    lookups: tuple[Lookup, ...] = ()

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> "Load":
        return Load(self.buffer, self.dtype, self.offset, tuple(shape), tuple(strides), self.lookups)

    def expand(self, shape: Sequence[int]) -> "Load":
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.as_strided(shape, [0] * (len(shape) - len(own)) + own)

    def permute(self, *dims: int | None) -> "Load":
        """None is a new dimension of size 1. One that is left out stays at index 0."""
        shape = [1 if dim is None else self.shape[dim] for dim in dims]
        return self.as_strided(shape, [0 if dim is None else self.strides[dim] for dim in dims])

    def unsqueeze(self, dim: int) -> "Load":
        dims: list[int | None] = list(range(len(self.shape)))
        dims.insert(dim % (len(dims) + 1), None)
        return self.permute(*dims)

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "Load":
        shape = list(self.shape)
        strides = list(self.strides)
        shape[dim] = length
        strides[dim] *= step
        return Load(
            self.buffer, self.dtype, self.offset + start * self.strides[dim], tuple(shape), tuple(strides), self.lookups
        )

    def split(self, dim: int, inner: int) -> "Load":
        shape = (*self.shape[:dim], self.shape[dim] // inner, inner, *self.shape[dim + 1 :])
        return self.as_strided(shape, (*self.strides[:dim], self.strides[dim] * inner, *self.strides[dim:]))

    def looked_up(self, dim: int, index: "Node") -> "Load":
        """That dimension gets size 1, and `index` chooses the place in it."""
        lookup = Lookup(index, self.shape[dim], self.strides[dim])
        return self.narrow(dim, 0, 1)._replace(lookups=(*self.lookups, lookup))


class Constant(NamedTuple):
    dtype: np.dtype
    value: float


class Apply(NamedTuple):
    function: Callable[..., Value]
    operands: tuple["Node", ...]


class Reduce(NamedTuple):
    """Over the dimensions that the statement's target lacks."""

    kind: Literal["sum", "double sum", "max"]
    """Only a double sum gives float64."""
    operand: "Node"


Node = Load | Constant | Apply | Reduce


class Statement(NamedTuple):
    """All its loads have the target's shape, in which a reduced dimension has stride 0."""

    target: Load
    value: Node


class Product(NamedTuple):
    """`target = start + sum(left * right)`. The dimensions are any outer ones, rows, columns and the summed ones.

    `left` is the same in all columns, and `right` in all rows. Along the columns, `right` and `target` have stride 1.
    """

    target: Load
    left: Load
    right: Load
    start: Load | None
    summed: int


_functions: dict[object, Callable[..., Value]] = {}


def apply(function: Callable[..., Value], *operands: Node | float) -> Apply:
    """A plain number is float32. Statements with the same code share a kernel, so `function` must be no closure."""
    assert not getattr(function, "__closure__", None)
    function = _functions.setdefault(getattr(function, "__code__", function), function)
    return Apply(function, tuple(own if isinstance(own, tuple) else Constant(FLOAT, own) for own in operands))


def total(operand: Node) -> Reduce:
    return Reduce("sum", operand)


def exact_mean(operand: Node, count: int) -> Apply:
    """Rounded once, so that equal values have themselves as their mean."""
    return apply(
        lambda total, count: (total / count.to(DOUBLE)).to(FLOAT), Reduce("double sum", operand), Constant(LONG, count)
    )


def position(shape: Sequence[int], strides: Sequence[int], first: int = 0) -> Load:
    return Load(POSITION, LONG, first, tuple(shape), tuple(strides))


def children(node: Node) -> Sequence[Node]:
    if isinstance(node, Load):
        return [lookup.value for lookup in node.lookups]
    if isinstance(node, Apply):
        return node.operands
    return [node.operand] if isinstance(node, Reduce) else []


def nodes_in(node: Node) -> Iterator[Node]:
    """Each after those that it needs."""
    for child in children(node):
        yield from nodes_in(child)
    yield node


def loads_in(node: Node) -> list[Load]:
    return [own for own in nodes_in(node) if isinstance(own, Load)]


def rewrite(
    node: Node, new_load: Callable[[Load], Node], new_constant: Callable[[Constant], Node] = lambda same: same
) -> Node:
    if isinstance(node, Load):
        if node.lookups:
            lookups = [own._replace(value=rewrite(own.value, new_load, new_constant)) for own in node.lookups]
            node = node._replace(lookups=tuple(lookups))
        return new_load(node)
    if isinstance(node, Apply):
        return Apply(node.function, tuple([rewrite(own, new_load, new_constant) for own in node.operands]))
    if isinstance(node, Reduce):
        return Reduce(node.kind, rewrite(node.operand, new_load, new_constant))
    return new_constant(node)


def coalesced(statement: Statement) -> Statement:
    """With as few dimensions as possible: the target's from the outermost in, and then the reduced ones."""
    target = statement.target
    loads = [target, *loads_in(statement.value)]
    dims = [dim for dim, size in enumerate(target.shape) if size > 1]
    dims.sort(key=lambda dim: (-target.strides[dim], -max(load.strides[dim] for load in loads)))
    shape: list[int] = []
    kept: list[int] = []
    for dim in dims:
        size = target.shape[dim]
        if kept and all(load.strides[kept[-1]] == load.strides[dim] * size for load in loads):
            shape[-1] *= size
            kept[-1] = dim
        else:
            shape.append(size)
            kept.append(dim)

    def reshaped(load: Load) -> Load:
        return load.as_strided(shape, [load.strides[dim] for dim in kept])

    return Statement(reshaped(target), rewrite(statement.value, reshaped))
