"""A call of a generated kernel, before its buffers have an address."""

from collections.abc import Sequence
from typing import NamedTuple

from hogwild.jit.codegen.expressions import Load
from hogwild.jit.codegen.llvm.engine import Kernel

_CYCLES_FOR_A_THREAD = 12_000
"""With less work, handing it over and fetching its operands from another core's cache would take longer."""


class Address(NamedTuple):
    buffer: int
    offset: int
    """In bytes."""

    @classmethod
    def of(cls, load: Load) -> "Address":
        return cls(load.buffer, load.offset * load.dtype.itemsize)


class KernelCall(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Address | Kernel | float]
    tasks: int = 1
    """Parts of its work that write different entries. Each gives the same result in any thread."""
    cycles: float = 0.0
    """A rough estimate of all its work."""

    @property
    def most_threads(self) -> int:
        return max(1, min(self.tasks, int(self.cycles // _CYCLES_FOR_A_THREAD)))
