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
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from hogwild import __version__
from hogwild.runtime import internals
from hogwild.tuning.chooser import Refusal
from hogwild.tuning.compiled import compiler


class Library:
    def __init__(self, source: str) -> None:
        features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
        machine = f"{__version__} {torch.__version__} {sys.platform} {features}"
        self._source, self._wanted_at = source, time.time()
        self._path = Path(
            internals.inductor_cache(), "hogwild", hashlib.sha256((machine + source).encode()).hexdigest()
        )
        self._helper: subprocess.Popen | None = None
        self.run: Callable[[list[Tensor]], list[Tensor]] | None = None
        """None until it is loaded."""

    def load(self) -> bool:
        """Whether the cache has it. A damaged file does not count, and is replaced by the next compilation."""
        for path in self._path.parent.glob(f"{self._path.name}-*.so") if self.run is None else ():
            if path.stem.endswith(compiler.checksum(path)):
                self.run = internals.load_compiled(str(path))
        return self.run is not None

    def poll(self) -> bool:
        """As `load`, but has it compiled if nobody is at that yet. Never waits. Raises Refusal if compiling fails."""
        if self._helper and self._helper.poll() is None:
            return False
        try:
            if self.load():
                return True
            failed = self._path.with_suffix(".failed")
            if failed.exists() and failed.stat().st_mtime >= self._wanted_at:  # an older failure may have been cured
                raise Refusal(failed.read_text())
            if self._helper:
                raise Refusal(f"the compiler ended with exit code {self._helper.returncode}")
            self._start_helper()
        except OSError as error:
            raise Refusal(
                f"its cache cannot be used ({error}). Set TORCHINDUCTOR_CACHE_DIR to another folder"
            ) from error
        return False

    def close(self) -> None:
        if self._helper and self._helper.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._helper.pid, signal.SIGKILL)
            self._helper.wait()
            shutil.rmtree(self._path.with_suffix(".building"), ignore_errors=True)

    def _start_helper(self) -> None:
        if not shutil.which(name := os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")):
            raise Refusal(f"the C++ compiler {name} was not found. Install it, or name another in CXX")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.with_suffix(".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the helper inherits it, and it dies with the helper
            except BlockingIOError:
                return
            if self.load():  # another helper has ended since the last look
                return
            folder = self._path.with_suffix(".building")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            (folder / compiler.GRAPH).write_text(self._source)
            paths = os.pathsep.join(map(os.path.abspath, sys.path))
            self._helper = subprocess.Popen(
                [sys.executable, "-P", "-m", compiler.__name__, folder, str(os.getpid())],
                env={**os.environ, "PYTHONPATH": paths, "TORCHINDUCTOR_CACHE_DIR": str(folder), "TMPDIR": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
