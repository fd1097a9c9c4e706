"""Walks through all that an object holds, and through the globals that the user's code in it names."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hogwild.runtime.serialization import functions, usercode

PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device})
_OPAQUE = (Tensor, np.ndarray, np.generic, ModuleType, CodeType, FrameType, logging.Logger, Iterator)
_PLAIN_HOLDERS = (dict, list, tuple, set, deque, CellType)
_UNNAMED = ("", "_modules", "_parameters", "_buffers")


class Node(NamedTuple):
    value: Any
    parent: "Node | None"
    key: object

    @property
    def name(self) -> str:
        """The way to it, such as `model.config.scale`."""
        keys: list[str] = []
        node = self
        while node.parent is not None:
            keys = [str(node.key), *keys]
            node = node.parent
        return ".".join([str(node.key), *(key for key in keys if key not in _UNNAMED)])

    @property
    def path(self) -> str:
        """As `name`, but with every step, so that an object and its tables have different ones."""
        keys = []
        node: Node | None = self
        while node is not None:
            keys.append(str(node.key))
            node = node.parent
        return "/".join(reversed(keys))

    @property
    def is_hogwilds(self) -> bool:
        """Whether this package holds it for its own ends, as `@batched` does its records."""
        node: Node | None = self
        while node is not None and (type(node.value) in _PLAIN_HOLDERS or isinstance(node.value, Iterator)):
            node = node.parent
        if node is None:
            return False
        is_function = isinstance(node.value, FunctionType)
        module = node.value.__globals__.get("__name__") if is_function else type(node.value).__module__
        return str(module).startswith("hogwild.")


def walk(
    roots: Mapping[str, Any], longest: int | None = None, skip: Callable[[Any], bool] | None = None
) -> Iterator[Node]:
    """Each object once, nearest first, but no plain value. Of a container, at most `longest` items are followed."""
    pending = deque(Node(value, None, name) for name, value in roots.items())
    seen: dict[int, object] = {}
    while pending:
        node = pending.popleft()
        if type(node.value) in PLAIN_TYPES or id(node.value) in seen or (skip and skip(node.value)):
            continue
        seen[id(node.value)] = node.value  # held, so that no new object takes its id
        yield node
        held = islice(contents(node.value), longest)
        pending.extend(Node(value, node, key) for key, value in held if type(value) not in PLAIN_TYPES)


def is_code(value: object) -> bool:
    return isinstance(value, type | FunctionType | MethodType | BuiltinFunctionType)


def contents(obj: Any) -> Iterable[tuple[object, Any]]:
    """The key and value of each thing that an object holds directly."""
    if isinstance(obj, dict):
        return [*dict.items(obj), *_instance_contents(obj)] if usercode.is_users_class(type(obj)) else dict.items(obj)
    if type(obj) in (list, tuple, set, frozenset, deque):
        return enumerate(obj)
    if isinstance(obj, FunctionType):
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        named = [(key, vars(owner)[key]) for owner, key in usercode.module_attributes(obj)]
        defaults = [("", obj.__defaults__), ("", obj.__kwdefaults__), ("", vars(obj))]
        return [*cells, *usercode.named_globals(obj).items(), *named, *defaults]
    if isinstance(obj, CellType):
        return [("", value) for value in functions.cell_contents(obj)]
    if isinstance(obj, type):
        return [*usercode.class_attributes(obj).items(), *(("", base) for base in obj.__bases__)]
    if isinstance(obj, MethodType | BuiltinFunctionType):
        return [("", obj.__self__), ("", getattr(obj, "__func__", None))]
    if isinstance(obj, functions.CachedFunction):  # filling its cache changes no result, but changing one of them does
        held = [entry for part in gc.get_referents(obj) for entry in (part.values() if type(part) is dict else [part])]
        return [("", obj.__wrapped__), *(("", entry) for entry in held if not is_code(entry))]
    return () if isinstance(obj, _OPAQUE) else _instance_contents(obj)


def _instance_contents(obj: object) -> list[tuple[object, Any]]:
    attributes = getattr(obj, "__dict__", None) if type(obj).__dictoffset__ else None
    # The collector also knows what lies in slots, and inside objects such as a `functools.partial`.
    held = gc.get_referents(obj)
    if attributes is None:
        return [("", part) for part in held]
    inlined = set(map(id, attributes.values()))  # since Python 3.13 it lists these in place of their dict
    return [("", attributes), *(("", part) for part in held if part is not attributes and id(part) not in inlined)]
