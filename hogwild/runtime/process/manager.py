"""The one way to start, watch and stop children."""

import selectors
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

from hogwild.errors import WorkerError
from hogwild.runtime import channel
from hogwild.runtime.console import tell
from hogwild.runtime.process.child import refuse_nested_run
from hogwild.runtime.process.handles import TICK, Child, InlineChild, Process
from hogwild.runtime.process.imports import Imported
from hogwild.runtime.process.launcher import ForkServer, fork_server
from hogwild.runtime.process.service import Request, S, Service, Startup
from hogwild.runtime.process.settings import Settings
from hogwild.runtime.serialization.payload import Payload, pack

_EXIT_SECONDS = 3.0


class ProcessManager:
    """A context manager. However the block ends, no child or grandchild outlives it."""

    def __init__(self, threads: int, preload: Sequence[str], check: Callable[[], None] = lambda: None) -> None:
        """`check` is called during long waits, and may raise to end them."""
        refuse_nested_run()
        self._threads = threads
        self._preload = preload
        self.check = check
        self._inline: list[InlineChild] = []
        self._processes: list[Process] = []
        self._selector = selectors.PollSelector()
        self._stack = ExitStack()
        self._server: ForkServer | None = None
        self._settings: Settings | None = None
        self._imported: dict[str, None] = {}
        self._warned: set[str] = set()
        self.notices: list[object] = []
        """What children have sent unasked, besides warnings. Whoever reads them clears the list."""

    def __enter__(self) -> "ProcessManager":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def warm_up(self, *modules: str) -> ForkServer:
        """Let the fork server import torch, and these modules, while the caller does something else."""
        if self._server is None:
            self._server = self._stack.enter_context(fork_server(self._threads, self._preload))
        self._server.preload(*modules)
        return self._server

    def start(self, name: str, rank: int | None, startup: Payload[Startup[S]]) -> Process[S]:
        """The child is busy until it has built its service."""
        server = self.warm_up()
        self._settings = self._settings or Settings(self._threads)
        log = channel.Descriptor.anonymous()
        with server.fork(log) as connection, selectors.PollSelector() as selector:
            process: Process[S] = Process(name, rank, connection, log, self._take_notice)
            self._processes.append(process)
            self._selector.register(connection, selectors.EVENT_READ, process)
            selector.register(connection, selectors.EVENT_READ)
            while not selector.select(TICK) and server.process.poll() is None:
                self.check()
        failure = self._read(process)
        if failure:
            raise failure
        pack((self._settings, startup)).send(process.connection)
        return process

    def start_inline(self, name: str, rank: int | None, service: S) -> InlineChild[S]:
        self._inline.append(InlineChild(name, rank, service, self._take_notice))
        return self._inline[-1]

    def poll(self, seconds: float = TICK) -> None:
        """Wait for a reply, at most this long. Raises WorkerError, once, for a child that has failed."""
        running = [child for child in self._inline if child.busy]
        for child in running:
            child.advance(seconds)
        for key, _ in self._selector.select(0 if running else seconds):
            failure = self._read(key.data)
            if failure:
                try:
                    raise failure
                finally:
                    del failure  # or it and this frame would hold each other, and so the run's shared memory
        for process in self._processes:
            process.report_stall()

    def pids(self) -> list[int]:
        """The fork server and its children."""
        server = [self._server.process.pid] if self._server else []
        return server + [process.pid for process in self._processes if process.pid]

    def wait(self, children: Iterable[Child]) -> None:
        """Until none of these children is busy."""
        children = list(children)
        while any(child.busy for child in children):
            self.check()
            self.poll()

    def close(self) -> None:
        """Ask idle children to exit, and raise WorkerError if one fails in doing so."""
        try:
            for child in [*self._inline, *self._processes]:
                if child.busy:
                    child.kill()
                elif child.alive:
                    child.call(Request(Service.close))
            for process in self._processes:
                process.closing = True
            deadline = time.monotonic() + _EXIT_SECONDS
            while any(child.busy for child in [*self._inline, *self._processes]) and time.monotonic() < deadline:
                self.poll()
            for process in self._processes:
                if process.alive:
                    warnings.warn(f"{process.name} did not exit and is killed at:\n{process.stack()}", stacklevel=2)
            if self._server and self._server.keep_warm and self._imported:
                self._server.preload(*self._imported)
        finally:
            self.kill()

    def kill(self) -> None:
        """SIGKILL, since children hold nothing that needs saving, and may ignore anything gentler."""
        try:
            for child in [*self._inline, *self._processes]:
                child.kill()
            deadline = time.monotonic() + _EXIT_SECONDS
            while any(process.pid for process in self._processes) and time.monotonic() < deadline:
                for key, _ in self._selector.select(TICK):
                    self._read(key.data)
        finally:
            for process in list(self._processes):
                self._forget(process)
            self._inline.clear()
            self._server = self._settings = None
            self._stack.close()

    def _take_notice(self, notice: object) -> None:
        if isinstance(notice, Imported):
            self._imported |= dict.fromkeys(notice.modules)
        elif not isinstance(notice, Warning | str):
            self.notices.append(notice)
        elif str(notice) not in self._warned:  # once, however many children have the same to say
            self._warned.add(str(notice))
            tell(notice) if isinstance(notice, str) else warnings.warn(notice, stacklevel=2)

    def _read(self, process: Process) -> WorkerError | None:
        failure = process.read()
        if process.reaped:
            self._forget(process)
        return failure

    def _forget(self, process: Process) -> None:
        self._selector.unregister(process.connection)
        process.connection.close()
        self._processes.remove(process)
