"""A recorded call: a flat list of torch's kernels and of Python calls, and the memory that each reads and writes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from hogwild.runtime import nested, operations

# Only the shape of their first argument matters.
_SHAPE_ONLY = frozenset(
    {
        "zeros_like",
        "ones_like",
        "full_like",
        "rand_like",
        "randn_like",
        "randint_like",
        "new_zeros",
        "new_ones",
        "new_full",
    }
)


@dataclass(slots=True, unsafe_hash=True)
class View:
    """A tensor, as a part of a buffer. Views cost nothing to replay, since that part never changes."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, buffer: int) -> "View":
        return cls(buffer, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def on(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.strides)

    @property
    def byte_range(self) -> tuple[int, int]:
        last = self.offset + sum(stride * (size - 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize


@dataclass(slots=True, unsafe_hash=True)
class Variable:
    """A Python value that may differ from call to call. The first ones are the leaves of the arguments."""

    index: int


@dataclass(eq=False)
class Operation:
    """One of torch's kernels."""

    kernel: Any
    args: tuple
    kwargs: dict[str, Any]
    results: list[View | None]
    """Flat."""
    reads: set[int]
    writes: set[int]
    changes: set[int]
    """Those of the written buffers that existed before."""
    can_fail: bool = False

    @classmethod
    def of(
        cls, kernel: Any, args: tuple, kwargs: dict, results: Sequence[View | None], changes: set[int]
    ) -> "Operation":
        read = args[1:] if operations.name_of(kernel) in _SHAPE_ONLY else args
        reads = buffers_in((read, kwargs) if kwargs else read)
        writes = changes | {result.buffer for result in results if result}
        return cls(kernel, args, kwargs, list(results), reads, writes, changes)

    @property
    def name(self) -> str:
        return operations.name_of(self.kernel)


class Backup(Protocol):
    """Lets a replay that fails later take back one effect."""

    def save(self) -> None: ...

    def note_result(self) -> None:
        """Right after the effect, so that it can be told from other processes' writes."""

    def restore(self) -> None: ...


class Effect:
    """A Python call that changes something outside the replay. A trial only looks at its arguments."""

    can_wait = False
    """Whether nothing but the user's code would notice if it were left out."""
    is_internal = False
    """Whether it only serves the replay itself."""

    def __call__(self, *values: Any) -> Any:
        raise NotImplementedError

    def observe(self, *values: Any) -> dict[str, Any]:
        """What must equal the eager call's, by name."""
        return {}

    def backup(self) -> Backup | None:
        """None if it cannot be taken back."""
        return None


@dataclass(eq=False)
class Call:
    """A Python function. Its arguments may be variables, and may hold views."""

    function: Callable
    args: tuple
    result: Variable | None = None
    writes: set[int] = field(default_factory=set)
    can_fail: bool = False
    is_pure: bool = False
    """Whether it is needed for its result alone."""
    is_live: bool = False
    """Whether it reads something that moves on, as the count of steps does."""
    draws_from: Any = None
    reads: set[int] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = buffers_in(self.args)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__).lstrip("_")


class Miss(Exception):
    """A value that Python has decided on is not what it was in the recording."""

    def __init__(self, guard: int, outcome: object) -> None:
        self.guard = guard
        self.outcome = outcome


@dataclass
class Graph:
    sizes: list[int] = field(default_factory=list)
    """Of each buffer, in bytes."""
    outside: dict[int, UntypedStorage] = field(default_factory=dict)
    """The buffers that outlast the call, such as the weights."""
    names: dict[int, str] = field(default_factory=dict)
    steps: list[Operation | Call] = field(default_factory=list)
    variables: int = 0
    inputs: list[View | None] = field(default_factory=list)
    """For each tensor among the arguments: where it is copied to, if any kernel reads it."""
    kept: set[int] = field(default_factory=set)
    """Buffers that are read after a step has failed."""
    guards: list[tuple[object, str]] = field(default_factory=list)
    """Each value that Python has decided on, and the user's line."""
    result: Variable | None = None

    def new_variable(self) -> Variable:
        self.variables += 1
        return Variable(self.variables - 1)

    def new_buffer(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def drop_unused(self, wanted: Collection[int]) -> None:
        """Steps whose results neither a later step nor the `wanted` buffers need."""
        buffers = set(wanted)
        variables: set[Variable] = set()
        needed: list[Operation | Call] = []
        for step in reversed(self.steps):
            if isinstance(step, Call):
                if step.is_pure and step.result not in variables:
                    continue
                variables.update(argument for argument in step.args if type(argument) is Variable)
            elif buffers.isdisjoint(step.writes) and not (step.can_fail or operations.is_random(step.kernel)):
                continue
            buffers |= step.reads
            needed.append(step)
        self.steps = needed[::-1]


def buffers_in(value: Any) -> set[int]:
    return {view.buffer for view in nested.instances(value, View)}
