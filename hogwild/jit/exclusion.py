"""A rehearsal puts stand-ins into objects that threads share. So no other thread is in a jitted function meanwhile."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hogwild.jit.refusal import Refusal

_PATIENCE_SECONDS = 1.0


class _Exclusion:
    """`enter` and `leave` take no lock. Each side announces itself first, and only then looks for the other."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def enter(self) -> None:
        thread = threading.get_ident()
        is_nested = thread in self._inside
        self._inside.append(thread)
        while self._is_rehearsing and not is_nested:
            self._inside.remove(thread)
            with self._lock:
                self._inside.append(thread)

    def leave(self) -> None:
        self._inside.remove(threading.get_ident())

    @contextmanager
    def alone(self) -> Iterator[None]:
        thread = threading.get_ident()
        depth = self._inside.count(thread)
        for _ in range(depth):  # or two threads that both want to rehearse would wait for each other
            self._inside.remove(thread)
        with self._lock:
            self._is_rehearsing = True
            try:
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while self._inside:
                    if time.monotonic() > deadline:
                        raise Refusal("another thread stays inside a jitted function", final=False)
                    time.sleep(0.001)
                yield
            finally:
                self._inside += [thread] * depth
                self._is_rehearsing = False

    def _renew(self) -> None:
        thread = threading.get_ident()
        self._inside: list[int] = [inside for inside in getattr(self, "_inside", ()) if inside == thread]
        self._lock = threading.Lock()
        self._is_rehearsing = False


threads = _Exclusion()
