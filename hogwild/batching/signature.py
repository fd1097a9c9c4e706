"""What is known of a batched function, and what its calls must share to run together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hogwild.batching.surroundings import Modes, Surroundings
from hogwild.runtime.nested import Form, flatten, rebuild
from hogwild.runtime.process.child import warn_caller


@dataclass
class Habits:
    """What has been learned of a function."""

    runs_at_once: bool = False
    has_warned: bool = False
    results: dict[Any, tuple[Form, int]] = field(default_factory=dict)

    def give_up(self, function: Callable, reason: str) -> None:
        self.runs_at_once = True
        self.warn(function, reason)

    def warn(self, function: Callable, reason: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warn_caller(f"@batched {getattr(function, '__qualname__', function)} runs item by item: {reason}")


@dataclass(eq=False)
class Signature:
    """What calls must have in common, besides depth and shapes, to run together."""

    function: Callable
    habits: Habits
    arguments: Form
    objects: list[Any]
    modes: Modes
    surroundings: Surroundings
    result: Form
    outputs: int

    def apply(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = rebuild(self.arguments, iter(tensors), iter(self.objects))
        outputs: list[Tensor] = []
        if flatten(self.function(*args, **kwargs), outputs, []) != self.result:
            raise TypeError("a batched function must return the same kind of result for all tensors. Remove @batched.")
        return outputs
