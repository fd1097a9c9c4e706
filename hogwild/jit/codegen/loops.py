"""The kernel for an assignment: a loop for each dimension, one of which goes by vectors.

Addresses, sizes and strides are arguments, so that many statements share a kernel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hogwild.jit.codegen import transposing
from hogwild.jit.codegen.calls import Address, KernelCall
from hogwild.jit.codegen.expressions import Apply, Constant, Load, Node, Reduce, Strided, nodes_in
from hogwild.jit.codegen.llvm.arrays import Array, Span, Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import kernel
from hogwild.jit.codegen.llvm.values import DOUBLE, FLOAT, INT, LONG, Value, at_least, at_most, where
from hogwild.jit.codegen.primitives import COSTLY, PRIMITIVES
from hogwild.jit.codegen.statements import Assign, coalesced, has_distinct_entries, has_distinct_slices, moving_dims
from hogwild.jit.codegen.target import Target

_LONGEST_SHORT_STRIDE = 1 << 26
_LARGE_TABLE = 1 << 17
_ROWS_AHEAD = 12
_LONGEST_FLOAT_SUM = 256
"""For one lane. A longer sum in float32 would lose more digits than torch's, which adds in stages."""
_STILL, _UNIT, _GIVEN, _GIVEN_LONG = range(4)
"""What a kernel knows of a stride: that it is 0, that it is 1, or which argument has it."""
_general_nodes: dict[Node, Node] = {}
"""Equal ones are one object, so that comparing two kernels' expressions ends at their first level."""


@dataclass(slots=True, unsafe_hash=True)
class _Argument(Node):
    number: int
    dtype: np.dtype


@dataclass(slots=True, unsafe_hash=True)
class _Access(Node):
    """A load or a position, without the numbers that the kernel is given."""

    number: int
    dtype: np.dtype
    is_load: bool
    strides: tuple[int, ...]
    lookups: tuple[Node, ...]
    is_large_table: bool

    @property
    def children(self) -> Sequence[Node]:
        return self.lookups


class _Nest(NamedTuple):
    """All that a kernel's code depends on."""

    target: Node | None
    value: Node
    operands: tuple[Node, ...]
    """In the order of their arguments."""
    dims: int
    vector: int | None
    lanes: int
    has_tail: bool
    has_long_sums: bool
    is_split: bool


