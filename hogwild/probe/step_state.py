"""Finds all that a step can change outside shared memory, and takes a snapshot of it."""

import array
import ctypes
import mmap
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from numbers import Number
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.jit.check import values
from hogwild.jit.check.slots import Slot, slot_names
from hogwild.jit.check.snapshot import AnyName, Snapshot
from hogwild.runtime import internals, memory, randomness
from hogwild.runtime.internals import has_values
from hogwild.runtime.serialization import functions, reachable, usercode
from hogwild.runtime.serialization.reachable import Node

_LONGEST = 1000  # a longer container holds samples
_MOST_OBJECTS = 100_000
_FOREIGN_MEMORY = (np.memmap, mmap.mmap, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__)


class StepState:
    def __init__(self, roots: Mapping[str, Any], shared: Collection[int], copied: Collection[int] = ()) -> None:
        """Both hold ids: of the model's own tensors, and of the large tensors and arrays that must be copied too."""
        self.snapshot = Snapshot()
        self.uncopied: set[int] = set()
        """The ids of the other large ones. Their changes are seen, but cannot be taken back."""
        self.generators: list[randomness.Generator] = []
        self.shared_tensors: list[Tensor] = []
        self.iterators: list[str] = []
        self.foreign_memory: list[str] = []
        """The names of what cannot be put back, like `iterators`."""
        self._copied = copied

        def skip(value: Any) -> bool:
            if randomness.is_own_generator(value):
                self.generators.append(value)
            is_no_state = isinstance(value, randomness.Generator | torch.optim.Optimizer)
            return id(value) in shared or is_no_state or internals.belongs_to_compiler(value)

        for node in islice(reachable.walk(roots, _LONGEST, skip), _MOST_OBJECTS):
            if not node.is_hogwilds:
                self._add(node)

    def _add(self, node: Node) -> None:
        value = node.value
        if isinstance(value, Iterator):
            self.iterators.append(node.name)
        elif isinstance(value, _FOREIGN_MEMORY):  # type: ignore[arg-type]
            self.foreign_memory += [node.name] if getattr(value, "mode", None) != "r" else []
        elif has_values(value) and memory.is_shared(value.untyped_storage()):
            self.shared_tensors.append(value)
        elif _is_array(value):
            if getattr(value, "nbytes", 0) <= values.COPIED_BYTES or id(value) in self._copied:
                self.snapshot.add_copy(node)
            else:
                self.uncopied.add(id(value))
                self.snapshot.add(node)
        else:
            self._add_holder(node)

    def _add_holder(self, node: Node) -> None:
        value = node.value
        if isinstance(value, FunctionType):
            is_users = usercode.is_users_file(value.__code__.co_filename)
            slots = [Slot(value.__globals__, name, node) for name in functions.global_names(value.__code__) if is_users]
            slots += [
                Slot(vars(module), key, Node(module, node, module.__name__))
                for module, key in usercode.module_attributes(value)
            ]
        elif isinstance(value, type):
            slots = [Slot(value, name, node) for name in usercode.class_attributes(value)]
            if usercode.is_users_class(value):
                self.snapshot.add_keys(node, AnyName())
        else:
            kind: Any = type(value)
            slots = [Slot(value, name, node) for name in slot_names(kind)]
            if not slots or isinstance(value, dict | list | set | deque):
                self.snapshot.add(node)
        for slot in slots:
            self.snapshot.add_slot(slot)


def is_alike(first: Any, second: Any, shared: Collection[int]) -> bool:
    """By value, since each of two trials makes objects of its own. The `shared` tensors are compared elsewhere."""
    pending = [(first, second)]
    seen = {}
    while pending:
        one, other = pending.pop()
        if one is other or (id(one), id(other)) in seen or id(other) in shared:
            continue
        seen[id(one), id(other)] = one, other  # held, so that no new object takes their ids
        if type(one) is not type(other):
            return False
        if _is_array(one) and _is_array(other):
            if values.copy_of(one) != values.copy_of(other):
                return False
        elif type(one) in reachable.PLAIN_TYPES or isinstance(one, Number | np.generic | set | frozenset):
            if one != other and (one == one or other == other):
                return False
        else:
            parts, other_parts = (list(islice(reachable.contents(holder), _LONGEST)) for holder in (one, other))
            if len(parts) != len(other_parts):
                return False
            for (key, part), (other_key, other_part) in zip(parts, other_parts, strict=True):
                pending += [(key, other_key), (part, other_part)]
    return True


def _is_array(value: Any) -> bool:
    return (has_values(value) and not value.is_quantized) or isinstance(value, np.ndarray | bytearray | array.array)
