"""The kernel for a statement: a loop for each dimension, one of which goes by vectors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hogwild.runtime.jit.arrays import Array, Span, Variable
from hogwild.runtime.jit.code import Code
from hogwild.runtime.jit.engine import Kernel, kernel
from hogwild.runtime.jit.values import DOUBLE, FLOAT, INT, LONG, Value, at_least, at_most, where
from hogwild.speedups.codegen import transposing
from hogwild.speedups.codegen.calls import Address, KernelCall
from hogwild.speedups.codegen.statements import (
    CHECK,
    POSITION,
    Apply,
    Constant,
    Load,
    Node,
    Reduce,
    Statement,
    children,
    coalesced,
    loads_in,
    nodes_in,
    rewrite,
)

_LONGEST_SHORT_STRIDE = 1 << 26
_LARGE_TABLE = 1 << 17
_ROWS_AHEAD = 12
_LONGEST_FLOAT_SUM = 64
"""For one lane. A longer sum in float32 would lose more digits than torch's, which adds in stages."""


def call_of(statement: Statement, lanes: int) -> KernelCall:
    """Addresses, numbers and sizes are arguments, so that many statements share a kernel."""
    arguments: list[Address | float] = []
    places: dict[Address, int] = {}

    def numbered_load(load: Load) -> Load:
        address = Address.of(load)
        if address not in places:
            places[address] = len(arguments)
            arguments.append(address)
        return Load(min(load.buffer, 0), load.dtype, places[address], load.shape, load.strides, load.lookups)

    def numbered_constant(constant: Constant) -> Constant:
        arguments.append(constant.value)
        return Constant(constant.dtype, len(arguments) - 1)

    target = numbered_load(statement.target)
    value = rewrite(statement.value, numbered_load, numbered_constant)
    found, sizes = _kernel_and_sizes(Statement(target, value), lanes)
    return KernelCall(found, [*arguments, *sizes])


@functools.lru_cache(maxsize=4096)
def _kernel_and_sizes(statement: Statement, lanes: int) -> tuple[Kernel, Sequence[int]]:
    statement = coalesced(statement)
    transposition = transposing.kernel_and_sizes(statement)
    if transposition:
        return transposition
    shape = statement.target.shape
    vector = min(reversed(range(len(shape))), key=lambda dim: _cost(statement, dim, lanes), default=None)
    has_tail = vector is not None and shape[vector] % lanes != 0

    def without_shape(load: Load) -> Load:
        return load.as_strided((), load.strides)

    general = Statement(without_shape(statement.target), rewrite(statement.value, without_shape))
    summed = [dim for dim, stride in enumerate(statement.target.strides) if not stride]
    terms = math.prod(shape[dim] for dim in summed) / (lanes if vector in summed else 1)
    return _loops(general, vector, has_tail, terms > _LONGEST_FLOAT_SUM), shape


