"""The state of the caller's process that decides what a computation gives."""

import builtins
import linecache
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from hogwild.runtime import internals
from hogwild.runtime.process import hashing, torch_flags
from hogwild.runtime.process.launcher import thread_limits
from hogwild.runtime.serialization.payload import pack


class Settings:
    """Captured in the caller, applied in a child before any of the user's code is loaded."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.hash_fingerprint = hashing.fingerprint()
        self.environment = {**os.environ, **thread_limits(threads)}
        self.folder = os.getcwd()
        self.umask = os.umask(0o077)  # it cannot be read without being set, and another thread may create a file
        os.umask(self.umask)
        self.cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self.path = list(sys.path)
        self.arguments = list(sys.argv)
        self.recursion_limit = sys.getrecursionlimit()
        self.log_level = logging.root.level
        self.numpy_errors: Any = np.geterr()
        self.torch_flags = torch_flags.capture()
        self.warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self.deterministic = torch.are_deterministic_algorithms_enabled()
        self.torch_calls = _torch_calls()
        self.warning_filters = [(*rule[:2], _names_of(rule[2]), *rule[3:]) for rule in warnings.filters]
        # A notebook's cells exist only in this cache, and tracebacks quote from it.
        self.sources = {
            name: entry for name, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None
        }
        self.global_hooks = pack(internals.global_hooks())
        self.next_hook_id = RemovableHandle.next_id

    def apply(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.folder)
        os.umask(self.umask)
        if self.cpus:
            os.sched_setaffinity(0, self.cpus)
        sys.path[:] = self.path
        sys.argv[:] = self.arguments
        sys.path_importer_cache.clear()
        tempfile.tempdir = None  # the server's own was chosen from another environment, perhaps
        sys.setrecursionlimit(self.recursion_limit)
        if self.log_level < logging.WARNING:
            logging.basicConfig(level=self.log_level)
        np.seterr(**self.numpy_errors)
        torch.set_num_threads(self.threads)
        torch_flags.apply(self.torch_flags)
        if self.deterministic:  # the call imports torch's compiler, so it is skipped where it can be
            torch.use_deterministic_algorithms(True, warn_only=self.warn_only)
        for name, arguments in self.torch_calls:
            setter: Callable = getattr(torch, name)
            setter(*arguments)
        warnings.resetwarnings()
        warnings.filters[:] = [(*rule[:2], _category(rule[2]), *rule[3:]) for rule in self.warning_filters]  # type: ignore[index]
        linecache.cache.update(self.sources)
        for name, hooks in self.global_hooks.open().items():
            internals.global_hooks()[name].update(hooks)
        # Hooks are kept by number, so one that a worker adds must not get the number of one that came with the model.
        RemovableHandle.next_id = max(RemovableHandle.next_id, self.next_hook_id)


def _names_of(category: type | tuple[type, ...]) -> frozenset[tuple[str, str]]:
    if isinstance(category, tuple):
        return frozenset().union(*map(_names_of, category))
    return vars(category).get("stands_for") or frozenset([(category.__module__, category.__name__)])


class _ByName(type):
    """Matches a category of warnings without importing its library, which a worker may never need."""

    def __subclasscheck__(cls, other: type) -> bool:
        return not _names_of(cls).isdisjoint(_names_of(other.__mro__))


def _category(names: frozenset[tuple[str, str]]) -> type:
    (module, name), *others = names
    return _ByName(name, (Warning,), {"stands_for": names}) if others or module != "builtins" else vars(builtins)[name]


def _torch_calls() -> list[tuple[str, tuple]]:
    # Torch has no getter for this one.
    flushes_denormals = (torch.tensor(1e-38, dtype=torch.float32, device="cpu") / 100).item() == 0
    calls: list[tuple[str, tuple]] = [
        ("set_default_dtype", (torch.get_default_dtype(),)),
        ("set_flush_denormal", (flushes_denormals,)),
        ("set_anomaly_enabled", (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())),
    ]
    default_device = torch.get_default_device()
    if default_device.type != "cpu":
        calls.append(("set_default_device", (default_device,)))
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            calls.append(("set_autocast_enabled", (device, True)))
            calls.append(("set_autocast_dtype", (device, torch.get_autocast_dtype(device))))
            calls.append(("set_autocast_cache_enabled", (False,)))  # cached casts would miss every update
    return calls
