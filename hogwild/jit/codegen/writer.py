"""Collects the statements that stand for a graph's kernels, and chooses how their results lie in memory."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch

from hogwild.jit.capture.graph import View
from hogwild.jit.codegen import transposing
from hogwild.jit.codegen.expressions import Apply, Load, Node, Reduce, Strided, Term, require, scalar
from hogwild.jit.codegen.fusion import Step, seen_through
from hogwild.jit.codegen.llvm.values import BOOL, BYTE, DOUBLE, FLOAT, INT, LONG
from hogwild.jit.codegen.statements import Assign, Loop, coalesced, is_dense, loop_dims, moving_dims
from hogwild.jit.codegen.target import Target
from hogwild.runtime import nested
from hogwild.runtime.memory import aligned

DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
    torch.int64: LONG,
    torch.int32: INT,
    torch.bool: BOOL,
    torch.uint8: BYTE,
}
_LARGE = 1 << 12
_TERMS_IN_A_BLOCK = 256


class Writer:
    def __init__(self, sizes: Sequence[int], target: Target, kept: Collection[int], allows_winograd: bool) -> None:
        """`sizes` are those of the graph's buffers. The `kept` ones are read from outside the steps."""
        self.sizes = list(sizes)
        self.target = target
        self.allows_winograd = allows_winograd
        self.steps: list[Step] = []
        self.saved: dict[int, Sequence[Load]] = {}
        """What a forward kernel leaves for its backward kernel, by the buffer of one of its results."""
        self._kept = kept
        self._copies: dict[int, dict[tuple, Load]] = {}
        self._moved: dict[int, Assign] = {}
        """For each buffer that lies in another layout: the copy that would put it into torch's."""
        self._new: Collection[int] = ()

    def begin(self, operands: tuple, new: Collection[int]) -> None:
        """Before one of torch's kernels is lowered, which has these operands and creates these buffers."""
        views = nested.instances(operands, View) if self._moved else []
        for view in views:
            if view.buffer in self._moved and not (view.dtype in DTYPES and self._as_moved(_load_of(view))):
                self.put_back([view.buffer])
        self._new = new
        moved = [view for view in views if view.buffer in self._moved]
        for view in views if moved else ():
            likes = [like for like in moved if len(like.shape) == len(view.shape) and like.shape[:2] == view.shape[:2]]
            if likes and view.buffer in new and view.dtype in DTYPES and view.buffer not in self._moved:
                like = self.load(max(likes, key=lambda like: math.prod(like.shape)))
                self.store_as(_load_of(view), _order_of(like))

    def abandon(self, start: int, new: Iterable[int]) -> None:
        """Forget the steps from this one on, and how the new buffers were to lie."""
        for buffer in new:
            self._moved.pop(buffer, None)
        self.steps[start:] = [step for step in self.steps[start:] if isinstance(step, _PutBack)]
        self._copies.clear()

    def put_back(self, buffers: Iterable[int]) -> None:
        """Into the layout that torch knows."""
        for buffer in buffers:
            if buffer in self._moved:
                copy = self._moved.pop(buffer)
                self.steps.append(_PutBack(copy.target, copy.value))

    def load(self, view: View) -> Load:
        require(view.dtype in DTYPES and 0 not in view.shape)
        load = _load_of(view)
        return self._as_moved(load) or load

    def store_as(self, result: Load, order: Sequence[int]) -> Load:
        """A new result with its dimensions in this order, the outermost first. Otherwise `result` itself."""
        is_whole = is_dense(result) and result.numel * result.dtype.itemsize == self.sizes[result.buffer]
        if result.buffer not in self._new or result.buffer in self._kept or not is_whole:
            return result
        if [dim for dim in order if result.shape[dim] > 1] == [
            dim for dim in _order_of(result) if result.shape[dim] > 1
        ]:
            return result
        stored = self.temporary(result.shape, result.dtype, order)
        self._moved[result.buffer] = coalesced(Assign(result, stored))
        return stored

    def temporary(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Load:
        strides = [0] * len(shape)
        size = 1
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim] = size
            size *= shape[dim]
        self.sizes.append(size * dtype.itemsize)
        return Load(len(self.sizes) - 1, dtype, 0, tuple(shape), tuple(strides))

    def computed(self, value: Node, shape: Sequence[int]) -> Load:
        return self.assign(self.temporary(shape, value.dtype), value)

    def reduced(self, value: Node, like: Load, dims: Collection[int]) -> Load:
        """A temporary with size 1 in these dimensions, and otherwise the shape and layout of `like`."""
        shape = [1 if dim in dims else size for dim, size in enumerate(like.shape)]
        return self.assign(self.temporary(shape, value.dtype, _order_of(like)), value)

    def assign(self, target: Load, value: Term) -> Load:
        """Operands broadcast as in NumPy. Where the target is broadcast, the value must reduce."""
        node = value if isinstance(value, Node) else scalar(value, target.dtype)
        require(node.dtype == target.dtype)
        statement = _broadcast(Assign(target, node))
        if math.prod(statement.shape) >= _LARGE:
            statement = self._in_blocks(self._with_like_layouts(statement))
        self.steps.append(statement)
        self.forget_copies([target.buffer])
        return target

    @contextmanager
    def loop(self, tasks: int, steps: int) -> Iterator[Loop]:
        """The statements in its block become the body. Each task gets its own temporaries for those made there."""
        loop = Loop(tasks, steps, [], {})
        outer = self.steps, self._copies
        first_temporary = len(self.sizes)
        self.steps = cast(list[Step], loop.body)
        self._copies = {}  # one from before would not move on with its source
        try:
            yield loop
        finally:
            self.steps, self._copies = outer
        for buffer in range(first_temporary, len(self.sizes)):
            loop.strides[buffer] = aligned(self.sizes[buffer]), 0
            self.sizes[buffer] = tasks * aligned(self.sizes[buffer])
        self.steps.append(loop)
        self.forget_copies(loop.writes)

    def check(self, is_bad: Node) -> None:
        """A batch for which this holds anywhere is left to the eager step, which raises torch's own error."""
        self.steps.append(_broadcast(Assign(None, is_bad.any())))

    def check_indices(self, indices: Load, size: int) -> None:
        self.check(~indices.to(LONG).is_index_in(scalar(size, LONG)))

    def once(self, load: Load, purpose: object, make: Callable[[], Load]) -> Load:
        """Something that is made from an operand. It serves for as long as the operand stays the same."""
        made = self._copies.get(load.buffer, {}).get((load, purpose))
        if made is None:
            made = make()
            self._copies.setdefault(load.buffer, {})[load, purpose] = made
        return made

    def copy_of(self, load: Load, order: Sequence[int] | None = None) -> Load:
        """With its dimensions in this order."""
        purpose = ("order", *order) if order else None
        return self.once(load, purpose, lambda: self.assign(self.temporary(load.shape, load.dtype, order), load))

    def has_unit_stride(self, load: Load) -> bool:
        """In its last dimension, or in a copy that exists."""
        return has_unit_stride(load) or (load, None) in self._copies.get(load.buffer, ())

    def with_unit_stride(self, load: Load) -> Load:
        return load if has_unit_stride(load) else self.copy_of(load)

    def forget_copies(self, changed: Collection[int]) -> None:
        for buffer in changed:
            self._copies.pop(buffer, None)

    def _as_moved(self, load: Load) -> Load | None:
        moved = seen_through(load, self._moved[load.buffer]) if load.buffer in self._moved else None
        return moved if isinstance(moved, Load) else None

    def _with_like_layouts(self, statement: Assign) -> Assign:
        """An operand that lies the other way round is first copied, which is much faster than gathering it."""
        assert statement.target
        whole = [load for load in [statement.target, *statement.loads] if _is_unbroadcast(load)]
        if len(whole) < 2 or isinstance(statement.value, Load):
            return statement
        order = _order_of(whole[0])
        inner = _inner_dim(whole[0])
        copies: dict[Strided, Load] = {}
        for load in whole[1:]:
            other = _inner_dim(load)
            if inner is not None and other is not None and other != inner and load.buffer != statement.target.buffer:
                if load.dtype.kind == "f" and min(load.shape[inner], load.shape[other]) >= transposing.SHORTEST:
                    copies[load] = self.copy_of(load, order).expand(load.shape)
        return statement.map(lambda part: copies.get(part, part)) if copies else statement

    def _in_blocks(self, statement: Assign) -> Assign:
        """A long sum goes in two stages. That keeps its digits, suits the cache, and lets threads share it."""
        assert statement.target
        if len(statement.reductions) != 1 or statement.reductions[0].kind != "sum":
            return statement
        sizes, dims = loop_dims(statement)
        reduced = [index for index, dim in enumerate(dims) if not statement.target.strides[dim]]
        if not reduced or statement.target.lookups:
            return statement
        is_along_vectors = any(load.strides[dims[-1]] == 1 for load in statement.loads)
        most = _TERMS_IN_A_BLOCK * (self.target.lanes(FLOAT) if is_along_vectors else 1)
        outer = reduced[0]
        inner_terms = math.prod(sizes[index] for index in reduced[1:])
        if sizes[outer] * inner_terms <= most:
            return statement
        block = next(size for size in range(max(1, most // inner_terms), 0, -1) if sizes[outer] % size == 0)
        if 8 * block * inner_terms < most:
            return statement
        split = coalesced(statement).map(lambda part: part.split(outer, block))
        assert split.target
        kept = [outer, *sorted(moving_dims(split.target))]
        shape = [size if dim in kept else 1 for dim, size in enumerate(split.shape)]
        [reduction] = split.reductions
        order = [*kept, *(dim for dim in range(len(shape)) if dim not in kept)]
        sums = self.temporary(shape, reduction.dtype, order)
        self.steps.append(Assign(sums.expand(split.shape), reduction))
        rest = Assign(split.target, _with_reduction(split.value, sums.sum()))
        return rest.map(lambda part: part.as_strided(shape, part.expand(shape).strides))


class _PutBack(Assign):
    """It holds whatever becomes of the lowering that has caused it."""


def has_unit_stride(load: Load) -> bool:
    return load.shape[-1] == 1 or load.strides[-1] == 1


def _load_of(view: View) -> Load:
    return Load(view.buffer, DTYPES[view.dtype], view.offset, view.shape, view.strides)


def _order_of(load: Load) -> list[int]:
    return sorted(range(len(load.shape)), key=lambda dim: -load.strides[dim] if load.shape[dim] > 1 else -math.inf)


def _inner_dim(load: Load) -> int | None:
    return next((dim for dim, stride in enumerate(load.strides) if stride == 1), None)


def _is_unbroadcast(load: Load) -> bool:
    return not load.lookups and all(stride or size == 1 for size, stride in zip(load.shape, load.strides, strict=True))


def _broadcast(statement: Assign) -> Assign:
    shapes = {part.shape for part in statement.strided}
    if len(shapes) == 1 and 1 not in statement.shape:
        return statement
    shape = [max(sizes) for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]
    return statement.map(lambda part: part.expand(shape))


def _with_reduction(node: Node, new: Reduce) -> Node:
    if isinstance(node, Reduce):
        return new
    if not isinstance(node, Apply):
        return node
    return Apply(node.name, node.dtype, tuple(_with_reduction(operand, new) for operand in node.operands))
