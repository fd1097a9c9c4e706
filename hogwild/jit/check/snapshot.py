"""The one snapshot of Python's state. It tells what has changed, quickly if nothing has, and can put it back."""

import operator
from collections import deque
from collections.abc import Callable, Container, Iterable
from types import CellType, FunctionType
from typing import Any

from torch import Tensor

from hogwild.jit.check import values
from hogwild.jit.check.glance import Glance
from hogwild.jit.check.slots import ABSENT, Slot, base_of
from hogwild.runtime import internals
from hogwild.runtime.serialization import reachable
from hogwild.runtime.serialization.reachable import Node

_FLAGS = operator.attrgetter("shape", "requires_grad", *internals.TENSOR_HOOKS)
Comparison = Callable[[Any, Any], bool]


class AnyName:
    """For `add_keys`."""

    def __contains__(self, _: object) -> bool:
        return True


class Snapshot:
    def __init__(
        self,
        nodes: Iterable[Node] = (),
        watch_values: Callable[[Tensor], bool] = lambda _: True,
        glance_type: type[Glance] = Glance,
    ) -> None:
        """Where `watch_values` is false, only a tensor's memory, shape, hooks and need for a gradient count."""
        self._watch_values = watch_values
        self._slots: list[Slot] = []
        self._slot_values: list[Any] = []
        self._containers: list[tuple[Node, Any]] = []
        self._glance_type = glance_type
        self._glance: Glance | None = None
        self._keys: list[tuple[Node, set, Container | None]] = []
        self._tensors: list[Tensor] = []
        self._tensor_nodes: list[Node] = []
        self._layouts: tuple[list, list, list] = [], [], []
        self._others: list[tuple[Node, Callable[[Any], list], list]] = []
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        """All that the object itself holds."""
        self._glance = None
        value = node.value
        if isinstance(value, dict | list | set | deque):
            self._containers.append((node, dict(_items(value)) if isinstance(value, dict) else list(value)))
        elif isinstance(value, CellType):
            self.add_slot(Slot(value, "cell_contents", node))
        elif internals.has_values(value):
            self._add_tensor(node)
        elif read := values.reader_for(value):
            self._others.append((node, read, read(value)))

    def add_copy(self, node: Node) -> None:
        """Of a tensor or an array of any size. Only its values count, and they can be put back."""
        self._others.append((node, values.copy_of, values.copy_of(node.value)))

    def add_slot(self, slot: Slot) -> None:
        self._glance = None
        self._slots.append(slot)
        self._slot_values.append(slot.get())

    def add_keys(self, node: Node, names: Container | None = None) -> None:
        """The length of a list, or the keys of a dict or class. With `names`, only a new one of these counts."""
        table = _table_of(node)
        self._keys.append((node, set(range(len(table)) if isinstance(table, list) else table), names))
        if names is None and isinstance(table, dict) and len(table) > 1:
            self._containers.append((node, list(base_of(table).keys(table))))

    def changed(self) -> str | None:
        """The name of something that has changed."""
        changes = self.changes()
        return changes[0].name if changes else None

    def changes(self, is_equal: Comparison | None = None) -> list[Slot | Node]:
        """A node stands for a change that is no assignment. `is_equal` tells whether another object counts as one."""
        found: list[Slot | Node] = []
        if not (self._glance and self._glance.sees_same_objects()):
            glance = self._new_glance()  # first, or it could miss what another thread changes meanwhile
            found = self._changed_entries(is_equal or is_same)
            self._glance = None if found or is_equal else glance
        if self._tensors and (layouts := _layouts_of(self._tensors)) != self._layouts:
            pairs = zip(zip(*layouts, strict=True), zip(*self._layouts, strict=True), strict=True)
            found += [node for node, (new, old) in zip(self._tensor_nodes, pairs, strict=True) if new != old]
        for node, read, old_values in self._others:
            found += _changed_parts(node, old_values, read(node.value))
        return found

    def restore(self) -> None:
        """Slots, containers, small arrays and copies."""
        for change in self._changed_entries(is_same):
            if isinstance(change, Slot) and isinstance(change.holder, type):  # an attribute that the class lacked
                change.set(ABSENT)
        for slot, value in zip(reversed(self._slots), reversed(self._slot_values), strict=True):
            if slot.get() is not value:
                slot.set(value)
        for node, saved in self._containers:
            _refill(node.value, saved)
        for node, read, old_values in self._others:
            if read is values.copy_of and read(node.value) != old_values:
                values.put_back(node.value, old_values)

    def _add_tensor(self, node: Node) -> None:
        tensor = node.value
        self._tensors.append(tensor)
        self._tensor_nodes.append(node)
        for saved, [layout] in zip(self._layouts, _layouts_of([tensor]), strict=True):
            saved.append(layout)
        for hooks in internals.tensor_hooks(tensor):
            if hooks is not None:
                self.add(Node(hooks, node, "hooks"))
        if self._watch_values(tensor):
            self._others.append((node, values.writes_and_checksum, values.writes_and_checksum(tensor)))

    def _new_glance(self) -> Glance:
        nodes = [node for node, _ in self._containers] + [node for node, _, _ in self._keys]
        sized = {id(node.value): _table_of(node) for node in nodes}
        keyed: list[dict] = []
        whole: list[Any] = []
        for node, saved in self._containers:
            is_keys_only = isinstance(node.value, dict) and not isinstance(saved, dict)
            (keyed if is_keys_only else whole).append(node.value)
        return self._glance_type(list(sized.values()), keyed, whole, self._slots)

    def _changed_entries(self, is_equal: Comparison) -> list[Slot | Node]:
        slots = zip(self._slots, self._slot_values, strict=True)
        found: list[Slot | Node] = [slot for slot, old in slots if not is_equal(old, slot.get())]
        for node, keys, names in self._keys:
            table = _table_of(node)
            if names is not None:
                found += [Slot(node.value, key, node) for key in list(table) if key not in keys and key in names]
            elif len(table) != len(keys):
                found.append(node)
        for node, saved in self._containers:
            found += _changed_items(node, saved, is_equal)
        return found


