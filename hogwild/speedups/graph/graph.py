"""A recording: a flat list of kernels, and the memory that each reads and writes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hogwild.speedups.graph.numbers import Number, Position


@dataclass(frozen=True)
class View:
    """A tensor, as a place in a buffer. Views cost nothing to replay, since that place never changes."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Leaf:
    """One of the batch's own tensors, whose length may differ from batch to batch."""

    place: int


@dataclass
class Buffer:
    size: int
    """In bytes."""
    whole: View
    """The first tensor that was seen in it."""
    owner: Tensor | None = None
    """For memory that outlasts the step, such as a weight's: the tensor that `whole` stands for."""


@dataclass(eq=False)
class Operation:
    kernel: Any
    """One of torch's operators, or a function of ours."""
    args: tuple
    kwargs: dict[str, Any]
    results: list[View | None]
    """Flat."""
    reads: set[int]
    writes: set[int]
    """Buffers, those of new results included. A view writes none."""
    changes: set[int]
    """Those of them that existed before."""
    is_plain: bool = False

    @property
    def is_torchs(self) -> bool:
        return hasattr(self.kernel, "overloadpacket")

    @property
    def is_empty(self) -> bool:
        """Whether it only allocates, and so needs no call."""
        return self.name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")

    @property
    def name(self) -> str:
        return self.kernel.overloadpacket.__name__ if self.is_torchs else self.kernel.__name__


@dataclass
class Graph:
    position: Position
    buffers: list[Buffer] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    views: dict[View, Operation] = field(default_factory=dict)
    """For a compiler: the operation that made each view of another tensor."""
    inputs: list[View] = field(default_factory=list)
    """For each tensor of the batch."""
    ragged: frozenset[int] = frozenset()
    """The places of those that are only ever used as a `Leaf`."""
    numbers: list[tuple[View, Number]] = field(default_factory=list)
    outputs: list[View | Leaf] = field(default_factory=list)


def operands(value: Any) -> Iterator[View | Leaf]:
    if isinstance(value, View | Leaf):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from operands(part)


def substitute(value: Any, replace: Callable[[Any], Any], kind: type | tuple[type, ...] = View) -> Any:
    """The same arguments, with each of this kind replaced."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([substitute(part, replace, kind) for part in value])
    if type(value) is dict:
        return {key: substitute(part, replace, kind) for key, part in value.items()}
    return value
