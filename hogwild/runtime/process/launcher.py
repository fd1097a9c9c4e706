"""The caller's handle on a fork server: a fresh interpreter that imports torch once for all children."""

import atexit
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from hogwild.runtime import channel

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
# By default glibc hands a step's activations back to the system, and faults them in again a step later.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
# On macOS a forked child would abort when it first uses a class of the system, as asking for the proxy does.
_OBJECTIVE_C = {"OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"} if sys.platform == "darwin" else {}
_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import hogwild.runtime.process.server as s; s.main()"
# What libraries read once, as they are imported. Other variables reach each child when it starts.
_READ_AT_IMPORT = ("CUDA", "DYLD_", "KMP_", "LD_", "MALLOC_", "MKL_", "NPY_", "NUMBA_", "OMP_", "ONEDNN_", "PYTHON")
_READ_AT_IMPORT_BY_TORCH = ("ATEN_", "DNNL_", "PYTORCH_", "TORCH_", "TORCHDYNAMO_")
IDLE_SECONDS = 600.0
_open = threading.local()
_warm: "list[ForkServer]" = []
_started = 0


def thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


class ForkServer:
    def __init__(self, threads: int, preload: Sequence[str]) -> None:
        global _started
        self.threads = threads
        self.users = 0
        self.keep_warm = False
        self.follows_another = _started > 0
        """Whether this process has paid for starting one before."""
        _started = _started + 1
        self._owner = os.getpid()
        self._inherited = _inherited()
        self._idle_until = 0.0
        self._control, theirs = channel.pair()
        paths = json.dumps([os.path.abspath(path) for path in sys.path])
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", *["-O"] * sys.flags.optimize, "-c", _BOOT, paths]
                + [str(theirs.fileno()), str(os.getpid()), *preload],
                env={**_ALLOCATOR, **_OBJECTIVE_C, **os.environ, **thread_limits(threads)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C must reach only the caller, which saves first
            )

    @contextmanager
    def fork(self, log: channel.Descriptor) -> Iterator[socket.socket]:
        """Ask for a child. The socket brings STARTED with its pid, then its messages, then EXITED.

        Stay in the block until it has brought something. macOS may close a socket that only a message on its way holds.
        """
        ours, theirs = channel.pair()
        with theirs:
            channel.send(self._control, channel.MESSAGE, files=[theirs.fileno(), log.number])
            yield ours

    def preload(self, *modules: str) -> None:
        """Import more modules before the next fork. They must leave no thread running."""
        channel.send(self._control, channel.NOTICE, " ".join(modules).encode())

    def idle(self) -> None:
        """It exits by itself unless it is asked for something in time."""
        # A margin, so that it is never taken just as it exits.
        self._idle_until = time.monotonic() + 0.99 * IDLE_SECONDS
        channel.send(self._control, channel.IDLE, str(IDLE_SECONDS).encode())

    def is_like_new(self, threads: int) -> bool:
        fresh = time.monotonic() < self._idle_until and self.process.poll() is None
        return fresh and (self.threads, self._inherited) == (threads, _inherited())

    def close(self) -> None:
        if os.getpid() != self._owner:  # a fork of the caller
            return
        # Its children are gone by now, and it has nothing to save.
        self._control.close()
        self.process.kill()
        self.process.wait()


@contextmanager
def fork_server(threads: int, preload: Sequence[str]) -> Iterator[ForkServer]:
    """A fork server for the block. Nested blocks share it, so an outer one can start it early."""
    server: ForkServer | None = getattr(_open, "launcher", None)
    if server is None or server.threads != threads or server.process.poll() is not None:
        server = _take_warm(threads, preload) or ForkServer(threads, preload)
    else:
        server.preload(*preload)
    outer = getattr(_open, "launcher", None)
    _open.launcher = server
    server.users += 1
    try:
        yield server
    finally:
        server.users -= 1
        if not server.users:
            _open.launcher = outer
            if server.keep_warm:
                end_warm_server()
                server.idle()
                _warm.append(server)
            else:
                server.close()


def _take_warm(threads: int, preload: Sequence[str]) -> ForkServer | None:
    try:
        server = _warm.pop()
    except IndexError:
        return None
    if not server.is_like_new(threads):
        server.close()
        return None
    server.preload(*preload)
    return server


@atexit.register
def end_warm_server() -> None:
    while _warm:
        _warm.pop().close()


def _inherited() -> tuple:
    """What a server has from the moment of its start, and cannot be told later."""
    prefixes = _READ_AT_IMPORT + _READ_AT_IMPORT_BY_TORCH
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    streams = []
    for number in (1, 2):
        with suppress(OSError):
            streams.append(os.fstat(number)[1:3])
    return os.getpid(), variables, streams, os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
