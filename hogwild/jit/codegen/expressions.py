"""Typed expressions over strided views of buffers. Python's operators build them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from hogwild.jit.codegen.llvm.values import BOOL, BYTE, LONG


class LeftToTorch(Exception):
    """This call of a kernel gets no machine code."""


def require(condition: object) -> None:
    if not condition:
        raise LeftToTorch


def _binary(name: str, is_comparison: bool = False, reflected: bool = False) -> Callable[["Node", "Term"], "Node"]:
    def method(self: "Node", other: "Term") -> "Node":
        operands = _alike(other, self) if reflected else _alike(self, other)
        require(self.dtype != BYTE and (self.dtype.kind == "f" or name != "/"))
        require(self.dtype != BOOL or name in ("&", "|", "^", "==", "!="))
        return Apply(name, BOOL if is_comparison else self.dtype, operands)

    return method


class Node:
    """Operands must have one type. Where they do not, the kernel is left to torch."""

    __slots__ = ()
    dtype: np.dtype

    __add__ = _binary("+")
    __radd__ = _binary("+", reflected=True)
    __sub__ = _binary("-")
    __rsub__ = _binary("-", reflected=True)
    __mul__ = _binary("*")
    __rmul__ = _binary("*", reflected=True)
    __truediv__ = _binary("/")
    __rtruediv__ = _binary("/", reflected=True)
    __and__ = _binary("&")
    __or__ = _binary("|")
    __xor__ = _binary("^")
    __lshift__ = _binary("<<")
    __rshift__ = _binary(">>")
    __lt__ = _binary("<", is_comparison=True)
    __le__ = _binary("<=", is_comparison=True)
    __gt__ = _binary(">", is_comparison=True)
    __ge__ = _binary(">=", is_comparison=True)
    equals = _binary("==", is_comparison=True)
    differs = _binary("!=", is_comparison=True)
    is_index_in = _binary("is_index_in", is_comparison=True)
    at_least = _binary("at_least")
    at_most = _binary("at_most")

    def __neg__(self) -> "Node":
        require(self.dtype != BOOL)
        return Apply("neg", self.dtype, (self,))

    def __abs__(self) -> "Node":
        require(self.dtype.kind in "if")
        return Apply("abs", self.dtype, (self,))

    def __invert__(self) -> "Node":
        require(self.dtype.kind != "f")
        return Apply("not", self.dtype, (self,))

    def to(self, dtype: np.dtype) -> "Node":
        require(dtype != BYTE or self.dtype in (BYTE, BOOL))
        return self if dtype == self.dtype else Apply("cast", dtype, (self,))

    def sum(self) -> "Reduce":
        require(self.dtype != BOOL)
        return Reduce("sum", self.dtype, self)

    def max(self) -> "Reduce":
        """It passes over NaN."""
        require(self.dtype.kind == "f")
        return Reduce("max", self.dtype, self)

    def any(self) -> "Reduce":
        return Reduce("any", BOOL, self.to(BOOL))

    @property
    def children(self) -> Sequence["Node"]:
        return ()


Term = Node | float


class Strided(Node):
    """It has a value for each index of its shape."""

    __slots__ = ()
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Self:
        raise NotImplementedError

    def expand(self, shape: Sequence[int]) -> Self:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.as_strided(shape, [0] * (len(shape) - len(strides)) + strides)

    def permute(self, *dims: int | None) -> Self:
        """None is a new dimension of size 1. One that is left out stays at index 0."""
        shape = [1 if dim is None else self.shape[dim] for dim in dims]
        return self.as_strided(shape, [0 if dim is None else self.strides[dim] for dim in dims])

    def unsqueeze(self, dim: int) -> Self:
        dims: list[int | None] = list(range(len(self.shape)))
        dims.insert(dim % (len(dims) + 1), None)
        return self.permute(*dims)

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> Self:
        shape = list(self.shape)
        strides = list(self.strides)
        shape[dim] = length
        strides[dim] *= step
        return self.as_strided(shape, strides, start * self.strides[dim])

    def select(self, dim: int, index: int) -> Self:
        others = [other for other in range(len(self.shape)) if other != dim % len(self.shape)]
        return self.narrow(dim, index, 1).permute(*others)

    def split(self, dim: int, inner: int) -> Self:
        shape = (*self.shape[:dim], self.shape[dim] // inner, inner, *self.shape[dim + 1 :])
        return self.as_strided(shape, (*self.strides[:dim], self.strides[dim] * inner, *self.strides[dim:]))


@dataclass(slots=True, unsafe_hash=True)
class Lookup:
    """A dimension whose index is computed. One outside `size` counts as 0, so no kernel leaves its memory."""

    index: Node
    size: int
    stride: int


@dataclass(slots=True, unsafe_hash=True)
class Load(Strided):
    buffer: int
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    lookups: tuple[Lookup, ...] = ()

    @property
    def children(self) -> Sequence[Node]:
        return [lookup.index for lookup in self.lookups]

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Load":
        return Load(self.buffer, self.dtype, self.offset + shift, tuple(shape), tuple(strides), self.lookups)

    def looked_up(self, dim: int, index: Node) -> "Load":
        """That dimension gets size 1, and `index` chooses the entry in it."""
        require(index.dtype.kind == "i")
        load = self.narrow(dim, 0, 1)
        load.lookups = (*self.lookups, Lookup(index.to(LONG), self.shape[dim], self.strides[dim]))
        return load


@dataclass(slots=True, unsafe_hash=True)
class Position(Strided):
    """The offset plus each index times its stride."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype = LONG

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Position":
        return Position(self.offset + shift, tuple(shape), tuple(strides))


