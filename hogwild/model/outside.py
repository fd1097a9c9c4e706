"""The tensors and numbers that the user's functions keep beside the model, such as an average of its weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from types import CellType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from hogwild.jit.check.snapshot import Snapshot, is_same
from hogwild.model.attributes import parts_of
from hogwild.model.encoding import Encoded, Encoder, decode
from hogwild.runtime import memory
from hogwild.runtime.internals import has_values
from hogwild.runtime.serialization import functions, reachable, usercode
from hogwild.runtime.serialization.reachable import Node

_LONGEST = 1000  # a longer container holds samples
_SCALARS = (bool, int, float, str)
Address = tuple[str, int | str]
"""The way from a function to a container, which is the same in every process, and a key in that container."""
OutsideChanges = dict[Address, Encoded]


@dataclass(frozen=True)
class Variable:
    """A place that holds a value: an entry of a dict or list, a global, or a closure's cell."""

    holder: Any
    key: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.holder, CellType):
            return next(iter(functions.cell_contents(self.holder)), None)
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key)
        return self.holder[self.key] if self.key < len(self.holder) else None

    def set(self, value: Any) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, dict) or (isinstance(self.holder, list) and self.key < len(self.holder)):
            self.holder[self.key] = value


class OutsideTensors:
    """Compares them with what they were when this was built. Arrays and text count too."""

    def __init__(self, roots: Mapping[str, Any], model: nn.Module) -> None:
        """`roots` are the user's functions, by the names of their arguments."""
        self._roots = roots
        self._parts = parts_of(model)
        self._changed: set[Address] = set()
        self._initial = {address: variable.get() for address, variable in self._variables().items()}
        self._contents = {
            address: Snapshot([Node(value, None, "")])
            for address, value in self._initial.items()
            if not (has_values(value) and value.is_cpu and memory.is_shared(value.untyped_storage()))
        }

    def changed(self) -> dict[Address, Variable]:
        variables = self._variables()
        for address in variables.keys() - self._changed:
            if self._differs(address, variables[address].get()):
                self._changed.add(address)
        return {address: variable for address, variable in variables.items() if address in self._changed}

    def changed_tensors(self) -> list[str]:
        return [variable.name for variable in self.changed().values() if type(variable.get()) not in _SCALARS]

    def encode_changes(self) -> OutsideChanges:
        encoder = Encoder({id(value) for value in self._initial.values()}, self._parts)
        return {address: encoder.encode(variable.get()) for address, variable in self.changed().items()}

    def load_changes(self, changes: OutsideChanges) -> None:
        _set(self._roots, self._parts, changes)
        self._changed.update(changes)

    def _differs(self, address: Address, value: Any) -> bool:
        if address not in self._initial:
            return not isinstance(address[1], int)  # a list that grows is a log or a replay buffer
        if not is_same(value, self._initial[address]):
            return True
        return address in self._contents and self._contents[address].changed() is not None

    def _variables(self) -> dict[Address, Variable]:
        found: dict[Address, Variable] = {}
        for node in _holders(self._roots, self._parts):
            for key, value in _entries(node.value):
                is_watched = isinstance(value, Tensor | np.ndarray) or type(value) in _SCALARS
                if is_watched and id(value) not in self._parts and type(key) in (int, str):
                    found.setdefault((node.path, key), _variable(node, key))
        return found


def set_outside_tensors(roots: Mapping[str, Any], model: nn.Module, changes: OutsideChanges) -> None:
    if changes:
        _set(roots, parts_of(model), changes)


def _set(roots: Mapping[str, Any], parts: Mapping[int, object], changes: OutsideChanges) -> None:
    holders: dict[str, Node] = {}
    for node in _holders(roots, parts) if changes else ():
        holders.setdefault(node.path, node)
    for (path, key), encoded in changes.items():
        if path in holders:
            variable = _variable(holders[path], key)
            variable.set(decode(encoded, variable.get()))


def _holders(roots: Mapping[str, Any], parts: Mapping[int, object]) -> Iterator[Node]:
    for node in reachable.walk(roots, _LONGEST, skip=lambda value: id(value) in parts):
        if isinstance(node.value, dict | list | tuple | CellType | FunctionType) and not node.is_hogwilds:
            yield node


def _entries(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, FunctionType):
        return list(usercode.named_globals(holder).items())
    entries = enumerate(holder) if isinstance(holder, list | tuple) else reachable.contents(holder)
    return list(islice(entries, _LONGEST))


def _variable(node: Node, key: int | str) -> Variable:
    holder = node.value.__globals__ if isinstance(node.value, FunctionType) else node.value
    return Variable(holder, key, Node(None, node, key).name)
