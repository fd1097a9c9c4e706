"""Tells in a few microseconds that some containers and slots hold the very same objects as before."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from hogwild.jit.check.slots import ABSENT, Slot, base_of


class Glance:
    def __init__(
        self, sized: Sequence[Any], keyed: Sequence[dict], whole: Sequence[Any], slots: Iterable[Slot]
    ) -> None:
        """It watches the length of the `sized` containers. Among those, it watches the keys of the `keyed` ones, and
        all that the `whole` ones hold."""
        self._empty = [container for container in sized if not len(container)]
        self._sized = [container for container in sized if len(container)]
        self._lengths = list(map(len, self._sized))
        self._contents: list[Iterable] = [base_of(table).keys(table) for table in keyed]
        for container in filter(len, whole):
            if isinstance(container, dict):
                self._contents += [base_of(container).keys(container), base_of(container).values(container)]
            else:
                self._contents.append(container)
        self._objects = list(chain.from_iterable(self._contents))
        self._entries: list[tuple[dict, Any, Any]] = []
        self._others: list[tuple[Callable[[], Any], Any]] = []
        for slot in slots:
            value = slot.get()
            if type(slot.holder) in (dict, OrderedDict) and value is not ABSENT:
                self._entries.append((slot.holder, slot.key, value))
            else:
                self._others.append((slot.get if value is ABSENT else slot.read, value))

    def sees_same_objects(self) -> bool:
        """For single entries, a plain loop takes half the time of `all` and `map`."""
        try:
            for table, key, value in self._entries:
                if table[key] is not value:
                    return False
            for read, value in self._others:
                if read() is not value:
                    return False
            if any(self._empty) or (self._sized and list(map(len, self._sized)) != self._lengths):
                return False
            return not self._contents or all(map(operator.is_, chain.from_iterable(self._contents), self._objects))
        except (AttributeError, LookupError, ValueError, RuntimeError):  # an emptied slot, or another thread's write
            return False