def _table_of(node: Node) -> Any:
    return vars(node.value) if isinstance(node.value, type) else node.value


def _items(table: Any) -> Iterable[tuple[Any, Any]]:
    return base_of(table).items(table)


def _changed_items(node: Node, saved: Any, is_equal: Comparison) -> list[Slot | Node]:
    container = node.value
    if isinstance(saved, dict):
        new = dict(_items(container))
        keys = [key for key in saved | new if not is_equal(saved.get(key, ABSENT), new.get(key, ABSENT))]
        if keys:
            return [Slot(container, key, node) for key in keys]
        return [] if all(map(is_equal, saved, new)) else [node]
    items = list(base_of(container).keys(container) if isinstance(container, dict) else container)
    if len(items) != len(saved) or (isinstance(container, set) and container != set(saved)):
        return [node]
    indices = [] if isinstance(container, set) else [i for i, item in enumerate(items) if not is_equal(saved[i], item)]
    return (
        [Slot(container, index, node) for index in indices] if isinstance(container, list) else [node] * bool(indices)
    )


def _refill(container: Any, saved: Any) -> None:
    if isinstance(saved, dict):
        base = base_of(container)
        if not (
            _identical(list(base.keys(container)), list(saved))
            and _identical(list(base.values(container)), list(saved.values()))
        ):
            for key in [key for key in base.keys(container) if key not in saved]:
                base.__delitem__(container, key)
            is_in_order = _identical(list(base.keys(container)), list(saved))
            for key, value in saved.items():  # never empty meanwhile, since other threads may read it
                if not is_in_order:
                    base.pop(container, key, None)
                base.__setitem__(container, key, value)
    elif isinstance(container, dict) or _identical(list(container), saved):
        return
    elif isinstance(container, list):
        list.__setitem__(container, slice(None), saved)
    else:
        container.clear()
        container.update(saved) if isinstance(container, set) else container.extend(saved)


def _changed_parts(node: Node, old: list, new: list) -> list[Node]:
    if _identical(old, new):
        return []
    if len(old) != len(new):
        return [node]
    indices = [index for index, pair in enumerate(zip(old, new, strict=True)) if not is_same(*pair)]
    if indices and isinstance(node.value, FunctionType | type):
        return [Node(None, node, [*reachable.contents(node.value)][indices[0]][0])]
    return [node] * bool(indices)


def _layouts_of(tensors: list[Tensor]) -> tuple[list, list, list]:
    return list(map(Tensor.data_ptr, tensors)), list(map(Tensor.stride, tensors)), list(map(_FLAGS, tensors))


def _identical(first: list, second: list) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def is_same(first: object, second: object) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple and isinstance(second, tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return type(first) in reachable.PLAIN_TYPES and first == second
