"""Notices changes to all that a model or a function holds, however deep."""

import itertools
import operator
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.runtime import internals, randomness
from hogwild.runtime.serialization import reachable
from hogwild.runtime.serialization.reachable import Node

_CHECKED_BYTES = 1 << 18
_SUMMED_BYTES = 1 << 28
_CHANGEABLE = (dict, list, set, deque, CellType, FunctionType, type)


class Fingerprint:
    def __init__(self, nodes: Iterable[Node], watch_values: Callable[[Tensor], bool] = lambda _: True) -> None:
        """Of a tensor for which `watch_values` is false, only the place, size and need for a gradient count."""
        self._dicts: list[Node] = []
        self._others: list[tuple[Node, Callable[[Any], list], list]] = []
        for node in nodes:
            if isinstance(node.value, dict):
                self._dicts.append(node)
            elif read := _reader(node.value, watch_values):
                self._others.append((node, read, read(node.value)))
        self._tables = [node.value for node in self._dicts]
        self._copies = [dict(dict.items(table)) for table in self._tables]
        self._values = self._current_values()  # held, so that no new object can take an old one's identity

    def changed(self) -> str | None:
        """The name of something that has changed."""
        if not _identical(self._values, self._current_values()):
            for node, old in zip(self._dicts, self._copies, strict=True):
                new = dict(dict.items(node.value))
                keys = [key for key in old | new if not is_same(old.get(key, self), new.get(key, self))]
                if keys:
                    return Node(None, node, keys[0]).name
        for node, read, old_values in self._others:
            values = read(node.value)
            if not _identical(old_values, values):
                if len(values) != len(old_values):
                    return node.name
                places = [
                    place for place, pair in enumerate(zip(old_values, values, strict=True)) if not is_same(*pair)
                ]
                if places:
                    is_code = isinstance(node.value, FunctionType | type)
                    return (
                        Node(None, node, [*reachable.contents(node.value)][places[0]][0]).name if is_code else node.name
                    )
        return None

    def _current_values(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))


def has_values(value: object) -> bool:
    """Whether it is a tensor with plain memory of its own."""
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value) or internals.is_wrapper_subclass(value):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested)


def checksum(values: Tensor | np.ndarray) -> int:
    """Of all bytes of a small tensor or array, and of evenly spread ones of a large one."""
    if isinstance(values, Tensor):
        storage = values.untyped_storage()
        content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return zlib.crc32(content[:: _stride(len(content))].cpu().numpy().tobytes())
    spread = zlib.crc32(values.flat[:: _stride(values.nbytes)].tobytes())
    is_numbers = values.dtype.kind in "biuf" and values.itemsize <= 8
    if is_numbers and values.flags.writeable and _CHECKED_BYTES < values.nbytes <= _SUMMED_BYTES:
        # Unlike a tensor, an array counts no writes, and a step may change only a few of its entries.
        return spread + int(values.view(f"u{values.itemsize}").sum())
    return spread


def _stride(size: int) -> int:
    return 1 if size <= _CHECKED_BYTES else size // 4096 | 1


def _reader(value: object, watch_values: Callable[[Tensor], bool]) -> Callable[[Any], list] | None:
    """What to compare of an object, if it can change."""
    if isinstance(value, Tensor) and has_values(value):
        # The count of writes misses those made through `.data`, and the checksum those to a part of a large tensor.
        watched = watch_values(value)
        return lambda tensor: [
            (
                tensor.data_ptr(),
                tensor.requires_grad,
                tensor.numel(),
                watched and (internals.write_count(tensor), checksum(tensor)),
            )
        ]
    if isinstance(value, np.ndarray):
        return lambda array: [checksum(array)]
    if randomness.is_own_generator(value):
        return lambda generator: [
            checksum(state) if isinstance(state := randomness.state_of(generator), Tensor) else state
        ]
    if isinstance(value, _CHANGEABLE) or hasattr(type(value), "__slots__") and not isinstance(value, tuple):
        return lambda container: [content for _, content in reachable.contents(container)]
    return None


def _identical(first: list, second: list) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def is_same(first: object, second: object) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple and isinstance(second, tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return type(first) in reachable.PLAIN_TYPES and first == second
