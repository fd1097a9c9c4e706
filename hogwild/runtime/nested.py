"""The one walker of nested values: batches, arguments and results."""

import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

TENSOR = "tensor"
NUMBER = "number"
OBJECT = "object"
_OPENED = "opened"
_SEEN = "seen"
_WEAK = "weak"
PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
NUMBER_TYPES = frozenset({int, float, np.float64, np.float32, np.int64, np.int32})
MOST_PARTS = 1024
_MOST_OPENED = 64
_CONSTANTS = (type, Enum, torch.dtype, torch.device, torch.Size, range, complex, np.bool_)
_CONTAINERS = (tuple, list, Mapping)
_STATE = (Tensor, torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_HEAP_TYPE = 1 << 9
_NONE: Iterator = iter(())
Form = str | tuple
"""TENSOR, NUMBER, OBJECT with an id, or a type with a plain value or with the forms of its parts."""


def leaves(value: Any) -> list[Any]:
    """What lies inside its tuples, lists and dicts."""
    return instances(value, object)


def instances(value: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """The leaves of this kind."""
    found = []
    pending = [iter(value if type(value) is tuple else [value])]
    while pending:
        for part in pending[-1]:
            container = _container_kind(type(part))  # type: ignore[arg-type]
            if container is None:
                if isinstance(part, kind):
                    found.append(part)
            elif part:
                pending.append(iter(part.values() if container is Mapping else part))
                break
        else:
            pending.pop()
    return found


@functools.lru_cache(maxsize=1024)
def _container_kind(kind: type) -> type | None:
    """Kept, since asking an abstract class takes longer than the rest of a walk."""
    return next((container for container in _CONTAINERS if issubclass(kind, container)), None)


def substitute(value: Any, kind: type | tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """A copy of its plain tuples, lists and dicts, with each leaf of this kind replaced."""
    container = type(value)
    if container is list or container is tuple:
        return container([substitute(part, kind, replace) for part in value])
    if container is dict:
        return {key: substitute(part, kind, replace) for key, part in value.items()}
    return replace(value) if isinstance(value, kind) else value


class Opening:
    """Makes `flatten` take numbers out too, and look inside objects that hold nothing but data."""

    __slots__ = ("kept", "number_types", "numbers", "opened", "may_hold_objects")

    def __init__(self, kept: Container[int], number_types: Container[type] = NUMBER_TYPES) -> None:
        """A value whose id is `kept` counts as an object, whatever it is. So do modules, optimizers and parameters."""
        self.kept = kept
        self.number_types = number_types
        self.numbers: list[Any] = []
        self.opened: list[Any] = []
        """Lists, dicts and opened objects, in the order in which `rebuild` makes them."""
        self.may_hold_objects = False


def flatten(value: Any, tensors: list, objects: list, opening: Opening | None = None) -> Form:
    """Appends its leaves to the lists, and returns the rest. Torch's pytree would cost more than a small step."""
    kind = type(value)
    if opening and kind in opening.number_types:
        opening.numbers.append(value)
        return NUMBER
    if kind in PLAIN_TYPES:
        return kind, value
    if opening is None or id(value) not in opening.kept or isinstance(value, _CONSTANTS):
        if kind is Tensor or (opening is None and isinstance(value, Tensor)):
            tensors.append(value)
            return TENSOR
        is_sequence = kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_fields"))
        if (is_sequence or kind is dict) and not (opening and len(value) > MOST_PARTS):
            if opening and (kind is list or kind is dict):
                opening.opened.append(value)
            if is_sequence:
                return kind, tuple([flatten(part, tensors, objects, opening) for part in value])
            return kind, _flatten_items(value, tensors, objects, opening)
        if opening and (form := _open(value, tensors, objects, opening)):
            return form
    objects.append(value)
    return OBJECT, id(value), kind


def rebuild(
    form: Any, tensors: Iterator, objects: Iterator, numbers: Iterator = _NONE, opened: list | None = None
) -> Any:
    """The reverse of `flatten`, with new containers and new opened objects."""
    if form is TENSOR:
        return next(tensors)
    if form is NUMBER:
        return next(numbers)
    kind, parts = form[:2]
    if kind is OBJECT:
        return next(objects)
    if kind in PLAIN_TYPES or kind is object:
        return parts
    opened = [] if opened is None else opened
    if kind is _SEEN or kind is _WEAK:
        return opened[parts] if kind is _SEEN else weakref.ref(opened[parts])
    if kind is _OPENED:
        return _reopen(form, lambda part: rebuild(part, tensors, objects, numbers, opened), opened)
    if kind is dict:
        table: dict = {}
        opened.append(table)
        table.update([(key, rebuild(part, tensors, objects, numbers, opened)) for key, part in parts])
        return table
    items: list = []
    if kind is list:
        opened.append(items)
    items += [rebuild(part, tensors, objects, numbers, opened) for part in parts]
    return items if kind is list else kind(*items) if hasattr(kind, "_fields") else kind(items)


def _flatten_items(table: dict, tensors: list, objects: list, opening: Opening | None) -> tuple:
    return tuple([(key, flatten(part, tensors, objects, opening)) for key, part in dict.items(table)])


def _open(value: Any, tensors: list, objects: list, opening: Opening) -> Form | None:
    if isinstance(value, _CONSTANTS):
        return object, value
    if isinstance(value, _STATE):
        return None
    kind = type(value)
    is_weak = kind is weakref.ref
    for index, earlier in enumerate(opening.opened):
        if earlier is (value() if is_weak else value):
            return _WEAK if is_weak else _SEEN, index
    if isinstance(value, tuple) and kind.__module__ == "torch.return_types":
        return kind, tuple([flatten(part, tensors, objects, opening) for part in value])
    base = _builtin_base(kind)
    if base is None or len(opening.opened) >= _MOST_OPENED or (base is not object and len(value) > MOST_PARTS):
        return None
    lists = (tensors, objects, opening.numbers, opening.opened)
    lengths = list(map(len, lists))
    opening.opened.append(value)
    contents: Any = None
    if base is list:
        contents = flatten(list(value), tensors, objects, opening)
    elif base is not object:
        contents = flatten(dict(base.items(value)), tensors, objects, opening)
    attributes = _flatten_items(getattr(value, "__dict__", {}), tensors, objects, opening)
    factory = flatten(value.default_factory, tensors, objects, opening) if base is defaultdict else None
    if len(objects) == lengths[1] or opening.may_hold_objects:
        return _OPENED, kind, base, contents, attributes, factory
    for found, length in zip(lists, lengths, strict=True):
        del found[length:]
    return None


def _builtin_base(kind: type) -> Any:
    """None unless its instances have no state but their items and their `__dict__`."""
    if kind in (object, list, dict) or hasattr(kind, "__del__"):
        return None
    for base in kind.__mro__:
        if base in (object, list, dict, OrderedDict, defaultdict):
            return base
        is_native = not base.__flags__ & _HEAP_TYPE or type(vars(base).get("__new__")) is type(len)
        if is_native or vars(base).get("__slots__"):
            return None
    return None


def _reopen(form: Any, build: Callable[[Form], Any], opened: list) -> Any:
    _, kind, base, contents, attributes, factory = form
    value = base.__new__(kind)
    opened.append(value)
    if base is list:
        list.extend(value, build(contents))
    elif contents:
        for key, part in build(contents).items():
            base.__setitem__(value, key, part)
    for name, part in attributes:
        vars(value)[name] = build(part)
    if factory:
        value.default_factory = build(factory)
    return value
