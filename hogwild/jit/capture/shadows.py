"""Puts stand-ins into slots for the length of a rehearsal, also in front of some of Python's builtins."""

import builtins
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from hogwild.jit.capture import stand_ins
from hogwild.jit.capture.recorder import Unwatched
from hogwild.jit.check.reads import Reads
from hogwild.jit.check.slots import ABSENT, Slot
from hogwild.jit.refusal import Causes
from hogwild.runtime.serialization import functions


class Shadows:
    def __init__(self, reads: Reads, causes: Causes, convert: Callable[..., Any]) -> None:
        """`convert` takes the place of `float` and `int`, and is told which."""
        self._reads = reads
        self._causes = causes
        self._convert = convert
        self._stand_ins: dict[Slot, Any] = {}
        self._originals: dict[Slot, Any] = {}
        self._waiting: list[tuple[Slot, Any]] = []
        self._withdrawn: set[Slot] = set()

    def __contains__(self, slot: Slot) -> bool:
        return slot in self._stand_ins

    def explains(self, slot: Slot) -> bool:
        """Whether a change of this slot is the rehearsal's own."""
        return slot in self._withdrawn or (slot in self and slot.get() is self._stand_ins[slot])

    def save(self, slot: Slot) -> None:
        self._originals.setdefault(slot, slot.get())

    def add(self, slot: Slot, stand_in: Any) -> None:
        self.save(slot)
        self._stand_ins[slot] = stand_in
        slot.set(stand_in)

    def add_after_walk(self, slot: Slot, stand_in: Any) -> None:
        """For a holder that the walk has yet to save."""
        self._waiting.append((slot, stand_in))

    def note_end_of_walk(self) -> None:
        while self._waiting:
            self.add(*self._waiting.pop())

    def add_builtins(self, frame: FrameType) -> None:
        """Those that its code names. Code that uses `float` or `int` as a value needs the real one."""
        for name in functions.global_names(frame.f_code):
            slot = Slot(frame.f_globals, name)
            if name in ("float", "int") and name in stand_ins.globals_used_as_values(frame.f_code):
                self._withdrawn.add(slot)
                if slot in self:
                    slot.set(ABSENT)
            elif slot.get() is ABSENT and slot not in self._withdrawn and (stand_in := self._builtin_for(name)):
                self.add(slot, stand_in)

    def restore(self) -> None:
        for slot, original in self._originals.items():
            slot.set(original)

    def _builtin_for(self, name: str) -> Any:
        original: Any = getattr(builtins, name, None)
        if original is float or original is int:
            return stand_ins.builtin_type(name, partial(self._convert, original))
        if name in ("getattr", "hasattr", "setattr"):
            return stand_ins.in_this_thread(partial(self._by_name, original), original)
        if name in ("vars", "print"):
            return stand_ins.in_this_thread(self._vars if name == "vars" else self._print, original)
        return None

    def _by_name(self, original: Callable, holder: Any, attribute: Any, *rest: Any) -> Any:
        with Unwatched():
            self._reads.add_names([attribute], are_users=True)
            self.note_end_of_walk()
        return original(holder, attribute, *rest)

    def _vars(self, holder: Any) -> Any:
        with Unwatched():
            self._reads.open(holder)
            self.note_end_of_walk()
        return vars(holder)

    def _print(self, *_: Any, **__: Any) -> None:
        self._causes.note("a step calls print()", "return the values, and print outside the step")
