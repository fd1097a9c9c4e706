"""The one way to start, watch and stop children."""

import os
import selectors
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from types import GeneratorType
from typing import Any

from torch import nn

from hogwild.runtime import channel
from hogwild.runtime.child import STACK_SIGNAL
from hogwild.runtime.errors import WorkerError, describe_exit
from hogwild.runtime.launcher import launcher
from hogwild.runtime.pickling import Heap, Parcel, pack
from hogwild.runtime.settings import Settings
from hogwild.runtime.usercode import ModuleGlobals

TICK = 0.1
STALL_SECONDS = 60.0
_EXIT_SECONDS = 3.0


def recipe(build: Callable, *arguments: Any, model: nn.Module | None = None, heap: Heap | None = None) -> Parcel:
    """Tells a child which object to build and serve."""
    return pack((build, arguments, ModuleGlobals.capture(model)), heap)


class Child:
    """An object that answers one call at a time: `busy` until `reply` has come."""

    def __init__(self, name: str, rank: int | None) -> None:
        self.name, self.rank = name, rank
        self.alive = True
        self.busy = True
        self.reply: Any = None
        self.called = time.monotonic()
        self.heartbeat: Callable[[], float] = lambda: 0.0
        """The time of its last progress inside a long call."""

    def call(self, method: str, *arguments: Any) -> None:
        raise NotImplementedError

    def stack(self) -> str:
        return ""

    def kill(self) -> None:
        self.alive = self.busy = False


