"""The caller's handle on one child, which is a process or runs in the caller itself."""

import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import GeneratorType
from typing import Generic

from hogwild.errors import WorkerError
from hogwild.runtime import channel
from hogwild.runtime.console import tell
from hogwild.runtime.process.child import STACK_SIGNAL
from hogwild.runtime.process.failures import describe_exit
from hogwild.runtime.process.service import Future, R, Request, S
from hogwild.runtime.serialization.payload import Payload

TICK = 0.1
STALL_SECONDS = 60.0


class Child(Generic[S]):
    """Answers one call at a time, and is `busy` until it has."""

    def __init__(self, name: str, rank: int | None) -> None:
        self.name = name
        self.rank = rank
        self.alive = True
        self.busy = True
        self._future: Future = Future()
        self.called = time.monotonic()
        self.heartbeat: Callable[[], float] = lambda: 0.0
        """The time of its last progress inside a long call."""

    def call(self, request: Request[S, R], future: Future[R] | None = None) -> Future[R]:
        raise NotImplementedError

    def stack(self) -> str:
        return ""

    def kill(self) -> None:
        self.alive = self.busy = False


class InlineChild(Child[S]):
    """Runs in the caller, during `ProcessManager.poll`."""

    def __init__(self, name: str, rank: int | None, service: S, on_notice: Callable[[object], None]) -> None:
        super().__init__(name, rank)
        self.busy = False
        self._on_notice = on_notice
        self._service: S | None = service
        self._work: Iterator[object] = iter(())

    def call(self, request: Request[S, R], future: Future[R] | None = None) -> Future[R]:
        self.busy = True
        self._future = future or Future()
        self._work = self._answer(request)
        return self._future

    def kill(self) -> None:
        super().kill()
        if self._service:
            self._service.release()
        self._service = None
        self._work = iter(())  # its views of the model would keep shared memory alive

    def advance(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        try:
            for notice in self._work:
                if notice:
                    self._on_notice(notice)
                if time.monotonic() >= deadline:
                    return
        except BaseException:
            self.busy = False
            raise
        self.busy = False

    def _answer(self, request: Request) -> Iterator[object]:
        method, args, kwargs = request.call
        reply = getattr(self._service, method)(*args, **kwargs)
        self._future.set((yield from reply) if isinstance(reply, GeneratorType) else reply)


class Process(Child[S]):
    def __init__(
        self,
        name: str,
        rank: int | None,
        connection: socket.socket,
        log: channel.Descriptor,
        on_notice: Callable[[object], None],
    ) -> None:
        super().__init__(name, rank)
        self.connection = connection
        self.pid: int | None = None
        self.reaped = False
        self.closing = False
        self._reported = self._longest_stall = 0.0
        self._log = log
        self._on_notice = on_notice

    def call(self, request: Request[S, R], future: Future[R] | None = None) -> Future[R]:
        self._future = future or Future()
        if self.alive:
            payload = request.payload
            self.busy = True
            self.called = time.monotonic()
            payload.send(self.connection)
        return self._future

    def notify(self, request: Request[S, None]) -> None:
        """A call that gets no reply. It may be sent at any moment, from a finalizer too."""
        if self.alive:
            request.payload.send(self.connection, channel.NOTICE)

    def report_stall(self) -> None:
        """Once for each stall. Slow and stuck look alike from here, so the child is left to run."""
        since = max(self.called, self.heartbeat())
        waited = time.monotonic() - since if self.busy else 0.0
        if since == self._reported:  # if this stall ends, one as long is no news
            self._longest_stall = max(self._longest_stall, waited)
        elif waited > max(STALL_SECONDS, 2 * self._longest_stall):
            self._reported = since
            headline = f"hogwild: {self.name} has made no progress for {waited:.0f} s. It is at:"
            tell(f"\n{headline}\n{self.stack()}")

    def stack(self) -> str:
        """Where it is now. A signal handler in C writes this, so it works inside native code too."""
        start = self._log.size()
        if self.pid is not None and not self.reaped:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.Signals[STACK_SIGNAL])
        time.sleep(TICK)
        return self._read_log(start) or "(no stack: the process is stopped, or waits inside the kernel)"

    def kill(self) -> None:
        super().kill()
        if self.pid is not None and not self.reaped:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def read(self) -> WorkerError | None:
        """Take in one frame, and return the failure that it tells of."""
        try:
            kind, content, files = channel.receive(self.connection)
        except EOFError:
            kind = channel.EXITED
            content = b""
            files = []
        if kind == channel.STARTED:
            self.pid = int(content)
            if not self.alive:
                self.kill()
        elif kind == channel.EXITED:
            return self._exited(int(content) if content else None)
        elif kind == channel.NOTICE:
            self._on_notice(Payload(content, files).open())
        elif self.alive and kind == channel.MESSAGE:
            self._future.set(Payload(content, files).open())
            self.busy = False
        elif self.alive:
            failure: Payload[tuple[str, int]] = Payload(content, files)
            text, exitcode = failure.open()
            self.kill()
            return WorkerError(f"{self.name} failed with {text}", self.rank, exitcode)
        return None

    def _exited(self, exitcode: int | None) -> WorkerError | None:
        expected = not self.alive or (self.closing and exitcode == 0)
        self.reaped = exitcode is not None  # else the server is gone, and the group is left for us to kill
        self.kill()
        self.reaped = True
        if expected:
            return None
        text = f"{self.name} {describe_exit(exitcode)}\n\n{self._read_log(0)}"
        return WorkerError(text.strip(), self.rank, exitcode)

    def _read_log(self, start: int) -> str:
        text = os.pread(self._log.number, 20_000, start).decode(errors="replace")
        return text.partition("\nExtension modules")[0].strip()
