"""A graph's compiled code, in a cache on disk. Of all processes that want the same graph, one compiles it."""

import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from hogwild import __version__
from hogwild.runtime import inductor
from hogwild.runtime.permissions import writable_by_others
from hogwild.speedups.inductor import compiler
from hogwild.verify.refusal import Refusal

MOST_COMPILERS = 2
"""For each cache. One takes hundreds of MB."""


class Library:
    def __init__(self, source: str) -> None:
        features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
        machine = f"{__version__} {torch.__version__} {sys.platform} {features}"
        self._source = source
        self._wanted_at = time.time()
        self._path = Path(inductor.cache_folder(), "hogwild", hashlib.sha256((machine + source).encode()).hexdigest())
        self._building = self._path.with_suffix(".building")
        self._helper: subprocess.Popen | None = None
        self.run: Callable[[list[Tensor]], list[Tensor]] | None = None
        """None until it is loaded."""

    def load(self) -> bool:
        """Whether the cache has it. A damaged file does not count, and is replaced by the next compilation."""
        if self.run is not None:
            return True
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _refuse_if_open_to_others(self._path.parent)
        for path in self._path.parent.glob(f"{self._path.name}-*.so"):
            _refuse_if_open_to_others(path)
            if path.stem.endswith(compiler.checksum(path)):
                try:
                    self.run = inductor.load_compiled(str(path))
                except RuntimeError as error:
                    path.unlink(missing_ok=True)  # so that it is built again once the cause is mended
                    raise Refusal(f"what the compiler built cannot be loaded ({error})") from None
        return self.run is not None

    def poll(self) -> bool:
        """As `load`, but has it compiled if nobody is at that yet. Never waits. Raises Refusal if compiling fails."""
        if self._helper and self._helper.poll() is None:
            return False
        exit_code = self._helper.returncode if self._helper else None
        self.close()
        try:
            if self.load():
                return True
            failed = self._path.with_suffix(".failed")
            if failed.exists() and failed.stat().st_mtime >= self._wanted_at:  # an older failure may have been cured
                raise Refusal(failed.read_text() or "the compiler failed")
            if exit_code is not None:
                raise Refusal(f"the compiler ended with exit code {exit_code}")
            self._start_helper()
        except OSError as error:
            raise Refusal(
                f"its cache cannot be used ({error}). Set TORCHINDUCTOR_CACHE_DIR to another folder"
            ) from error
        return False

    def close(self) -> None:
        """Also after a helper was killed, whose C++ compiler and folder would stay."""
        if self._helper is None:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._helper.pid, signal.SIGKILL)
        self._helper.wait()
        self._helper = None
        with ExitStack() as stack, suppress(OSError):
            if _lock(self._path.with_suffix(".lock"), stack) is not None:  # else another helper is at work there now
                shutil.rmtree(self._building, ignore_errors=True)

    def _start_helper(self) -> None:
        refuse_without_compiler()
        with ExitStack() as stack:  # the helper inherits the locks, and they die with it
            own = _lock(self._path.with_suffix(".lock"), stack)
            slots = (_lock(self._path.with_name(f"compiler-{slot}.lock"), stack) for slot in range(MOST_COMPILERS))
            slot = None if own is None else next((taken for taken in slots if taken is not None), None)
            if own is None or slot is None or self.load():  # another helper may have ended since the last look
                return
            shutil.rmtree(self._building, ignore_errors=True)
            try:
                self._building.mkdir()
                (self._building / compiler.GRAPH).write_text(self._source)
                self._helper = subprocess.Popen(
                    [sys.executable, "-P", "-m", compiler.__name__, self._building, str(os.getpid())],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[own, slot],
                    start_new_session=True,
                )
            except OSError:
                shutil.rmtree(self._building, ignore_errors=True)
                raise


def refuse_without_compiler() -> None:
    name = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(name):
        raise Refusal(f"the C++ compiler {name} was not found. Install it, or name another in CXX")


def _lock(path: Path, stack: ExitStack) -> int | None:
    """The descriptor that holds it until the stack closes. None if another process has it."""
    file = stack.enter_context(path.open("w"))  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None
    return file.fileno()


def _refuse_if_open_to_others(path: Path) -> None:
    exposed = writable_by_others(path)
    if exposed:
        raise Refusal(f"other users can write to {exposed}. Set TORCHINDUCTOR_CACHE_DIR to a folder of your own")
