"""The Hogwild loop. Every mode and every kind of step runs through it."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch

from hogwild.data.cursors import END, Cursor
from hogwild.scheduling.counters import Counter, CounterView
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.context import LearnerContext
from hogwild.worker.rates import Rates
from hogwild.worker.replayed import Abandoned
from hogwild.worker.stabilizer import Stabilizer
from hogwild.worker.step import Step, clock

# Plain numbers, since looking up the members of an enum would be a tenth of a small replayed step.
STEPS, SAMPLES, LOSS, STALENESS = map(int, (Counter.STEPS, Counter.SAMPLES, Counter.LOSS, Counter.STALENESS))
DATA_SECONDS, MODEL_SECONDS, UPDATE_SECONDS, HEARTBEAT = range(Counter.DATA_SECONDS, Counter.HEARTBEAT + 1)
RECENT_LOSS = int(Counter.RECENT_LOSS)
_FORGETTING = 8
_LONGEST_MEMORY = 800


@dataclass
class TrainingLoop:
    cursor: Cursor
    counters: CounterView
    context: LearnerContext
    rates: Rates | None = None
    stabilizer: Stabilizer | None = None
    alarming_loss: float = math.inf
    """A step with a higher loss is the last of its turn."""
    is_alarmed: bool = False
    _losses: int = 0

    def run(self, step: Step, assignment: Assignment, origin: float, until: float) -> None:
        """Train until the assignment is done, the caller halts, or the clock reads `until`."""
        self.context.origin = origin
        self.is_alarmed = False
        step.begin_turn()
        with torch.enable_grad(), self.context.active():
            with suppress(Abandoned):
                self._take_steps(step, assignment, until)
            step.end_turn()

    def _take_steps(self, step: Step, assignment: Assignment, until: float) -> None:
        cursor = self.cursor
        row = self.counters.row
        local_steps = self.counters.local_steps
        halt = self.counters.halt
        started = clock()
        while row[STEPS] < assignment.end and not halt[0] and started < until:
            read_at = sum(local_steps)  # before the data, since a generator may use the model to make it
            item = cursor.take(assignment, int(row[STEPS]))
            if item is END:
                break
            batch, samples = step.load(item)
            loaded = clock()
            if not cursor.may_use_model:
                read_at = sum(local_steps)
            loss, update_seconds = step(batch, self.rates.advance(assignment) if self.rates else 1.0)
            ended = clock()
            staleness = sum(local_steps) - read_at
            if self.stabilizer:
                self.stabilizer.observe(staleness)
                row[Counter.DAMPING] += 1 - self.stabilizer.last_damping
            row[STALENESS] += staleness
            row[DATA_SECONDS] += loaded - started
            row[MODEL_SECONDS] += ended - loaded - update_seconds
            row[UPDATE_SECONDS] += update_seconds
            self.count(samples, loss, ended)
            started = ended
            if loss is not None and loss > self.alarming_loss:
                self.is_alarmed = True
                break

    def count(self, samples: int, loss: float | None, ended: float) -> None:
        """A step that has reached the weights."""
        row = self.counters.row
        if self.context.pending:
            self.context.commit(has_loss=loss is not None)
        self.cursor.mark_trained(samples)
        if loss is None:
            row[Counter.STEPS_WITHOUT_LOSS] += 1
        else:
            row[LOSS] += loss
            if not self._losses:
                row[Counter.FIRST_LOSS] = loss
                row[Counter.HAS_LOSS] = 1
            row[RECENT_LOSS] += (loss - row[RECENT_LOSS]) * _FORGETTING / (self._losses + _FORGETTING)
            self._losses += self._losses < _LONGEST_MEMORY
        row[SAMPLES] += samples
        row[HEARTBEAT] = ended
        row[STEPS] += 1  # last: a step that a kill cuts short is trained again, never skipped
