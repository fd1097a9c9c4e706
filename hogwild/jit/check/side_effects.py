"""Watches every call that a step makes, for effects that land outside the objects which the step holds."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from hogwild.jit.refusal import Refusal
from hogwild.runtime import dispatch
from hogwild.runtime.process.imports import collector_paused

_TRUSTED_PACKAGES = frozenset({"torch", "hogwild", "numpy", *sys.stdlib_module_names})
"""Their globals are caches and settings that decide nothing about a step, apart from those that are watched by name."""
# Functions in C that compute, and leave nothing but changes to Python's objects, which a snapshot sees.
_PURE_MODULES = frozenset(
    [
        "builtins",
        "torch",
        "numpy",
        "math",
        "cmath",
        "operator",
        "functools",
        "itertools",
        "collections",
        "abc",
        "warnings",
        "contextvars",
        "weakref",
        "re",
        "sre",
        "sys",
        "thread",
        "random",
        "bisect",
        "heapq",
        "struct",
        "zlib",
        "string",
        "typing",
        "types",
        "hashlib",
        "gc",
    ]
)
_CLOCKS = ("time", "datetime")
_FILES = ("io", "posix", "socket")
_READS = ("getpid", "getppid", "stat", "lstat", "getcwd", "urandom", "cpu_count")
_OUTPUTS = ("print", "open", "input", "tofile", "dump")
_VALUE_READS = ("tolist", "numpy", "data_ptr", "_to_dlpack", "apply_", "map_")
_SEEDING = ("manual_seed", "seed", "set_state")
_IMPORT = "_find_and_load"
_QUIET_PACKAGES = ("torch", "hogwild", "numpy", "contextlib", "enum", "typing", "abc", "logging", "warnings", "re")
"""What they call in C has no effect of its own, unless it is output."""


def is_trusted(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _TRUSTED_PACKAGES


class CallWatch:
    def __init__(self, on_code: Callable[[FrameType], bool], on_call: Callable[[str, bool], None]) -> None:
        """`on_code` is told of code before it first runs, and again each time if it returns True.

        `on_call` gets a call's description, and whether it has an effect or only reads, before it is made.
        """
        self._on_code = on_code
        self._on_call = on_call
        self._seen: dict[int, CodeType] = {}
        self._ours: set[int] = set()
        self._modules: dict[tuple, str] = {}
        self._importing: FrameType | None = None
        self._module_count = 0
        self.has_imported = False
        self.reads_values = False
        """Whether the code has asked for a tensor's values in a way that runs no kernel."""
        self.sets_generator = False

    @contextmanager
    def active(self) -> Iterator[None]:
        if sys.getprofile() is not None:  # a profiler's own hook could not be put back
            raise Refusal("a profiler is running, so the step cannot be watched", final=False)
        with collector_paused():  # the finalizers of old garbage would count as calls of the step
            sys.setprofile(self._watch)
            try:
                yield
            finally:
                sys.setprofile(None)

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        if self._importing:  # a first call may import a module, which is no effect of the step
            if event == "return" and frame is self._importing:
                self._importing = None
                self.has_imported |= len(sys.modules) > self._module_count  # one that fails comes at each call
        elif event == "call":
            code = frame.f_code
            if id(code) in self._seen:
                return
            if code.co_name == _IMPORT:
                self._importing = frame
                self._module_count = len(sys.modules)
            elif not self._on_code(frame):
                self._seen[id(code)] = code
        elif event == "c_call" and id(frame.f_code) not in self._ours:
            self._note_c_call(frame, function)

    def _note_c_call(self, frame: FrameType, function: Any) -> None:
        caller = str(frame.f_globals.get("__name__"))
        if caller.startswith(("hogwild.jit.", "hogwild.runtime.", dispatch.MODULE_OF_MODES)):
            self._ours.add(id(frame.f_code))
            return
        owner = function.__self__
        name = function.__name__
        if isinstance(owner, Tensor):
            self.reads_values |= name in _VALUE_READS and not caller.startswith("hogwild.")
            return
        if isinstance(owner, torch.Generator):
            self.sets_generator |= name in _SEEDING
            return
        key = type(owner), owner if isinstance(owner, ModuleType | type) else None, name
        if key not in self._modules:
            self._modules[key] = _module_of(function)
        module = self._modules[key] if owner is not None else _module_of(function)
        if module == "posix" and (name == "fspath" or name.startswith("_path_")):  # they only work on text
            return
        is_quiet = caller.partition(".")[0] in _QUIET_PACKAGES
        if module in _CLOCKS or (module == "posix" and name in _READS):
            if not is_quiet:
                self._on_call(f"a step calls {name}()", False)
        elif name in _OUTPUTS or module in _FILES or not (module in _PURE_MODULES or is_quiet):
            self._on_call(f"a step calls {name}()", True)


def _module_of(function: Any) -> str:
    owner = function.__self__
    if owner is None or isinstance(owner, ModuleType):
        module = function.__module__ or "builtins"
    else:  # a method belongs to the class that defines it in C, which for a user's subclass of dict is dict
        classes = [*owner.__mro__, type] if isinstance(owner, type) else type(owner).__mro__
        definitions = ((cls, vars(cls).get(function.__name__)) for cls in classes)
        in_c = (
            cls
            for cls, found in definitions
            if found and not isinstance(found, FunctionType | classmethod | staticmethod)
        )
        module = next(in_c, object).__module__
    return module.partition(".")[0].lstrip("_")
