"""Finds all of Python's state that a call can read or change, while it runs.

Code can reach an attribute or a global only by naming it. So before any code first runs, the walk follows its names.
"""

import dis
import functools
import logging
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from contextvars import ContextVar
from importlib.util import resolve_name
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from hogwild.jit.check.compiled_glance import CompiledGlance
from hogwild.jit.check.side_effects import is_trusted
from hogwild.jit.check.slots import ABSENT, Slot, slot_names
from hogwild.jit.check.snapshot import AnyName, Snapshot
from hogwild.jit.refusal import Causes
from hogwild.runtime import internals
from hogwild.runtime.serialization import functions, reachable
from hogwild.runtime.serialization.reachable import Node

_MOST_OBJECTS = 100_000
_UNWATCHED_MODULES = ("torch", "hogwild", "sys", "builtins", "logging", "warnings")
_INERT = (CodeType, FrameType, logging.Logger, np.generic, np.dtype, np.ufunc)


class Visitor(Protocol):
    def takes_over(self, slot: Slot, value: Any) -> bool:
        """True if the slot needs no guard, and its value no walk."""

    def may_enter(self, node: Node) -> bool:
        """It is asked once for each object."""


class Reads:
    def __init__(self, visitor: Visitor, causes: Causes) -> None:
        self.before = Snapshot()
        """All that the call could change, as it was."""
        self.reached: dict[int, Node] = {}
        self.tensors: list[Node] = []
        self.names: set[object] = set()
        self._visitor = visitor
        self._causes = causes
        self._slots: dict[Slot, bool] = {}
        """For each: whether it needs a guard."""
        self._keyed: list[tuple[Node, bool]] = []
        self._compared: list[Node] = []
        self._pending: deque[Node] = deque()
        self._unnamed: dict[object, list[Slot]] = defaultdict(list)
        self._attributes: dict[int, list[Slot]] = {}
        self._users_names: set[str] = set()
        self._opened_names: set[str] = set()
        self._modules: list[Node] = []
        self._functions: dict[int, list[Node]] = defaultdict(list)
        self._running: dict[int, CodeType] = {}

    def add_roots(self, roots: Iterable[Node]) -> None:
        self._pending += roots
        self._walk()

    def add_names(self, names: Iterable[object], are_users: bool = False) -> None:
        names = list(names)
        self._note_names(names)
        if are_users:
            new = {name for name in names if isinstance(name, str)} - self._users_names
            self._users_names |= new
            for module in self._modules if new else ():
                self._watch_globals(module, new)
        self._walk()

    def open(self, value: Any) -> None:
        """Watch all its attributes, for code that gets at them without naming them."""
        for slot in self._attributes.get(id(value), ()):
            self._watch(slot)
        if isinstance(value, ModuleType):
            self.add_names(vars(value), are_users=True)
        self._walk()

    def enter(self, frame: FrameType) -> bool:
        """Before code runs. True if it must be told of its later calls too."""
        code = frame.f_code
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("hogwild.jit.", "hogwild.runtime.")):
            return False
        names = _names_in(code)
        takes_all = "__dict__" in names and not module.startswith("torch.")
        if id(code) not in self._running:
            self._running[id(code)] = code
            is_users = not is_trusted(module)
            if takes_all:
                self._open_named([*names, *code.co_freevars])
            for function in self._functions.pop(id(code), ()):
                self._watch_closure(function)
            if is_users:
                for name in functions.global_names(code):
                    self._watch(Slot(frame.f_globals, name))
                self._pending += [Node(found, None, found.__name__) for found in _imported(code, frame.f_globals)]
            self.add_names(names, is_users)
        for value in list(frame.f_locals.values()) if takes_all else ():
            self.open(value)
        return takes_all

    def slot_of(self, node: Node) -> Slot | None:
        """One that holds this object."""
        return next((slot for slot in self._slots if slot.get() is node.value), None)

    def guard(self, dynamic: Iterable[Slot]) -> Snapshot:
        """Of the state as it is now. A replay reads the `dynamic` slots for itself."""
        guard = Snapshot([*self._compared, *self.tensors], lambda _: False, CompiledGlance)
        for slot, needs_guard in self._slots.items():
            if needs_guard:
                guard.add_slot(slot)
        dynamic_keys = defaultdict(set)
        for slot in dynamic:
            dynamic_keys[id(slot.holder)].add(slot.key)
        for node, is_attributes in self._keyed:
            taken = dynamic_keys.get(id(node.value))
            guard.add_keys(node, (self.names - taken if taken else self.names) if is_attributes else None)
        return guard

    def _note_names(self, names: Iterable[object]) -> None:
        for name in names:
            if name not in self.names:
                self.names.add(name)
                for slot in self._unnamed.pop(name, ()):
                    self._watch(slot)

    def _open_named(self, names: Iterable[str]) -> None:
        self._opened_names.update(names)
        for slot in [slot for slot in self._slots if slot.name.rpartition(".")[2] in self._opened_names]:
            for attribute in self._attributes.get(id(slot.get()), ()):
                self._watch(attribute)

    def _watch(self, slot: Slot) -> None:
        if slot in self._slots:
            return
        value = slot.get()
        if slot.parent is None or not isinstance(slot.holder, dict | list) or slot.parent.value is not slot.holder:
            self.before.add_slot(slot)  # its holder is not saved as a whole
        self._slots[slot] = False
        if not self._visitor.takes_over(slot, value):
            self._slots[slot] = True
            self._pending.append(slot.node(value))

    def _walk(self) -> None:
        while self._pending:
            node = self._pending.popleft()
            value = node.value
            if type(value) is str and value.isidentifier():  # it may be the name of an attribute
                self._note_names([value])
            if (
                isinstance(value, Tensor)
                and id(value) in self.reached
                and "param_groups" in self.reached[id(value)].path
            ):
                self.reached[id(value)] = node  # the model has a better name for it than the optimizer
            if type(value) in reachable.PLAIN_TYPES or value is ABSENT or id(value) in self.reached:
                continue
            self.reached[id(value)] = node
            if len(self.reached) > _MOST_OBJECTS:
                self._causes.abort(f"the step can reach over {_MOST_OBJECTS:,} objects", with_line=False)
            if self._visitor.may_enter(node) and not isinstance(value, _INERT):
                self._expand(node)

    def _expand(self, node: Node) -> None:
        value = node.value
        if isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in _UNWATCHED_MODULES:
                self._modules.append(node)
                self._watch_globals(node, self._users_names)
        elif isinstance(value, type):
            self._expand_class(node)
        elif isinstance(value, FunctionType):
            self._expand_function(node)
        elif isinstance(value, MethodType | BuiltinFunctionType):
            self._pending += [Node(part, node, "") for _, part in reachable.contents(value)]
        elif isinstance(value, CellType | ContextVar):
            self._watch(Slot(value, "cell_contents", node))
        elif isinstance(value, weakref.ref):
            self._pending.append(Node(value(), node, ""))
        elif isinstance(value, np.ndarray):
            self._compare(node)
        else:
            self._expand_contents(node)
            self._expand_attributes(node)

    def _expand_contents(self, node: Node) -> None:
        value = node.value
        if isinstance(value, dict | list):
            self.before.add(node)
            self._keyed.append((node, False))
            for key in list(dict.keys(value)) if isinstance(value, dict) else range(len(value)):
                self._watch(Slot(value, key, node))
                if type(key) not in reachable.PLAIN_TYPES:
                    self._pending.append(Node(key, node, "key"))
        elif isinstance(value, set | deque | tuple | frozenset):
            if isinstance(value, set | deque):
                self._compare(node)
            self._pending += [Node(item, node, index) for index, item in enumerate(value)]
        elif isinstance(value, Tensor):
            self.tensors.append(node)
            self._pending += [Node(hooks, node, "hooks") for hooks in internals.tensor_hooks(value)]
        elif isinstance(value, functions.CachedFunction) or not _is_plain_object(value):
            held = [part for _, part in reachable.contents(value) if part is not getattr(value, "__dict__", None)]
            self._pending += [Node(part, node, "") for part in held]

    def _expand_attributes(self, node: Node) -> None:
        value = node.value
        kind: Any = type(value)
        slots = [Slot(value, name, node) for name in slot_names(kind)]
        if kind.__dictoffset__ or isinstance(value, threading.local):
            table = Node(object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else vars(value), node, "")
            if id(table.value) not in self.reached:
                self.before.add(table)
                self._keyed.append((table, True))
                slots += [Slot(table.value, name, table) for name in list(table.value)]
        self._attributes[id(value)] = slots
        self._watch_named(slots, node.key in self._opened_names)
        self._pending.append(Node(kind, None, kind.__name__))

    def _expand_class(self, node: Node) -> None:
        cls = node.value
        if not is_trusted(cls.__module__):
            self.before.add_keys(node, AnyName())
            self._keyed.append((node, True))
            self._attributes[id(cls)] = [Slot(cls, name, node) for name in vars(cls)]
            self._watch_named(self._attributes[id(cls)], False)
            self._pending += [Node(base, None, base.__name__) for base in cls.__bases__]

    def _watch_named(self, slots: Iterable[Slot], takes_all: bool) -> None:
        for slot in slots:
            # Python calls special methods without naming them.
            is_special = isinstance(slot.holder, type) and str(slot.key).startswith("__") and callable(slot.get())
            if takes_all or is_special or slot.key in self.names:
                self._watch(slot)
            else:
                self._unnamed[slot.key].append(slot)

    def _expand_function(self, node: Node) -> None:
        function = node.value
        if "__wrapped__" in vars(function):
            self._pending.append(Node(function.__wrapped__, node, ""))
        module = str(function.__globals__.get("__name__"))
        if module.startswith("hogwild."):
            return
        if not is_trusted(module):
            self._expand_attributes(node)
        if id(function.__code__) in self._running:
            self._watch_closure(node)
        else:
            self._functions[id(function.__code__)].append(node)

    def _watch_closure(self, node: Node) -> None:
        function = node.value
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._pending += [Node(cell, None, name) for name, cell in cells]
        if not is_trusted(function.__globals__.get("__name__")):
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._watch(Slot(function, name, node))

    def _watch_globals(self, module: Node, names: set[str]) -> None:
        namespace = vars(module.value)
        for name in namespace.keys() & names:
            if not name.startswith("__"):
                self._watch(Slot(namespace, name, module))
        if not is_trusted(module.value.__name__) and not any(node.value is namespace for node, _ in self._keyed):
            self._keyed.append((Node(namespace, module, ""), True))

    def _compare(self, node: Node) -> None:
        if not isinstance(node.value, np.ndarray) or node.value.flags.writeable:
            self.before.add(node)
            self._compared.append(node)


def _is_plain_object(value: object) -> bool:
    """Whether it is written in Python throughout, and so holds nothing but attributes."""
    return all(
        base is object or base.__flags__ & (1 << 9) and "__new__" not in vars(base) for base in type(value).__mro__
    )


def _names_in(code: CodeType) -> list[str]:
    constants = [part for value in code.co_consts for part in (value if type(value) in (tuple, frozenset) else [value])]
    return [*code.co_names, *(value for value in constants if type(value) is str and value.isidentifier())]


def _imported(code: CodeType, namespace: dict[str, Any]) -> list[ModuleType]:
    names = [resolve_name(name, namespace.get("__package__")) for name in _import_names(code)]
    found = [sys.modules.get(part) for name in names for part in (name, name.partition(".")[0])]
    return [module for module in found if isinstance(module, ModuleType)]


@functools.lru_cache(maxsize=4096)
def _import_names(code: CodeType) -> list[str]:
    """With a dot in front for each level."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return []
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    return [
        "." * instructions[index - 2].argval + instruction.argval
        for index, instruction in enumerate(instructions)
        if instruction.opname == "IMPORT_NAME"
    ]
