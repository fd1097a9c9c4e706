"""The caller's own number of threads during a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hogwild.runtime.forks import ForkSafeLock

_lock = ForkSafeLock()
_originals: list[int] = []


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """A new thread inherits the count that was last set, so overlapping runs all restore what the first one found."""
    with _lock:
        original = _originals[0] if _originals else torch.get_num_threads()
        _originals.append(original)
        changes = count != original or len(_originals) > 1
        if changes:
            torch.set_num_threads(count)
    try:
        yield
    finally:
        with _lock:
            _originals.pop()
            if changes:
                torch.set_num_threads(original)
