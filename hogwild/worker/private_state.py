"""Follows what a learner's steps change outside shared memory, so that it reaches the caller."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hogwild.model import attributes
from hogwild.model.attributes import Attributes
from hogwild.model.outside import OutsideTensors
from hogwild.worker.task import Task

_LOOKING_SHARE = 0.01
_FIRST_LOOKS = 8


@dataclass(frozen=True)
class PrivateChanges:
    """A notice to the caller: a learner has state that a snapshot of shared memory lacks."""


class PrivateState:
    def __init__(self, task: Task, is_saved: bool) -> None:
        self.attributes = Attributes(task.model, marks_unchanged=is_saved)
        self.outside = OutsideTensors(task.functions(), task.model)
        self.notices: list[PrivateChanges] = []
        self._has_extra_state = bool(attributes.extra_state(task.model))
        self._has_told = False
        self._turns = 0
        self._next_look = 0.0

    @contextmanager
    def turn(self) -> Iterator[int | None]:
        """Around some steps. It gives the most that may be taken, if there is a limit."""
        self._turns += 1
        yield self._turns if self._turns <= 2 else None
        if not self._has_told and (self._turns <= _FIRST_LOOKS or time.monotonic() >= self._next_look):
            self._look()

    def _look(self) -> None:
        started = time.monotonic()
        if self._has_extra_state or self.attributes.changed() or self.outside.changed():
            self._has_told = True
            self.notices.append(PrivateChanges())
        self._next_look = started + (time.monotonic() - started) / _LOOKING_SHARE