class InlineChild(Child):
    """Runs in the caller, during `Crew.poll`. A generator method is run a slice of time at once."""

    def __init__(self, name: str, rank: int | None, service: Any) -> None:
        super().__init__(name, rank)
        self.busy = False
        self._service = service
        self._work: Any = None

    def call(self, method: str, *arguments: Any) -> None:
        self.busy, self._work = True, lambda: getattr(self._service, method)(*arguments)

    def advance(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        try:
            if not isinstance(self._work, GeneratorType):
                self._work = self.reply = self._work()
            if isinstance(self._work, GeneratorType):
                self.reply = None
                for _ in self._work:
                    if time.monotonic() >= deadline:
                        return
        except BaseException:
            self.busy = False
            raise
        self.busy = False


class Process(Child):
    def __init__(self, name: str, rank: int | None, connection: socket.socket, log: channel.Descriptor) -> None:
        super().__init__(name, rank)
        self.connection = connection
        self.pid: int | None = None
        self.reaped = False
        self.closing = False
        self._reported = self._longest_stall = 0.0
        self._log = log

    def call(self, method: str, *arguments: Any) -> None:
        self.send(pack((method, arguments)))

    def send(self, call: Parcel) -> None:
        if self.alive:
            self.busy, self.called = True, time.monotonic()
            call.send(self.connection)

    def notify(self, call: Parcel) -> None:
        """A call that gets no reply. It may be sent at any moment, from a finalizer too."""
        if self.alive:
            call.send(self.connection, channel.NOTICE)

    def report_stall(self) -> None:
        """Once for each stall. Slow and stuck look alike from here, so the child is left to run."""
        since = max(self.called, self.heartbeat())
        waited = time.monotonic() - since if self.busy else 0.0
        if since == self._reported:  # if this stall ends, one as long is no news
            self._longest_stall = max(self._longest_stall, waited)
        elif waited > max(STALL_SECONDS, 2 * self._longest_stall):
            self._reported = since
            headline = f"hogwild: {self.name} has made no progress for {waited:.0f} s. It is at:"
            print(f"\n{headline}\n{self.stack()}", file=sys.stderr, flush=True)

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
            kind, payload, files = channel.receive(self.connection)
        except EOFError:
            kind, payload, files = channel.EXITED, b"", []
        if kind == channel.STARTED:
            self.pid = int(payload)
            if not self.alive:
                self.kill()
        elif kind == channel.EXITED:
            return self._exited(int(payload) if payload else None)
        elif self.alive and kind == channel.MESSAGE:
            self.reply, self.busy = Parcel(payload, files).open(), False
        elif self.alive:
            text, exitcode = Parcel(payload, files).open()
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


class Crew:
    """A context manager. However the block ends, no child or grandchild outlives it."""

    def __init__(self, threads: int, preload: Sequence[str], check: Callable[[], None] = lambda: None) -> None:
        """`check` is called during long waits, and may raise to end them."""
        self._threads, self._preload, self.check = threads, preload, check
        self._inline: list[InlineChild] = []
        self._processes: list[Process] = []
        self._selector = selectors.PollSelector()
        self._stack = ExitStack()
        self._launcher: Any = None
        self._settings: Settings | None = None

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: Any) -> None:
        self.kill()

    def warm_up(self, *modules: str) -> None:
        """Let the fork server import torch, and these modules, while the caller does something else."""
        if self._launcher is None:
            self._launcher = self._stack.enter_context(launcher(self._threads, self._preload))
        for module in modules:
            self._launcher.preload(module)

    def start(self, name: str, rank: int | None, recipe: Parcel) -> Process:
        """The child is busy until it has built its object."""
        self.warm_up()
        self._settings = self._settings or Settings(self._threads)
        log = channel.Descriptor.anonymous()
        process = Process(name, rank, self._launcher.fork(log), log)
        self._processes.append(process)
        self._selector.register(process.connection, selectors.EVENT_READ, process)
        with selectors.PollSelector() as own:
            own.register(process.connection, selectors.EVENT_READ)
            while not own.select(TICK):
                self.check()
        if failure := self._read(process):
            raise failure
        pack((self._settings, recipe)).send(process.connection)
        return process

    def start_inline(self, name: str, rank: int | None, service: Any) -> InlineChild:
        self._inline.append(InlineChild(name, rank, service))
        return self._inline[-1]

    def poll(self, seconds: float = TICK) -> None:
        """Wait for a reply, at most this long. Raises WorkerError, once, for a child that has failed."""
        running = [child for child in self._inline if child.busy]
        for child in running:
            child.advance(seconds)
        for key, _ in self._selector.select(0 if running else seconds):
            if failure := self._read(key.data):
                raise failure
        for process in self._processes:
            process.report_stall()

    def pids(self) -> list[int]:
        """The fork server and its children."""
        server = [self._launcher.process.pid] if self._launcher else []
        return server + [process.pid for process in self._processes if process.pid]

    def wait(self, children: Iterable[Child]) -> list[Any]:
        """The replies of these children."""
        children = list(children)
        while any(child.busy for child in children):
            self.check()
            self.poll()
        return [child.reply for child in children]

    def close(self) -> None:
        """Ask idle children to exit, and raise WorkerError if one fails in doing so."""
        try:
            for child in [*self._inline, *self._processes]:
                if child.busy:
                    child.kill()
                elif child.alive:
                    child.call("close")
            for process in self._processes:
                process.closing = True
            deadline = time.monotonic() + _EXIT_SECONDS
            while any(child.busy for child in [*self._inline, *self._processes]) and time.monotonic() < deadline:
                self.poll()
            for process in self._processes:
                if process.alive:
                    warnings.warn(f"{process.name} did not exit and is killed at:\n{process.stack()}", stacklevel=2)
        finally:
            self.kill()

    def kill(self) -> None:
        """SIGKILL, since children hold nothing that needs saving, and may ignore anything gentler."""
        try:
            for process in self._processes:
                process.kill()
            deadline = time.monotonic() + _EXIT_SECONDS
            while any(process.pid for process in self._processes) and time.monotonic() < deadline:
                for key, _ in self._selector.select(TICK):
                    self._read(key.data)
        finally:
            for process in list(self._processes):
                self._forget(process)
            self._inline.clear()
            self._launcher = self._settings = None
            self._stack.close()

    def _read(self, process: Process) -> WorkerError | None:
        failure = process.read()
        if process.reaped:
            self._forget(process)
        return failure

    def _forget(self, process: Process) -> None:
        self._selector.unregister(process.connection)
        process.connection.close()
        self._processes.remove(process)