@dataclass(slots=True, unsafe_hash=True)
class Constant(Node):
    dtype: np.dtype
    value: float
    is_argument: bool = False
    """Whether the kernel is given it, so that statements with other values can share that kernel."""


@dataclass(slots=True)
class Apply(Node):
    name: str
    """A key of `primitives.PRIMITIVES`, or "cast"."""
    dtype: np.dtype
    operands: tuple[Node, ...]
    _hash: int | None = field(default=None, init=False, repr=False, compare=False)

    def __hash__(self) -> int:
        """Kept, since an expression that uses its parts twice has exponentially many paths."""
        if self._hash is None:
            self._hash = hash((self.name, self.dtype, self.operands))
        return self._hash

    @property
    def children(self) -> Sequence[Node]:
        return self.operands


@dataclass(slots=True, unsafe_hash=True)
class Reduce(Node):
    """Over the dimensions that the statement's target lacks."""

    kind: Literal["sum", "max", "any"]
    dtype: np.dtype
    operand: Node

    @property
    def children(self) -> Sequence[Node]:
        return (self.operand,)


def _alike(*terms: Term) -> tuple[Node, ...]:
    dtype = next(term.dtype for term in terms if isinstance(term, Node))
    nodes = tuple([term if isinstance(term, Node) else Constant(dtype, term) for term in terms])
    require(all(node.dtype == dtype for node in nodes))
    return nodes


def scalar(value: object, dtype: np.dtype) -> Constant:
    """A number that one of torch's kernels was given."""
    if dtype.kind == "f" and isinstance(value, int | float):
        return Constant(dtype, float(value), is_argument=True)
    if not isinstance(value, int) or not -(256**dtype.itemsize) <= 2 * value < 256**dtype.itemsize:
        raise LeftToTorch
    return Constant(dtype, int(value), is_argument=True)


def indices(shape: Sequence[int], dim: int, first: int = 0) -> Position:
    """Each entry's index along one dimension."""
    return Position(first, tuple(shape), tuple(int(other == dim % len(shape)) for other in range(len(shape))))


def where(condition: Node, if_true: Term, if_false: Term) -> Node:
    require(condition.dtype == BOOL)
    choices = _alike(if_true, if_false)
    return Apply("where", choices[0].dtype, (condition, *choices))


def _of_floats(name: str) -> Callable[[Node], Node]:
    def function(x: Node) -> Node:
        require(x.dtype.kind == "f")
        return Apply(name, x.dtype, (x,))

    return function


sqrt = _of_floats("sqrt")
exp = _of_floats("exp")
expm1 = _of_floats("expm1")
log = _of_floats("log")
log1p = _of_floats("log1p")
log1p_to_one = _of_floats("log1p_to_one")
tanh = _of_floats("tanh")
erf = _of_floats("erf")
sin = _of_floats("sin")
cos = _of_floats("cos")
floor = _of_floats("floor")
ceil = _of_floats("ceil")


def sigmoid(x: Node) -> Node:
    return 1 / (1 + exp(-x))


def nodes_in(*roots: Node) -> list[Node]:
    """Each object once."""
    found: dict[int, Node] = {}
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if id(node) not in found:
            found[id(node)] = node
            pending += reversed(node.children)
    return list(found.values())


def rewrite(root: Node, replace: Callable[[Strided], Node], done: dict[int, Node] | None = None) -> Node:
    """With each load and position replaced. What the expression uses twice stays one object."""
    done = {} if done is None else done
    if id(root) in done:
        return done[id(root)]
    new = root
    if type(root) is Apply:
        new = Apply(root.name, root.dtype, tuple([rewrite(operand, replace, done) for operand in root.operands]))
    elif type(root) is Reduce:
        new = Reduce(root.kind, root.dtype, rewrite(root.operand, replace, done))
    elif type(root) is Load and root.lookups:
        lookups = [Lookup(rewrite(old.index, replace, done), old.size, old.stride) for old in root.lookups]
        new = replace(Load(root.buffer, root.dtype, root.offset, root.shape, root.strides, tuple(lookups)))
    elif isinstance(root, Strided):
        new = replace(root)
    done[id(root)] = new
    return new
