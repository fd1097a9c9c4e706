"""The state of the caller's process that decides what a computation gives."""

import linecache
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hogwild.runtime import internals
from hogwild.runtime.process.launcher import thread_limits
from hogwild.runtime.serialization.payload import pack

_BACKEND_FLAGS = (
    ("mkldnn", "enabled"),
    ("mkldnn", "deterministic"),
    ("cudnn", "enabled"),
    ("cudnn", "benchmark"),
    ("cudnn", "deterministic"),
)


class Settings:
    """Captured in the caller, applied in a child before any of the user's code is loaded."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.environment = {**os.environ, **thread_limits(threads)}
        self.folder = os.getcwd()
        self.path, self.arguments = list(sys.path), list(sys.argv)
        self.recursion_limit = sys.getrecursionlimit()
        self.log_level = logging.root.level
        self.numpy_errors: Any = np.geterr()
        self.backend_flags = [getattr(getattr(torch.backends, owner), flag) for owner, flag in _BACKEND_FLAGS]
        self.warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self.deterministic = torch.are_deterministic_algorithms_enabled()
        self.torch_calls = _torch_calls()
        self.warning_filters = [pickle.dumps(rule) for rule in warnings.filters if rule[2].__module__ == "builtins"]
        # A notebook's cells exist only in this cache, and tracebacks quote from it.
        self.sources = {
            name: entry for name, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None
        }
        self.module_hooks = pack(internals.global_module_hooks())

    def apply(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.arguments
        sys.path_importer_cache.clear()
        sys.setrecursionlimit(self.recursion_limit)
        if self.log_level < logging.WARNING:
            logging.basicConfig(level=self.log_level)
        np.seterr(**self.numpy_errors)
        torch.set_num_threads(self.threads)
        for (owner, flag), value in zip(_BACKEND_FLAGS, self.backend_flags, strict=True):
            setattr(getattr(torch.backends, owner), flag, value)
        if self.deterministic:  # the call imports torch's compiler, so it is skipped where it can be
            torch.use_deterministic_algorithms(True, warn_only=self.warn_only)
        for name, arguments in self.torch_calls:
            setter: Callable = getattr(torch, name)
            setter(*arguments)
        warnings.resetwarnings()
        warnings.filters[:] = map(pickle.loads, self.warning_filters)  # type: ignore[index]
        linecache.cache.update(self.sources)
        for name, hooks in self.module_hooks.open().items():
            internals.global_module_hooks()[name].update(hooks)


def _torch_calls() -> list[tuple[str, tuple]]:
    # Torch has no getter for this one.
    flushes_denormals = (torch.tensor(1e-38, dtype=torch.float32, device="cpu") / 100).item() == 0
    calls: list[tuple[str, tuple]] = [
        ("set_default_dtype", (torch.get_default_dtype(),)),
        ("set_flush_denormal", (flushes_denormals,)),
        ("set_anomaly_enabled", (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())),
        ("set_float32_matmul_precision", (torch.get_float32_matmul_precision(),)),
    ]
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            calls.append(("set_autocast_enabled", (device, True)))
            calls.append(("set_autocast_dtype", (device, torch.get_autocast_dtype(device))))
            calls.append(("set_autocast_cache_enabled", (False,)))  # cached casts would miss every update
    return calls
