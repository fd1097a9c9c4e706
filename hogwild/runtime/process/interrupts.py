"""Holds Ctrl-C, SIGTERM and SIGHUP back until the caller has reached a point where it can save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Interrupts:
    """Counts signals inside the block, and delivers the first one as it ends."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._previous: dict[int, Callable | int | None] = {}
        self._impatient = False

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if not self.received or not (error is None or isinstance(error, Interrupted)):
            return
        number = self.received[0]
        handler = self._previous.get(number)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)
        raise (KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)) from None

    def check(self) -> None:
        """Leave the block now if a signal came. For waits in which there is nothing to save."""
        if self.received:
            raise Interrupted

    @contextmanager
    def breakable(self) -> Iterator[None]:
        """Around user code in the caller, which may be stuck: there, a second signal breaks in."""
        self._impatient = True
        try:
            yield
        finally:
            self._impatient = False

    def _note(self, number: int, frame: object) -> None:
        if number == signal.SIGHUP and self.received:  # a closing terminal and its shell each send one
            return
        self.received.append(number)
        if self._impatient and len(self.received) > 1:
            raise Interrupted


class Interrupted(KeyboardInterrupt):
    """Unwinds to the `Interrupts` block, which raises what the signal calls for."""
