"""Follows what a learner's steps change outside shared memory, so that it reaches the caller or is refused."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hogwild.model import attributes
from hogwild.model.attributes import Attributes
from hogwild.model.outside import OutsideTensors, Variable
from hogwild.scheduling.placement import Placement
from hogwild.worker import accumulation
from hogwild.worker.task import Task

_LOOKING_SHARE = 0.01
_FIRST_LOOKS = 8
_LONGEST_WATCH = 16


@dataclass(frozen=True)
class PrivateChanges:
    """A notice to the caller: this learner has state that a snapshot of shared memory lacks."""

    slot: int
    added_up: list[str]
    """The names of tensors outside the model that its steps add up."""


class PrivateState:
    def __init__(self, task: Task, placement: Placement) -> None:
        self._model = task.model
        self._placement = placement
        self.attributes = Attributes(task.model)
        self.outside = OutsideTensors(task.functions(), task.model)
        self.notices: list[PrivateChanges] = []
        self._in_model: list[Variable] = []
        self._beside_model: list[Variable] = []
        self._has_changes = bool(attributes.extra_state(task.model))
        self._has_told = False
        self._turns = 0
        self._watches = 0
        self._next_look = 0.0

    @contextmanager
    def turn(self) -> Iterator[int | None]:
        """Around some steps. It gives the most that may be taken, if there is a limit."""
        self._turns += 1
        is_early = self._turns <= _FIRST_LOOKS
        has_candidates = bool(self._in_model or self._beside_model)
        if has_candidates and (self._watches < _FIRST_LOOKS or self._turns.bit_count() == 1):
            self._watches += 1
            found: list[Variable] = []
            with accumulation.watching([*self._in_model, *self._beside_model], found):
                yield min(self._watches, _LONGEST_WATCH)
            self._report(found)
        else:
            yield self._turns if self._turns <= 2 else None
        if is_early or time.monotonic() >= self._next_look:
            self._look()

    def _look(self) -> None:
        started = time.monotonic()
        in_model = self.attributes.changed()
        beside_model = self.outside.changed().values()
        self._has_changes |= bool(in_model or beside_model)
        if self._has_changes and not self._has_told:
            self._has_told = True
            self.notices.append(PrivateChanges(self._placement.slot, []))
        if not self._placement.is_sole_writer:
            self._in_model = [
                Variable(*attributes.holder_of(self._model, name), f"model.{name.removeprefix('.')}")
                for name in in_model
            ]
        if not self._placement.is_sole_writer or self._placement.members > 1:
            self._beside_model = [variable for variable in beside_model if variable.name]
        self._next_look = started + (time.monotonic() - started) / _LOOKING_SHARE

    def _report(self, found: list[Variable]) -> None:
        names = [variable.name for variable in found]
        in_model = [name for name in names if name.startswith("model.")]
        if in_model:
            raise RuntimeError(
                f"the steps add up `{in_model[0]}`, and each worker would count only its own share. Make it a buffer "
                "and change it in place, use current_worker().step for a count of steps, or pass workers=1."
            )
        if names:
            self.notices.append(PrivateChanges(self._placement.slot, names))
