"""Lets the caller break out of a step that it computes itself, as it would kill a worker."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNAL = signal.SIGURG  # by default it is ignored, so one that arrives late does no harm
_EVERY_SECONDS = 0.2


@contextmanager
def watchdog(should_stop: Callable[[], bool], check: Callable[[], None]) -> Iterator[None]:
    """While `should_stop` holds, `check` is called again and again in the middle of the block, and may raise."""
    if threading.current_thread() is not threading.main_thread():  # only that one handles signals
        yield
        return
    ended = threading.Event()
    main = threading.get_ident()

    def watch() -> None:
        while not ended.wait(_EVERY_SECONDS):
            if should_stop():
                signal.pthread_kill(main, _SIGNAL)

    previous = signal.signal(_SIGNAL, lambda number, frame: check())
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        signal.signal(_SIGNAL, previous)
