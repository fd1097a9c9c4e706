"""What a rehearsal is given, and how it can end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hogwild.jit.arguments import Traits
from hogwild.jit.check.slots import Slot
from hogwild.jit.refusal import Refusal
from hogwild.runtime.serialization.reachable import Node


class Learned(Exception):
    """The traits have changed, so the rehearsal must be repeated."""


class FunctionError(Refusal):
    """The function itself has raised."""


@dataclass(frozen=True)
class Subject:
    function: Callable
    traits: Traits
    roots: Mapping[str, Any]
    """For a function of this package: the user's objects that it reaches. The walk then starts from those."""


@dataclass
class Outcome:
    """All that a call leaves behind in Python."""

    result: Any
    slots: dict[Slot, Any] = field(default_factory=dict)
    items: dict[tuple[int, bool, Any], Any] = field(default_factory=dict)
    """Assignments inside the arguments: by the number of the container, whether it is an attribute, and the key."""
    calls: list[tuple[Callable, tuple]] = field(default_factory=list)
    gradients: list[tuple[Node, Tensor | None]] = field(default_factory=list)