def _cost(statement: Statement, dim: int, lanes: int) -> float:
    """For each entry, if the vectors run along this dimension."""
    size = statement.target.shape[dim]
    cost = 1.0
    for load in {statement.target, *loads_in(statement.value)}:
        is_scattered = load.strides[dim] > 1 or any(dim in _dims_of(own.value) for own in load.lookups)
        cost += lanes if is_scattered and load.buffer != POSITION else load.strides[dim] > 0
    return cost * -(-size // lanes) / size


def _dims_of(node: Node) -> set[int]:
    return {dim for load in loads_in(node) for dim, stride in enumerate(load.strides) if stride}


@kernel
def _loops(code: Code, statement: Statement, vector: int | None, has_tail: bool, is_long: bool) -> None:
    _Loops(code, statement, vector, has_tail, is_long).write()


class _Scope(NamedTuple):
    """What is known inside some of the loops."""

    indices: dict[int, Value]
    values: dict[Node, Value]
    mask: Value | None


class _Loops:
    def __init__(self, code: Code, statement: Statement, vector: int | None, has_tail: bool, is_long: bool) -> None:
        self._is_long = is_long
        self._code = code
        self._statement = statement
        self._vector = vector
        self._has_tail = has_tail
        self._lanes = code.lanes(FLOAT)
        leaves = {}
        for node in [statement.target, *nodes_in(statement.value)]:
            if isinstance(node, Load | Constant):
                leaves[node.offset if isinstance(node, Load) else node.value] = node
        self._arguments = [
            code.number(FLOAT) if isinstance(leaf, Constant) and leaf.dtype == FLOAT else code.integer()
            for leaf in map(leaves.__getitem__, range(len(leaves)))
        ]
        strides = statement.target.strides
        self._sizes = [code.integer() for _ in strides]
        dims = sorted(range(len(strides)), key=lambda dim: dim == vector)
        self._kept = [dim for dim in dims if strides[dim]]
        self._reduced = [dim for dim in dims if not strides[dim]]

    def write(self) -> None:
        self._inside(self._kept, _Scope({}, {}, None), self._statement.value, self._store)

    def _inside(self, dims: Sequence[int], scope: _Scope, node: Node, use: Callable[[Value, _Scope], None]) -> None:
        """Opens these loops, computes each part of `node` as early as it can be, and hands the whole to `use`."""
        if not dims:
            use(self._value(node, scope), scope)
            return
        self._compute_early(node, scope)
        dim = dims[0]
        size = self._sizes[dim]
        for index in self._code.range(size, self._lanes if dim == self._vector else 1):
            mask = scope.mask
            if dim == self._vector and self._has_tail:
                mask = self._code.first_lanes(size - index, self._lanes)
            self._inside(dims[1:], _Scope({**scope.indices, dim: index}, dict(scope.values), mask), node, use)

    def _compute_early(self, node: Node, scope: _Scope) -> None:
        if _dims_of(node) <= scope.indices.keys() and not any(isinstance(own, Reduce) for own in nodes_in(node)):
            self._value(node, scope)
            return
        for child in children(node):
            self._compute_early(child, scope)

    def _value(self, node: Node, scope: _Scope) -> Value:
        if node not in scope.values:
            scope.values[node] = self._compute(node, scope)
        return scope.values[node]

    def _compute(self, node: Node, scope: _Scope) -> Value:
        if isinstance(node, Constant):
            return self._arguments[int(node.value)].to(node.dtype)
        if isinstance(node, Apply):
            return node.function(*[self._value(operand, scope) for operand in node.operands])
        if isinstance(node, Reduce):
            return self._reduce(node, scope)
        start, others = self._places(node, scope)
        if node.buffer == POSITION:
            first = start + self._arguments[node.offset]
            return first if others is None else first + others.to(LONG)
        array = Array.at(self._arguments[node.offset], node.dtype).offset(start)
        if others is None:
            return array[0]
        if not self._is_contiguous(node):
            return array.gather(others, scope.mask)
        self._prefetch(node, scope)
        return array[Span(0, self._lanes, scope.mask)]

    def _prefetch(self, load: Load, scope: _Scope) -> None:
        """The same part of a later row of a large table, which the processor cannot foresee."""
        ids = [own.value for own in load.lookups if own.size * own.stride >= _LARGE_TABLE]
        dims = [dim for dim in scope.indices if any(dim in _dims_of(own) for own in ids)]
        if dims:
            ahead = at_most(scope.indices[dims[-1]] + _ROWS_AHEAD, self._sizes[dims[-1]] - 1)
            start, _ = self._places(load, _Scope({**scope.indices, dims[-1]: ahead}, {}, scope.mask))
            Array.at(self._arguments[load.offset], load.dtype).prefetch(start, for_writing=False)

    def _store(self, value: Value, scope: _Scope) -> None:
        target = self._statement.target
        if target.buffer == CHECK:
            self._code.finish(value)
            return
        start, others = self._places(target, scope)
        array = Array.at(self._arguments[target.offset], target.dtype).offset(start)
        if others is None:
            array[0] = value
        elif self._is_contiguous(target):
            array[Span(0, self._lanes, scope.mask)] = value
        else:
            array.scatter(others, scope.mask, value)

    def _reduce(self, node: Reduce, scope: _Scope) -> Value:
        neutral = -math.inf if node.kind == "max" else 0.0
        dtype = DOUBLE if node.kind == "double sum" or (node.kind == "sum" and self._is_long) else FLOAT
        across_lanes = self._vector in self._reduced
        so_far = Variable(self._code.constant(neutral, dtype, 1 if self._vector is None else self._lanes))

        def take(value: Value, inner: _Scope) -> None:
            if across_lanes and inner.mask is not None:
                value = where(inner.mask, value, neutral)
            so_far.value = at_least(so_far.value, value) if node.kind == "max" else so_far.value + value.to(dtype)

        self._inside(self._reduced, scope, node.operand, take)
        result = so_far.value
        if across_lanes:
            result = result.max() if node.kind == "max" else result.sum()
        return result if node.kind == "double sum" else result.to(FLOAT)

    def _places(self, load: Load, scope: _Scope) -> tuple[Value, Value | None]:
        """That of the first lane, and how far each lane is from it, unless all have the same."""
        start = self._code.constant(0)
        others = None
        for dim, stride in enumerate(load.strides):
            if stride:
                start += scope.indices[dim] * stride
            if stride and dim == self._vector:
                others = self._code.multiples(stride, self._lanes, INT if stride < _LONGEST_SHORT_STRIDE else LONG)
        for lookup in load.lookups:
            index = self._value(lookup.value, scope).to(LONG)
            moved = where(index.is_index_in(lookup.size), index, 0) * lookup.stride
            if moved.lanes == 1:
                start += moved
            else:
                others = moved if others is None else others.to(LONG) + moved
        return start, others

    def _is_contiguous(self, load: Load) -> bool:
        assert self._vector is not None
        return load.strides[self._vector] == 1 and not any(self._vector in _dims_of(own.value) for own in load.lookups)
