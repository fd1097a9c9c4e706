"""What takes the place of some of the user's values during a rehearsal. In another thread each acts as the original."""

import array
import builtins
import ctypes
import dis
import functools
import io
import mmap
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType
from typing import Any

import numpy as np

from hogwild.jit.check.values import COPIED_BYTES

LONGEST = 10_000
PYTHON_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_FOREIGN_MEMORY = (mmap.mmap, bytearray, array.array, memoryview, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_NATIVE_CALLABLES = ("cython_function_or_method", "_FuncPtr", "fused_cython_function")
_SPECIAL_METHODS = (
    "len iter next bool getitem setitem delitem contains call enter exit eq ne lt le gt ge add radd iadd sub rsub "
    "mul rmul truediv matmul array reversed repr str format hash"
)


def why_unwatchable(value: Any) -> tuple[str, str] | None:
    """What it is and the cure, if a change to it could not be seen, or not be undone."""
    if isinstance(value, np.ndarray):
        is_large = value.nbytes > COPIED_BYTES or isinstance(value, np.memmap) or value.dtype.hasobject
        return ("a large array", "make it a tensor") if is_large and value.flags.writeable else None
    if isinstance(value, list | dict | set | deque):
        return (
            (f"a {type(value).__name__} of over {LONGEST:,} items", "make it a tensor")
            if len(value) > LONGEST
            else None
        )
    if isinstance(value, io.IOBase):
        return "a file", "write outside the step"
    if isinstance(value, Iterator):
        return "an iterator", "take its items outside the step, and pass them in"
    if isinstance(value, _FOREIGN_MEMORY):  # type: ignore[arg-type]
        return "memory that torch does not manage", "make it a tensor"
    if type(value).__name__ in _NATIVE_CALLABLES and not str(getattr(value, "__module__", "")).startswith("numpy"):
        return "native code", "call it outside the step"
    return None


def is_lock(value: Any) -> bool:
    return isinstance(value, _LOCKS)


def generator_behind(value: Any) -> Any:
    """That of a function such as `np.random.beta`, if it is one."""
    is_method = callable(value) and type(value).__name__ in ("method", "builtin_function_or_method")
    owner = getattr(value, "__self__", None) if is_method else None
    return owner if isinstance(owner, PYTHON_GENERATORS) else None


def is_from_math(value: Any) -> bool:
    return type(value) is BuiltinFunctionType and value.__module__ == "math"


class Proxy:
    """Hands every use to `on_use`, with the name of the attribute, and returns what that gives."""

    def __init__(self, original: Any, on_use: Callable[[str], Any]) -> None:
        vars(self).update(_original=original, _on_use=on_use, _thread=threading.get_ident())

    def __getattr__(self, name: str) -> Any:
        if self._thread != threading.get_ident():
            return getattr(self._original, name)
        if name.startswith("__") and not hasattr(self._original, name):
            raise AttributeError(name)
        return self._on_use(name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)


def _special(name: str) -> Callable:
    def method(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        if name == "__bool__" and not hasattr(self._original, name):
            return not hasattr(self._original, "__len__") or len(self) > 0  # type: ignore[arg-type]
        return self.__getattr__(name)(*args, **kwargs)

    return method


for _name in _SPECIAL_METHODS.split():
    setattr(Proxy, f"__{_name}__", _special(f"__{_name}__"))


def in_this_thread(stand_in: Callable, original: Callable) -> Callable:
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if threading.get_ident() == thread else original)(*args, **kwargs)

    return call


def builtin_type(name: str, convert: Callable) -> type:
    """For `float` or `int`. Calling it converts in another way. In all else it is like the original."""
    original = getattr(builtins, name)
    call = in_this_thread(convert, original)

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

        def __getattr__(cls, attribute: str) -> Any:
            return getattr(original, attribute)

    return Kind(name, (), {})


@functools.lru_cache(maxsize=4096)
def globals_used_as_values(code: CodeType) -> frozenset[str]:
    """Those that it does more with than call them."""
    loads = [instruction for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    return frozenset(instruction.argval for instruction in loads if not (instruction.arg or 0) & 1)
