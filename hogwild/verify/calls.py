"""Watches every call that a step makes, for effects that land outside the objects which the step holds."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import Tensor

from hogwild.model.fingerprint import Fingerprint
from hogwild.runtime.process.imports import collector_paused
from hogwild.runtime.serialization import functions, reachable
from hogwild.runtime.serialization.reachable import Node
from hogwild.verify.refusal import users_line

_TRUSTED_PACKAGES = ("torch", "hogwild", "numpy", "contextlib", "enum", "typing", "abc", "logging", "warnings", "re")
# Functions in C that compute, and leave nothing but changes to Python's objects, which a fingerprint sees.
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
_READS = ("getpid", "getppid", "stat", "lstat", "fspath", "getcwd", "urandom", "cpu_count")
_OUTPUTS = ("print", "open", "input", "tofile", "dump")
_VALUE_READS = ("tolist", "numpy", "data_ptr", "_to_dlpack", "apply_", "map_")
_LONGEST = 10_000
_ABSENT = object()
Global = tuple[dict[str, Any], str, object]
"""A module's namespace, a name, and the value that it had."""


class CallWatch:
    def __init__(self, known: set[int]) -> None:
        """`known` are the ids of the objects that are watched already."""
        self._known = known
        self._trusted: dict[CodeType, bool] = {}
        self._fingerprints: list[Fingerprint] = []
        self.outside_call: str | None = None
        """A call whose effect may lie outside Python's objects, such as a write to a file."""
        self.globals: list[Global] = []
        """Those that the code which ran has named."""
        self.nodes: list[Node] = []
        """What they hold."""
        self.needs_python: str | None = None
        """Why the step's Python has to run each time, though running it twice would do no harm."""

    @contextmanager
    def active(self) -> Iterator[None]:
        if sys.getprofile() is not None:  # a profiler's own hook could not be put back
            self.outside_call = "a profiler is running, so the step cannot be watched"
            yield
            return
        with collector_paused():  # the finalizers of old garbage would count as calls of the step
            sys.setprofile(self._watch)
            try:
                yield
            finally:
                sys.setprofile(None)

    def side_effect(self) -> str | None:
        changed = [name for namespace, name, old in self.globals if namespace.get(name, _ABSENT) is not old]
        changed += filter(None, (fingerprint.changed() for fingerprint in self._fingerprints))
        return self.outside_call or (f"a step changes `{changed[0]}`" if changed else None)

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_code not in self._trusted:
            self._note_code(frame)
        elif event == "c_call":
            self._note_c_call(frame, function)

    def _note_code(self, frame: FrameType) -> None:
        code = frame.f_code
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        self._trusted[code] = package in _TRUSTED_PACKAGES
        if self._trusted[code]:
            return
        named = [(frame.f_globals, name) for name in functions.global_names(code)]
        for namespace, name in named:  # it grows, by what is read as `module.name`
            value = namespace.get(name)
            if type(value) is ModuleType and value.__name__.partition(".")[0] not in (*_TRUSTED_PACKAGES, "sys"):
                if not any(known is vars(value) for known, _ in named):
                    named += [(vars(value), attribute) for attribute in code.co_names if attribute in vars(value)]
        self.globals += [(namespace, name, namespace.get(name, _ABSENT)) for namespace, name in named]
        roots = {name: namespace.get(name) for namespace, name in named}
        nodes = list(reachable.walk(roots, _LONGEST, skip=lambda value: id(value) in self._known))
        self._known.update(id(node.value) for node in nodes)
        self.nodes += nodes
        self._fingerprints.append(Fingerprint(nodes))

    def _note_c_call(self, frame: FrameType, function: Any) -> None:
        owner = function.__self__
        name = function.__name__
        if isinstance(owner, Tensor):
            if name in _VALUE_READS and not str(frame.f_globals.get("__name__")).startswith("hogwild."):
                self.needs_python = f"the step needs a tensor's values in Python{users_line(frame)}"
            return
        module = _module_of(function)
        if module in _CLOCKS or (module == "posix" and name in _READS):
            if not self._trusted.get(frame.f_code, True):
                self.needs_python = f"a step calls {name}(){users_line(frame)}"
        elif (
            name in _OUTPUTS
            or module in _FILES
            or not (module in _PURE_MODULES or self._trusted.get(frame.f_code, True))
        ):
            self.outside_call = self.outside_call or f"a step calls {name}(){users_line(frame)}"


def _module_of(function: Any) -> str:
    owner = function.__self__
    if owner is None or isinstance(owner, ModuleType):
        module = function.__module__ or "builtins"
    else:  # a method belongs to the class that defines it, which for a user's subclass of dict is dict
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        module = next((own.__module__ for own in classes if function.__name__ in vars(own)), "builtins")
    return module.partition(".")[0].lstrip("_")