def call_of(statement: Assign, target: Target) -> KernelCall:
    statement = coalesced(statement)
    transposition = transposing.call_of(statement, target)
    if transposition:
        return transposition
    shape = statement.shape
    is_double = any(
        node.dtype == DOUBLE and (isinstance(node, Load) or getattr(node, "name", "") in COSTLY)
        for node in (*statement.strided, *statement.nodes)
    )
    lanes = target.lanes(DOUBLE if is_double else FLOAT)
    vector = _vector_dim(statement, lanes)
    kept = sorted(moving_dims(statement.target), key=lambda dim: (dim == vector, dim)) if statement.target else []
    terms = math.prod(size / (lanes if dim == vector else 1) for dim, size in enumerate(shape) if dim not in kept)
    is_split = bool(kept) and _can_split(statement, kept)
    numbering = _Numbering(vector)
    general_target = numbering.general(statement.target) if statement.target else None
    general_value = numbering.general(statement.value)
    has_tail = vector is not None and (shape[vector] % lanes != 0 or target.has_free_masks and len(shape) == 1)
    nest = _Nest(
        general_target,
        general_value,
        tuple(numbering.operands.values()),
        len(shape),
        vector,
        lanes,
        has_tail,
        terms > _LONGEST_FLOAT_SUM,
        is_split,
    )
    tasks = -(-shape[kept[0]] // (lanes if kept[0] == vector else 1)) if is_split else 1
    work = sum(10 if isinstance(node, Apply) and node.name in COSTLY else 1 for node in statement.nodes)
    return KernelCall(_loops(nest), [*shape, *numbering.arguments], tasks, math.prod(shape) * (1 + work) / lanes)


def _vector_dim(statement: Assign, lanes: int) -> int | None:
    """The cheapest. Never one along which two lanes might write one entry."""
    target = statement.target
    barred = {dim for index in target.children for dim in moving_dims(index)} if target else set()
    costs = [1.0] * len(statement.shape)
    for load in [target, *statement.loads] if target else statement.loads:
        looked_up = {dim for index in load.children for dim in moving_dims(index)}
        for dim, stride in enumerate(load.strides):
            costs[dim] += lanes if stride not in (0, 1) or dim in looked_up else stride
    choices = [dim for dim in reversed(range(len(costs))) if dim not in barred]
    return min(
        choices, key=lambda dim: costs[dim] * -(-statement.shape[dim] // lanes) / statement.shape[dim], default=None
    )


def _can_split(statement: Assign, kept: Sequence[int]) -> bool:
    assert statement.target
    if statement.target.lookups:
        return False
    target = statement.target.permute(*kept)
    return has_distinct_entries(target.shape, target.strides) or has_distinct_slices(target.shape, target.strides)


class _Numbering:
    """Takes the numbers out of an expression."""

    def __init__(self, vector: int | None) -> None:
        self._vector = vector
        self._done: dict[int, Node] = {}
        self.operands: dict[object, Node] = {}
        self.arguments: list[Address | float] = []

    def general(self, node: Node) -> Node:
        if id(node) not in self._done:
            self._done[id(node)] = self._general(node)
        return self._done[id(node)]

    def _general(self, node: Node) -> Node:
        if isinstance(node, Apply):
            general = Apply(node.name, node.dtype, tuple(map(self.general, node.operands)))
            return _general_nodes.setdefault(general, general)
        if isinstance(node, Reduce):
            return Reduce(node.kind, node.dtype, self.general(node.operand))
        if isinstance(node, Constant):
            if not node.is_argument:
                return node
            self.operands[id(node)] = _Argument(len(self.operands), node.dtype)
            self.arguments.append(node.value)
            return self.operands[id(node)]
        assert isinstance(node, Strided)
        if node not in self.operands:
            self.operands[node] = self._access(node)
        return self.operands[node]

    def _access(self, node: Strided) -> _Access:
        lookups = node.lookups if isinstance(node, Load) else ()
        indices = tuple([self.general(lookup.index) for lookup in lookups])
        kinds = tuple([self._kind_of(dim, stride) for dim, stride in enumerate(node.strides)])
        self.arguments.append(Address.of(node) if isinstance(node, Load) else node.offset)
        self.arguments += [stride for stride, kind in zip(node.strides, kinds, strict=True) if kind >= _GIVEN]
        self.arguments += [number for lookup in lookups for number in (lookup.size, lookup.stride)]
        is_large = any(lookup.size * lookup.stride >= _LARGE_TABLE for lookup in lookups)
        return _Access(len(self.operands), node.dtype, isinstance(node, Load), kinds, indices, is_large)

    def _kind_of(self, dim: int, stride: int) -> int:
        if stride == 0:
            return _STILL
        if dim != self._vector:
            return _GIVEN
        return _UNIT if stride == 1 else _GIVEN if abs(stride) < _LONGEST_SHORT_STRIDE else _GIVEN_LONG


@kernel
def _loops(code: Code, nest: _Nest) -> None:
    _LoopWriter(code, nest).write()


class _Given(NamedTuple):
    """The arguments for one operand."""

    first: Value
    strides: dict[int, Value]
    lookups: list[tuple[Value, Value]]


class _Scope(NamedTuple):
    """What is known inside some of the loops."""

    indices: dict[int, Value]
    values: dict[Node, Value]
    mask: Value | None


def _dims_of(node: Node) -> set[int]:
    accesses = [part for part in nodes_in(node) if isinstance(part, _Access)]
    return {dim for access in accesses for dim, kind in enumerate(access.strides) if kind != _STILL}


class _LoopWriter:
    def __init__(self, code: Code, nest: _Nest) -> None:
        self._code = code
        self._nest = nest
        self._vector = nest.vector
        self._lanes = nest.lanes
        self._sizes = [code.integer() for _ in range(nest.dims)]
        self._given = [self._read_arguments(operand) for operand in nest.operands]
        moving = _dims_of(nest.target) if nest.target else set()
        dims = sorted(range(nest.dims), key=lambda dim: dim == nest.vector)
        self._kept = [dim for dim in dims if dim in moving]
        self._reduced = [dim for dim in dims if dim not in moving]

    def write(self) -> None:
        self._inside(self._kept, _Scope({}, {}, None), self._nest.value, self._store)

    def _read_arguments(self, operand: Node) -> _Given:
        code = self._code
        if not isinstance(operand, _Access):
            first = code.number(operand.dtype) if operand.dtype.kind == "f" else code.integer().to(operand.dtype)
            return _Given(first, {}, [])
        first = code.integer()
        strides = {}
        for dim, kind in enumerate(operand.strides):
            if kind != _STILL:
                strides[dim] = code.constant(1) if kind == _UNIT else code.integer()
        return _Given(first, strides, [(code.integer(), code.integer()) for _ in operand.lookups])

    def _inside(self, dims: Sequence[int], scope: _Scope, node: Node, use: Callable[[Value, _Scope], None]) -> None:
        """Opens these loops, computes each part of `node` as early as it can be, and hands the whole to `use`."""
        if not dims:
            use(self._value(node, scope), scope)
            return
        self._compute_early(node, scope)
        for index, mask in self._rounds(dims[0], scope.mask):
            self._inside(dims[1:], _Scope({**scope.indices, dims[0]: index}, dict(scope.values), mask), node, use)

    def _rounds(self, dim: int, mask: Value | None) -> Iterator[tuple[Value, Value | None]]:
        code = self._code
        size = self._sizes[dim]
        step = self._lanes if dim == self._vector else 1
        start = code.constant(0)
        stop = size
        if self._nest.is_split and dim == self._kept[0]:
            begin, end = code.tasks()
            start = begin * step
            stop = at_most(end * step, size)
        if dim != self._vector or not self._nest.has_tail:
            for index in code.range(stop, step, start):
                yield index, mask
        elif code.target.has_free_masks:
            for index in code.range(stop, step, start):
                yield index, code.first_lanes(at_most(size - index, step), step)
        else:
            whole = stop & -step
            for index in code.range(whole, step, start):
                yield index, None
            with code.when((whole < stop) & (start < stop)):
                yield whole, code.first_lanes(stop - whole, step)

    def _compute_early(self, root: Node, scope: _Scope) -> None:
        is_ready: dict[int, bool] = {}

        def visit(node: Node) -> bool:
            if id(node) not in is_ready:
                are_children_ready = all(list(map(visit, node.children)))
                strides = node.strides if isinstance(node, _Access) else ()
                is_placed = all(kind == _STILL or dim in scope.indices for dim, kind in enumerate(strides))
                is_ready[id(node)] = are_children_ready and is_placed and not isinstance(node, Reduce)
                if is_ready[id(node)]:
                    self._value(node, scope)
            return is_ready[id(node)]

        visit(root)

    def _value(self, node: Node, scope: _Scope) -> Value:
        if node not in scope.values:
            scope.values[node] = self._compute(node, scope)
        return scope.values[node]

    def _compute(self, node: Node, scope: _Scope) -> Value:
        if isinstance(node, Constant):
            return self._code.constant(node.value, node.dtype)
        if isinstance(node, _Argument):
            return self._given[node.number].first
        if isinstance(node, Apply):
            operands = [self._value(operand, scope) for operand in node.operands]
            return operands[0].to(node.dtype) if node.name == "cast" else PRIMITIVES[node.name](*operands)
        if isinstance(node, Reduce):
            return self._reduce(node, scope)
        assert isinstance(node, _Access)
        start, others = self._offsets(node, scope)
        if not node.is_load:
            first = start + self._given[node.number].first
            return first if others is None else first + others.to(LONG)
        array = self._array(node).offset(start)
        if others is None:
            return array[0]
        if not self._is_contiguous(node):
            return array.gather(others, scope.mask)
        self._prefetch(node, scope)
        return array[Span(0, self._lanes, scope.mask)]

    def _array(self, access: _Access) -> Array:
        return Array.at(self._given[access.number].first, access.dtype)

    def _prefetch(self, load: _Access, scope: _Scope) -> None:
        """The same part of a later row of a large table, which the processor cannot foresee."""
        dims = [dim for dim in scope.indices if any(dim in _dims_of(index) for index in load.lookups)]
        if dims and load.is_large_table:
            ahead = at_most(scope.indices[dims[-1]] + _ROWS_AHEAD, self._sizes[dims[-1]] - 1)
            start, _ = self._offsets(load, _Scope({**scope.indices, dims[-1]: ahead}, {}, scope.mask))
            self._array(load).prefetch(start, for_writing=False)

    def _store(self, value: Value, scope: _Scope) -> None:
        target = self._nest.target
        if not isinstance(target, _Access):
            self._code.finish(value)
            return
        start, others = self._offsets(target, scope)
        array = self._array(target).offset(start)
        if others is None:
            array[0] = value
        elif self._is_contiguous(target):
            array[Span(0, self._lanes, scope.mask)] = value
        else:
            array.scatter(others, scope.mask, value)

    def _reduce(self, node: Reduce, scope: _Scope) -> Value:
        neutral = -math.inf if node.kind == "max" else 0.0
        is_widened = node.kind == "sum" and node.dtype == FLOAT and self._nest.has_long_sums
        dtype = DOUBLE if is_widened else node.dtype
        across_lanes = self._vector in self._reduced
        so_far = Variable(self._code.constant(neutral, dtype, 1 if self._vector is None else self._lanes))
        joins: dict[str, Callable] = {"max": at_least, "sum": Value.__add__, "any": Value.__or__}
        join = joins[node.kind]

        def take(value: Value, inner: _Scope) -> None:
            if across_lanes and inner.mask is not None:
                value = where(inner.mask, value, neutral)
            so_far.value = join(so_far.value, value.to(dtype))

        self._inside(self._reduced, scope, node.operand, take)
        result = so_far.value
        if across_lanes:
            result = {"max": result.max, "sum": result.sum, "any": result.any}[node.kind]()
        return result.to(node.dtype)

    def _offsets(self, access: _Access, scope: _Scope) -> tuple[Value, Value | None]:
        """That of the first lane, and how far each lane is from it, unless all have the same."""
        given = self._given[access.number]
        start = self._code.constant(0)
        others = None
        for dim, index in scope.indices.items():
            if dim in given.strides:
                start += index * given.strides[dim]
        if self._vector in given.strides:
            dtype = LONG if access.strides[self._vector] == _GIVEN_LONG else INT
            others = self._code.multiples(1, self._lanes, dtype) * given.strides[self._vector].to(dtype)
        for node, (size, stride) in zip(access.lookups, given.lookups, strict=True):
            index = self._value(node, scope)
            moved = where(index.is_index_in(size), index, 0) * stride
            if moved.lanes == 1:
                start += moved
            else:
                others = moved if others is None else others.to(LONG) + moved
        return start, others

    def _is_contiguous(self, access: _Access) -> bool:
        assert self._vector is not None
        is_looked_up = any(self._vector in _dims_of(index) for index in access.lookups)
        return access.strides[self._vector] == _UNIT and not is_looked_up
