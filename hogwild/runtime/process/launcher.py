"""The caller's handle on a fork server: a fresh interpreter that imports torch once for all children."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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
_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import hogwild.runtime.process.server as s; s.main()"
_open = threading.local()


def thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


class ForkServer:
    def __init__(self, threads: int, preload: Sequence[str]) -> None:
        self.threads = threads
        self.users = 0
        self._control, theirs = socket.socketpair()
        paths = json.dumps([os.path.abspath(path) for path in sys.path])
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", *["-O"] * sys.flags.optimize, "-c", _BOOT, paths]
                + [str(theirs.fileno()), str(os.getpid()), *preload],
                env={**_ALLOCATOR, **os.environ, **thread_limits(threads)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C must reach only the caller, which saves first
            )

    def fork(self, log: channel.Descriptor) -> socket.socket:
        """Ask for a child. The socket brings STARTED with its pid, then its messages, then EXITED."""
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever socket.setdefaulttimeout() says
        with theirs:
            channel.send(self._control, channel.MESSAGE, files=[theirs.fileno(), log.number])
        return ours

    def preload(self, module: str) -> None:
        """Import one more module before the next fork. It must run no tensor operation."""
        channel.send(self._control, channel.NOTICE, module.encode())

    def close(self) -> None:
        # Its children are gone by now, and it has nothing to save.
        self._control.close()
        self.process.kill()
        self.process.wait()


@contextmanager
def fork_server(threads: int, preload: Sequence[str]) -> Iterator[ForkServer]:
    """A fork server for the block. Nested blocks share it, so an outer one can start it early."""
    server: ForkServer | None = getattr(_open, "launcher", None)
    if server is None or server.threads != threads or server.process.poll() is not None:
        server = ForkServer(threads, preload)
    outer, _open.launcher = getattr(_open, "launcher", None), server
    server.users += 1
    try:
        yield server
    finally:
        server.users -= 1
        if not server.users:
            _open.launcher = outer
            server.close()
