"""All that a step can change outside shared memory, saved so that it can be compared and put back."""

import array
import ctypes
import inspect
import mmap
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from numbers import Number
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hogwild.jit.check.snapshot import checksum, is_same
from hogwild.runtime import internals, memory, randomness
from hogwild.runtime.internals import has_values
from hogwild.runtime.serialization import functions, reachable, usercode
from hogwild.runtime.serialization.reachable import Node

_LONGEST = 1000  # a longer container holds samples
_MOST_OBJECTS = 100_000
_LARGEST_COPY = 1 << 18
_SEQUENCES = (list, deque, bytearray, array.array)
_FOREIGN_MEMORY = (np.memmap, mmap.mmap, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__)
_ABSENT = object()


class _Checksum(NamedTuple):
    """In place of the values of a large tensor or array."""

    checksum: int
    writes: int


class Snapshot:
    def __init__(self, roots: Mapping[str, Any], shared: Collection[int], copied: Collection[int] = ()) -> None:
        """Both hold ids: of the model's own tensors, and of the large tensors and arrays that must be copied too."""
        self._copied = copied
        self._saved: list[tuple[Node, Any]] = []
        self.generators: list[randomness.Generator] = []
        self.shared_tensors: list[Tensor] = []
        self.iterators: list[str] = []
        self.foreign_memory: list[str] = []
        """The names of what cannot be put back, like `iterators`."""

        def skip(value: Any) -> bool:
            if randomness.is_own_generator(value):
                self.generators.append(value)
            is_no_state = isinstance(value, randomness.Generator | torch.optim.Optimizer)
            return id(value) in shared or is_no_state or internals.belongs_to_compiler(value)

        for node in islice(reachable.walk(roots, _LONGEST, skip), _MOST_OBJECTS):
            if not node.is_hogwilds:
                self._add(node)

    def changed(self) -> list[Node]:
        """What differs now."""
        found = []
        for node, saved in self._saved:
            found += _differences(node, saved, self._read(node.value, copy=False), _is_unchanged)
        return found

    def differences(self, other: "Snapshot") -> list[Node]:
        """By value, since each of two trials makes objects of its own. Only the nearest one is sure."""
        for (node, saved), (_, others) in zip(self._saved, other._saved, strict=False):
            found = _differences(node, saved, others, _is_alike)
            if found:
                return found
        return []

    def lacks_values_of(self, node: Node) -> bool:
        return any(saved_node is node and isinstance(saved, _Checksum) for saved_node, saved in self._saved)

    def restore(self) -> None:
        for node, saved in self._saved:
            if not isinstance(saved, _Checksum):
                if _differences(node, saved, self._read(node.value, copy=False), _is_unchanged):
                    _write(node.value, saved)

    def _add(self, node: Node) -> None:
        value = node.value
        if isinstance(value, Iterator):
            self.iterators.append(node.name)
        elif isinstance(value, _FOREIGN_MEMORY):  # type: ignore[arg-type]
            self.foreign_memory += [node.name] if getattr(value, "mode", None) != "r" else []
        elif has_values(value) and memory.is_shared(value.untyped_storage()):
            self.shared_tensors.append(value)
        elif (saved := self._read(value, copy=True)) is not None:
            self._saved.append((node, saved))

    def _read(self, value: Any, copy: bool) -> Any:
        """None for what cannot change."""
        if has_values(value) or isinstance(value, np.ndarray):
            if value.nbytes > _LARGEST_COPY and id(value) not in self._copied:
                return _Checksum(checksum(value), internals.write_count(value) if isinstance(value, Tensor) else 0)
            if isinstance(value, Tensor):
                return value.detach().clone() if copy else value.detach()
            return value.copy() if copy else value
        if isinstance(value, dict):
            return dict(dict.items(value))
        if isinstance(value, _SEQUENCES):
            return list(value)
        if isinstance(value, set):
            return set(value)
        if isinstance(value, tuple):
            return tuple(value) if copy and len(value) <= _LONGEST else None
        if isinstance(value, CellType):
            return list(functions.cell_contents(value))
        if isinstance(value, FunctionType):
            return {name: namespace[key] for name, (namespace, key) in _globals_of(value).items()}
        if isinstance(value, type):
            return usercode.class_attributes(value)
        return {name: getattr(value, name, _ABSENT) for name in _slots_of(type(value))} or None


def _globals_of(function: FunctionType) -> dict[str, tuple[dict, str]]:
    found = {name: (function.__globals__, name) for name in usercode.named_globals(function)}
    return found | {
        f"{owner.__name__}.{key}": (vars(owner), key) for owner, key in usercode.module_attributes(function)
    }


def _slots_of(kind: type) -> list[str]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for base in bases for name, member in vars(base).items() if inspect.ismemberdescriptor(member)]


def _is_unchanged(old: object, new: object) -> bool:
    return is_same(old, new) or (isinstance(old, Number) and type(old) is type(new) and bool(old == new))


def _is_alike(first: object, second: object) -> bool:
    """What the two hold is compared later, as nodes of their own."""
    if type(first) is not type(second):
        return False
    is_value = type(first) in reachable.PLAIN_TYPES or isinstance(first, Number | np.generic)
    return not is_value or bool(first == second) or (first != first and second != second)


def _differences(node: Node, old: Any, new: Any, is_equal: Any) -> list[Node]:
    if new is None:
        return []
    if type(old) is not type(new):
        return [node]
    if isinstance(old, dict):
        keys = [key for key in old | new if not is_equal(old.get(key, _ABSENT), new.get(key, _ABSENT))]
        return [Node(None, node, key) for key in keys[:_LONGEST]]
    if isinstance(old, Tensor):
        is_equal_in_form = old.shape == new.shape and old.dtype == new.dtype
        same = is_equal_in_form and (torch.equal(old, new) or bool(((old == new) | (old.isnan() & new.isnan())).all()))
    elif isinstance(old, np.ndarray):
        same = old.shape == new.shape and old.tobytes() == new.tobytes()
    elif isinstance(old, _Checksum):
        same = old.checksum == new.checksum and (old.writes == new.writes or is_equal is _is_alike)
    elif isinstance(old, set):
        same = old == new
    else:
        same = len(old) == len(new) and all(map(is_equal, old, new))
    return [] if same else [node]


def _write(value: Any, saved: Any) -> None:
    if isinstance(value, Tensor):
        if value.shape == saved.shape and value.dtype == saved.dtype:
            value.data.copy_(saved)
        else:
            value.data = saved.clone()
    elif isinstance(value, np.ndarray):
        value[...] = saved
    elif isinstance(value, dict):
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        base.clear(value)
        for key, item in saved.items():
            base.__setitem__(value, key, item)
    elif isinstance(value, set):
        value.clear()
        value.update(saved)
    elif isinstance(value, _SEQUENCES):
        while value:
            value.pop()
        value.extend(saved)
    elif isinstance(value, CellType):
        for content in saved:
            value.cell_contents = content
    elif isinstance(value, FunctionType):
        for name, (namespace, key) in _globals_of(value).items():
            namespace[key] = saved.get(name, namespace[key])
    else:
        _write_attributes(value, saved)


def _write_attributes(holder: Any, saved: dict[str, Any]) -> None:
    """Of a class, or of an object with slots."""
    base: Any = type if isinstance(holder, type) else object
    for name, item in saved.items():
        if item is not _ABSENT:
            base.__setattr__(holder, name, item)
