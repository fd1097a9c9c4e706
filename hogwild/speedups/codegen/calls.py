"""A call of a generated kernel, before its buffers have a place."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hogwild.runtime.jit.engine import Kernel
from hogwild.speedups.codegen.statements import Load


class Address(NamedTuple):
    buffer: int
    offset: int
    """In bytes. For a position, its first value."""

    @classmethod
    def of(cls, load: Load) -> "Address":
        return cls(load.buffer, load.offset * load.dtype.itemsize if load.buffer >= 0 else load.offset)


class KernelCall(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Address | float]

    def placed(self, address_of: Callable[[int], int]) -> tuple[Kernel, list[float]]:
        numbers = []
        for argument in self.arguments:
            if isinstance(argument, Address):
                argument = argument.offset + (address_of(argument.buffer) if argument.buffer >= 0 else 0)
            numbers.append(argument)
        return self.kernel, numbers
