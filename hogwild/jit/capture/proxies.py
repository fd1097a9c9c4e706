"""Proxies for what a rehearsal does not walk through. The function may hold such an object, but not use it."""

import functools
import operator
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module

from hogwild.jit.arguments import Traits
from hogwild.jit.capture import stand_ins
from hogwild.jit.check.reads import Reads
from hogwild.jit.check.slots import Slot
from hogwild.jit.refusal import Abort, Causes
from hogwild.runtime.serialization.reachable import PLAIN_TYPES, Node

_SHORT = 256
_FEW_RECORDS = 32


class Proxies:
    def __init__(self, traits: Traits, reads: Reads, causes: Causes, later: Callable[..., None]) -> None:
        """`later` is as in `Rehearsing`."""
        self.has_learned = False
        """Whether a container has turned out to be used, so that the rehearsal must be repeated."""
        self._traits = traits
        self._reads = reads
        self._causes = causes
        self._later = later
        self._untouched: dict[int, Any] = {}
        self._in_tuples: set[int] = set()

    def may_go_unused(self, slot: Slot | None, value: Any) -> bool:
        """A long container often is only data whose name the code shares by chance, and a growing one only a log."""
        traits = self._traits
        if not isinstance(value, list | deque | dict | set | tuple) or id(value) in traits.used:
            return False
        is_log = isinstance(value, list | deque) and (slot in traits.logs or id(value) in traits.growing)
        return (is_log or _is_long(value)) and id(value) not in self._reads.reached

    def for_unused(self, slot: Slot | None, container: Any) -> stand_ins.Proxy:
        self._untouched[id(container)] = container
        if slot is None:
            self._in_tuples.add(id(container))

        def on_use(name: str) -> Callable:
            if name != "append" or slot is None:
                self._learn_used(container)
                raise Abort
            return functools.partial(self._later, _Append(slot))

        return stand_ins.Proxy(container, on_use)

    def guarded(self, node: Node) -> Any:
        """With proxies for what cannot be watched, also inside tuples. The walk passes over that."""
        value = node.value
        if why := stand_ins.why_unwatchable(value):
            self._reads.reached.setdefault(id(value), node)
            return stand_ins.Proxy(value, lambda _: self._refuse_to_use(node.name, *why))
        if type(value) is not tuple and not (isinstance(value, tuple) and hasattr(value, "_fields")):
            return value
        items = [
            self.for_unused(None, item) if self.may_go_unused(None, item) else self.guarded(Node(item, node, index))
            for index, item in enumerate(value)
        ]
        return value if all(map(operator.is_, items, value)) else tuple.__new__(type(value), items)

    def may_enter(self, node: Node) -> bool:
        """The walk may come to such an object by a way that has no proxy."""
        value = node.value
        if id(value) in self._untouched:
            if isinstance(node.parent and node.parent.value, tuple) and id(value) in self._in_tuples:
                return False
            self._learn_used(value)
            raise Abort
        if why := stand_ins.why_unwatchable(value):
            self._refuse_to_use(node.name, *why)
        return True

    def learn_all_used(self) -> None:
        for container in self._untouched.values():
            self._learn_used(container)

    def _learn_used(self, container: Any) -> None:
        self._traits.used[id(container)] = container
        self.has_learned = True

    def _refuse_to_use(self, name: str, what: str, cure: str) -> None:
        self._causes.abort(f"the step uses `{name}`, which is {what}, so its changes cannot be seen", cure)


def _is_long(container: Any) -> bool:
    """Sooner for a list of records, such as graphs or pairs, since each of them has parts to walk and to guard."""
    if len(container) > _SHORT:
        return True
    if type(container) not in (list, tuple) or len(container) <= _FEW_RECORDS:
        return False
    return not (type(container[0]) in PLAIN_TYPES or isinstance(container[0], Tensor | Module))


@dataclass(frozen=True)
class _Append:
    """To whichever list the slot holds by then."""

    slot: Slot

    def __call__(self, item: Any) -> None:
        self.slot.get().append(item)
