"""Finds the libraries that a child had to import, so that a warm fork server can hold them for later children."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from hogwild.runtime.serialization import usercode


@dataclass(frozen=True)
class Imported:
    modules: list[str]


class ImportWatch:
    def __init__(self) -> None:
        self._modules = set(sys.modules)
        self._threads = _count_threads()

    def libraries(self) -> Imported:
        """No library at all if one may have started a thread or a device, which would not survive a fork."""
        if _count_threads() > self._threads or torch.cuda.is_initialized():
            return Imported([])
        new = {name: module for name, module in sys.modules.copy().items() if name not in self._modules}
        users = {name.partition(".")[0] for name, module in new.items() if usercode.is_users_module(module)}
        with_files = [name for name, module in new.items() if "__file__" in getattr(module, "__dict__", ())]
        return Imported([name for name in with_files if name.partition(".")[0] not in users])


@contextmanager
def collector_paused() -> Iterator[None]:
    """As for imports, which make many objects and no garbage: each full collection would walk over all of torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _count_threads() -> int:
    """Only Linux lists those that native code has started."""
    return max(threading.active_count(), len(list(Path("/proc/self/task").glob("*"))))
