"""How the rest of the package takes part in a rehearsal, which is a call whose effects are only noted."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol


class Rehearsing(Protocol):
    def live(self, read: Callable[[], Any]) -> Any:
        """A value that each replay reads anew. `read` must be the same object each time."""

    def number_of(self, tensor: Any) -> Any:
        """As `tensor.item()`."""

    def later(self, function: Callable[..., object], *values: Any) -> None:
        """Each replay makes this call at its end."""

    def update(self, optimizers: Sequence[Any], apply: Callable[[Any], object], loss: Any = None) -> None:
        """Each replay gives `apply` the `Gradients` that these optimizers' parameters have now."""


class _Thread(threading.local):
    rehearsal: Rehearsing | None = None
    is_replaying = False


this_thread = _Thread()
