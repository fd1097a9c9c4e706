"""Tells whether anything that a step's Python can read has changed, in a few microseconds."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from operator import is_
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.model.fingerprint import has_values, is_same
from hogwild.runtime import internals
from hogwild.runtime.serialization import functions, reachable, usercode
from hogwild.runtime.serialization.reachable import Node
from hogwild.verify.calls import Global
from hogwild.verify.refusal import Refusal

_LARGEST_ARRAY_BYTES = 1 << 18


class Guards:
    """A tensor's values need no guard, since a recording reads them where they lie."""

    def __init__(self, nodes: Iterable[Node], named_globals: Sequence[Global]) -> None:
        self._globals = [(namespace, name, namespace.get(name)) for namespace, name, _ in named_globals]
        self._tables: list[Node] = []
        self._tensors: list[Node] = []
        self._others: list[tuple[Node, Callable[[], list]]] = []
        for node in nodes:
            if isinstance(node.value, dict):
                self._tables.append(node)
            elif has_values(node.value):
                self._tensors.append(node)
            else:
                reader = _reader_of(node)
                self._others += [(node, reader)] if reader else []
        self._live = [dict.values(node.value) for node in self._tables]
        self._copies = [dict(dict.items(node.value)) for node in self._tables]
        self._lengths = list(map(len, self._live))
        self._values = list(chain.from_iterable(self._live))
        self._tensor_states = [_state_of(node.value) for node in self._tensors]
        self._other_values = [read() for _, read in self._others]
        self._settings = _torchs_settings()

    def change(self) -> str | None:
        if not (
            _identical(self._values, chain.from_iterable(self._live)) and self._lengths == list(map(len, self._live))
        ):
            name = self._changed_entry()
            if name:
                return f"`{name}`"
            self._values = list(chain.from_iterable(self._live))  # equal numbers, but other objects
        for namespace, name, old in self._globals:
            if namespace.get(name) is not old and not is_same(namespace.get(name), old):
                return f"`{name}`"
        for node, state in zip(self._tensors, self._tensor_states, strict=True):
            if _state_of(node.value) != state:
                return f"`{node.name}`"
        for (node, read), old_values in zip(self._others, self._other_values, strict=True):
            values = read()
            if len(values) != len(old_values) or not (
                _identical(values, old_values) or all(map(is_same, values, old_values))
            ):
                return f"`{node.name}`"
        return None if self._settings == _torchs_settings() else "one of torch's global settings"

    def _changed_entry(self) -> str | None:
        for node, old in zip(self._tables, self._copies, strict=True):
            new = dict(dict.items(node.value))
            for key in old | new:
                if not is_same(old.get(key, self), new.get(key, self)):
                    return Node(None, node, key).name
            if not all(map(is_same, old, new)):  # their order
                return node.name
        return None


def _identical(first: Iterable, second: Iterable) -> bool:
    return all(map(is_, first, second))


def _state_of(tensor: Tensor) -> tuple:
    before, after = internals.tensor_hooks(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.requires_grad, before and tuple(before), after and tuple(after)


def _reader_of(node: Node) -> Callable[[], list] | None:
    """What can change about an object, besides its dict."""
    value: Any = node.value
    if isinstance(value, list | set | deque):
        return partial(list, value)
    if isinstance(value, CellType):
        return lambda: list(functions.cell_contents(value))
    if isinstance(value, FunctionType):
        if usercode.is_users_file(value.__code__.co_filename):
            return lambda: [value.__code__, value.__defaults__]
        return None
    if isinstance(value, type):
        return partial(list, vars(value).values()) if usercode.is_users_class(value) else None
    if isinstance(value, np.ndarray | bytearray):
        if isinstance(value, np.ndarray) and value.nbytes > _LARGEST_ARRAY_BYTES:
            if value.flags.writeable:
                raise Refusal(
                    f"the step holds the large array `{node.name}`, whose changes cannot be seen. Make it a tensor"
                )
            return None
        return lambda: [np.asarray(value).tobytes()]
    if getattr(type(value), "__slots__", None) and not isinstance(value, tuple):
        return lambda: [content for _, content in reachable.contents(value)]
    return None


def _torchs_settings() -> tuple:
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return autocast, torch.get_default_dtype(), torch.is_anomaly_enabled(), torch.is_grad_enabled()
