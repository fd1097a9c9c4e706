"""A slot is one thing that Python can assign to: an entry, an attribute, a global or a closure's cell."""

import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import lru_cache, partial
from types import CellType
from typing import Any

from torch import Tensor

from hogwild.runtime.serialization.reachable import Node


class Absent(Enum):
    ABSENT = 0


ABSENT = Absent.ABSENT


class Slot:
    """It goes past the holder's own `__getattr__` and `__setitem__`, so none of the user's code runs."""

    __slots__ = ("holder", "key", "parent", "read", "_identity")

    def __init__(self, holder: Any, key: Hashable, parent: Node | None = None) -> None:
        """`parent` is the holder's node, for the name."""
        self.holder = holder
        self.key = key
        self.parent = parent
        self.read: Callable[[], Any] = _reader(holder, key)
        self._identity = id(holder), key

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self._identity == other._identity

    @property
    def name(self) -> str:
        return self.node(None).name

    def node(self, value: Any) -> Node:
        if isinstance(self.holder, CellType | ContextVar):
            return Node(value, self.parent, "")
        # Printing any other key, such as a parameter in an optimizer's state, could run kernels or the user's code.
        return Node(value, self.parent, self.key if type(self.key) in (str, int) else type(self.key).__name__)

    def get(self) -> Any:
        try:
            return self.read()
        except (AttributeError, IndexError, ValueError):
            return ABSENT

    def set(self, value: Any) -> None:
        holder = self.holder
        key: Any = self.key
        if isinstance(holder, dict):
            base = base_of(holder)
            base.pop(holder, key, None) if value is ABSENT else base.__setitem__(holder, key, value)
        elif isinstance(holder, list):
            list.__setitem__(holder, key, value)
        elif isinstance(holder, ContextVar):
            holder.set(None if value is ABSENT else value)
        else:
            base = type if isinstance(holder, type) else Tensor if isinstance(holder, Tensor) else object
            if value is not ABSENT:
                base.__setattr__(holder, key, value)
                return
            with suppress(AttributeError, ValueError):
                base.__delattr__(holder, key)


def base_of(table: dict) -> Any:
    """The class whose methods reach its entries without running the user's code."""
    return OrderedDict if isinstance(table, OrderedDict) else dict


@lru_cache(maxsize=1024)
def slot_names(kind: type) -> list[str]:
    """The attributes that its instances keep outside their `__dict__`."""
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for base in bases for name, member in vars(base).items() if inspect.ismemberdescriptor(member)]


def _reader(holder: Any, key: Any) -> Callable[[], Any]:
    """With no Python frame, since guards call hundreds of them for each step."""
    if isinstance(holder, dict):
        return partial(dict.get, holder, key, ABSENT)
    if isinstance(holder, list):
        return partial(operator.getitem if type(holder) is list else list.__getitem__, holder, key)
    if isinstance(holder, type):
        return partial(vars(holder).get, key, ABSENT)
    if isinstance(holder, ContextVar):
        return partial(holder.get, ABSENT)
    return partial(object.__getattribute__, holder, key)
