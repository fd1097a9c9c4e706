"""What a function reads besides its tensor arguments, as it was when a call was made."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.jit.check.slots import Slot
from hogwild.jit.check.snapshot import Snapshot
from hogwild.runtime import functorch, internals
from hogwild.runtime.functorch import counted_writes
from hogwild.runtime.nested import PLAIN_TYPES
from hogwild.runtime.serialization import functions, usercode
from hogwild.runtime.serialization.reachable import Node

_LARGEST_CONTAINER = 256
_DEVICES = ("cpu", "cuda")
_ALL_LAYERS = {"parameters", "named_parameters", "buffers", "children", "modules", "getattr"}
Modes = tuple[bool, bool]
"""Whether gradients and inference mode are on."""


def current_modes() -> Modes:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()


@contextmanager
def under(modes: Modes) -> Iterator[None]:
    """And without autocast, under which no call is deferred."""
    if modes == current_modes() and not functorch.any_autocast():
        yield
        return
    with torch.inference_mode(modes[1]), torch.set_grad_enabled(modes[0]), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


class Surroundings:
    """The attributes, globals and closure cells that the function's code names, and the tensors among them."""

    def __init__(self, function: Callable, objects: Sequence[Any]) -> None:
        self._slots: dict[Slot, None] = {}
        self._lists: Snapshot | None = None
        self.tensors: list[Tensor] = []
        self._walk(function, objects)
        self._assignments = Snapshot()
        for slot in self._slots:
            self._assignments.add_slot(slot)
        values = [slot.get() for slot in self._slots]
        self.settings = tuple(
            value if type(value) in PLAIN_TYPES and type(value) is not float else type(value) for value in values
        )
        """The plain values among them, which may decide what kind of result the function gives."""
        self._writes = [(tensor, counted_writes(tensor)) for tensor in self.tensors if not tensor.is_inference()]

    @property
    def were_written(self) -> bool:
        """Such a change cannot be taken back for a while, as an assignment can."""
        for tensor, count in self._writes:
            if counted_writes(tensor) != count:
                return True
        return bool(self._lists and self._lists.changes())

    def are_current(self) -> bool:
        return not (self._assignments.changes() or self.were_written)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside the block, whatever has been assigned since has its old value."""
        assigned = {slot: slot.get() for slot in self._assignments.changes() if isinstance(slot, Slot)}
        if assigned:
            self._assignments.restore()
        try:
            yield
        finally:
            for slot, value in assigned.items():
                slot.set(value)

    def undo_assignments(self) -> None:
        self._assignments.restore()

    def _walk(self, function: Callable, objects: Sequence[Any]) -> None:
        """Follows only the attributes that some code on the way names, so it goes on until no name is new."""
        names = {"training"}
        holders = []
        seen = set()
        pending: list[Any] = [function, *objects]

        def watch(table: dict, key: Any) -> None:
            slot = Slot(table, key)
            if slot not in self._slots:
                self._slots[slot] = None
                pending.append(table[key])

        while pending:
            while pending:
                value = pending.pop()
                if type(value) in PLAIN_TYPES or id(value) in seen:
                    continue
                seen.add(id(value))
                if isinstance(value, Tensor):
                    self.tensors.append(value)
                elif isinstance(value, FunctionType):
                    if usercode.is_users_file(value.__code__.co_filename):
                        names.update(functions.all_names(value.__code__))
                    for name in usercode.named_globals(value):
                        watch(value.__globals__, name)
                    cells = [cell for cell in value.__closure__ or () if functions.cell_contents(cell)]
                    self._slots |= {Slot(cell, "cell_contents"): None for cell in cells}
                    pending += [cell.cell_contents for cell in cells]
                elif isinstance(value, MethodType):
                    pending += [value.__self__, value.__func__]
                elif isinstance(value, dict | list | tuple):
                    self._enter(value, pending, watch)
                elif _has_attributes(value):
                    holders.append(value)
            for holder in holders:
                for table, key in _attributes(holder, names):
                    watch(table, key)
                is_called = isinstance(holder, nn.Module) and not (objects and holder is objects[0])
                pending += [
                    method
                    for method in _methods(holder, names | {"forward"} if is_called else names)
                    if id(method) not in seen
                ]

    def _enter(self, container: dict | list | tuple, pending: list, watch: Callable[[dict, Any], None]) -> None:
        if len(container) > _LARGEST_CONTAINER:
            return
        if isinstance(container, dict):
            for key in container:
                watch(container, key)
            return
        pending += container
        if isinstance(container, list) and container:
            self._lists = self._lists or Snapshot()
            if any(isinstance(item, Tensor | float | nn.Module) for item in container):
                self._lists.add(Node(container, None, ""))
            else:  # a log, which may grow
                for index in range(len(container)):
                    self._lists.add_slot(Slot(container, index))


def _attributes(holder: object, names: set[str]) -> list[tuple[dict, str]]:
    """A library's layer may read any of its public ones."""
    if not isinstance(holder, nn.Module):
        return [(vars(holder), key) for key in vars(holder) if key in names]
    attributes, parameters, buffers, layers = internals.module_tables(holder)[:4]
    is_library = any(
        not usercode.is_users_class(base) for base in type(holder).__mro__ if base not in nn.Module.__mro__
    )
    wholly = [(parameters, True), (attributes, is_library)]
    wholly += [(registered, is_library or not _ALL_LAYERS.isdisjoint(names)) for registered in (buffers, layers)]
    return [(table, key) for table, whole in wholly for key in table if key in names or (whole and key[0] != "_")]


def _methods(holder: object, names: set[str]) -> list[FunctionType]:
    classes = filter(usercode.is_users_class, type(holder).__mro__)
    named = (
        getattr(attribute, "fget", attribute)
        for cls in classes
        for name, attribute in vars(cls).items()
        if name in names
    )
    return [method for method in named if isinstance(method, FunctionType)]


def _has_attributes(value: object) -> bool:
    if isinstance(value, ModuleType):
        return usercode.is_users_module(value)
    return not isinstance(value, type) and type(getattr(value, "__dict__", None)) is dict
