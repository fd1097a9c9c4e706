"""Locks that a forked child can take, whichever of its parent's threads held them."""

import os
import threading


class ForkSafeLock:
    """Reentrant. For state that is whole at any moment, since the child does not wait for the holder."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._held = threading.local()
        os.register_at_fork(after_in_child=self._renew)

    def __enter__(self) -> None:
        lock = self._lock
        lock.acquire()
        vars(self._held).setdefault("locks", []).append(lock)

    def __exit__(self, *_: object) -> None:
        self._held.locks.pop().release()  # the thread that forked may still hold the old lock

    def _renew(self) -> None:
        self._lock = threading.RLock()
