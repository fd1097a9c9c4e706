"""Who trains on what. Batches are assigned ahead, so that a step needs no lock and the step count is exact."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from hogwild.checkpoint.format import SchedulerState
from hogwild.config import Span
from hogwild.scheduling.counters import Counter, Ending, SharedCounters

_STEPS, _ENDED, _EPOCH = map(int, (Counter.STEPS, Counter.ENDED, Counter.EPOCH))  # faster to look up
_ENDLESS = 2**52  # still exact in a counter, which is a double


@dataclass
class Assignment:
    """A slot's work until the next assignment. With the slot's step count it tells what is left, even after a crash."""

    start: int
    end: int
    skipped: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    first: int = 0
    stride: int = 1
    end_epoch: int = _ENDLESS
    """A stream pauses before this epoch."""
    scores: Sequence[float] = ()
    """The model's metric at each evaluation so far, for a scheduler that follows them."""
    slot: int = 0
    shares: tuple[int, ...] = ()
    """The slots whose data it reads: its own, some of those that rest too, or none if it rests itself."""
    one_pass: bool = False
    """Whether those shares are parts of one sequence."""
    writers: int = 0
    """In a run that measures their number: how many workers train on this node."""
    measures: bool = False
    highest_rate: float = math.inf
    """A higher learning rate needs fewer workers."""

    def has_data(self, counters: SharedCounters) -> bool:
        return any(not row[_ENDED] and row[_EPOCH] < self.end_epoch for row in map(counters.row, self.shares))

    def is_open(self, counters: SharedCounters) -> bool:
        return counters.row(self.slot)[_STEPS] < self.end and self.has_data(counters)

    def batch_number(self, steps: int) -> int:
        turn = steps - self.start
        return (
            int(self.skipped[turn])
            if turn < len(self.skipped)
            else self.first + (turn - len(self.skipped)) * self.stride
        )


@dataclass(frozen=True)
class Selection:
    """The slots that train in a round, with the shares of each."""

    shares: Mapping[int, tuple[int, ...]]
    most_steps: int = _ENDLESS
    """For each of them."""
    end_epoch: int = _ENDLESS


class BatchScheduler:
    """The work of one model. `length` is the number of batches in an epoch, or None for a stream."""

    def __init__(
        self, counters: SharedCounters, slots: range, length: int | None, epochs: int | None, steps: int | None
    ) -> None:
        self.slots = slots
        self._counters = counters
        self._rows = counters.table[slots.start : slots.stop]
        self._length = length
        self._epochs = epochs
        self._step_limit = steps
        self._assignments: list[Assignment] = []
        """Of the slots that have work."""
        # The batches still to train are these, and all from `_next_batch` on.
        self._skipped = np.empty(0, np.int64)
        self._next_batch = 0

    def total(self, counter: Counter) -> int:
        return int(self._rows[:, counter].sum())

    @property
    def ending(self) -> Ending | None:
        return Ending(int(self._rows[0, Counter.ENDED])) if self._rows[:, Counter.ENDED].all() else None

    def end(self, ending: Ending) -> None:
        """Call it while the workers rest."""
        self._rows[:, Counter.ENDED] = ending

    @property
    def is_done(self) -> bool:
        batches = self._length * self._epochs if self._length and self._epochs else _ENDLESS
        return self.total(Counter.STEPS) >= min(batches, self._step_limit or _ENDLESS) or self.ending is not None

    def spans_done(self, span: Span) -> float:
        """A whole number only at the very end of a span."""
        if not span.in_epochs or self._length:
            return self.total(Counter.STEPS) / self._steps_in(span)
        epochs = self._rows[:, Counter.EPOCH] + (self._rows[:, Counter.INDEX] > 0) / 2
        going = epochs[self._rows[:, Counter.ENDED] == 0]  # a worker to which the stream gives nothing holds up nobody
        return float(going.min() if len(going) else epochs.max()) / span.count

    def finished(self) -> str | None:
        """The limit that has been reached. Call it while the workers rest."""
        self._update_remaining()
        if self._step_limit is not None and self.total(Counter.STEPS) >= self._step_limit:
            return "steps"
        if self._length is not None and not self._batches_left():
            return "epochs"
        ending = self.ending
        if ending is not Ending.EXHAUSTED:
            return ending.name.lower() if ending else None
        if self._epochs is None or not self.total(Counter.STEPS):
            raise ValueError("`data` is empty: data(worker) gave no batch to any worker in a whole epoch.")
        return "epochs"

    def steps_left(self) -> int:
        """A huge number if that is not known. Call it while the workers rest."""
        self._update_remaining()
        left = _ENDLESS if self._step_limit is None else max(0, self._step_limit - self.total(Counter.STEPS))
        return left if self._length is None else min(left, self._batches_left())

    def assign(
        self, until: Span | None = None, scores: Sequence[float] = (), selection: Selection | None = None
    ) -> dict[int, Assignment]:
        """Spread evenly the work that is left, or that up to a point. Call it while the workers rest."""
        left = self.steps_left()
        selection = selection or Selection({slot: (slot,) for slot in self.slots})
        end_epoch = selection.end_epoch
        if until and until.in_epochs and self._length is None:
            end_epoch = min(end_epoch, until.count)
        elif until:
            left = min(left, self._steps_in(until) - self.total(Counter.STEPS))
        scores_so_far = array("d", scores)
        assignments = {
            slot: Assignment(steps, steps, end_epoch=end_epoch, scores=scores_so_far, slot=slot)
            for slot, steps in zip(self.slots, self._rows[:, Counter.STEPS].astype(int).tolist(), strict=True)
        }
        for slot, shares in selection.shares.items():
            assignments[slot].shares = shares
        able = [assignment for assignment in assignments.values() if assignment.has_data(self._counters)]
        if self._length is None:  # each has data of its own, so the odd steps go to those that are behind
            able.sort(key=self._steps_of)
        for turn, assignment in enumerate(able):
            assignment.end += min(selection.most_steps, len(range(turn, left, len(able))))
            assignment.skipped = self._skipped[turn :: len(able)].copy()
            assignment.stride = len(able)
            assignment.first = self._next_batch + (turn - len(self._skipped)) % len(able)
        self._assignments = able
        return assignments

    def spare_seconds(self, elapsed: float) -> float:
        """How long a worker that has finished its assignment would wait for the slowest; 0 if none has."""
        able = [
            (assignment, self._steps_of(assignment))
            for assignment in self._assignments
            if assignment.has_data(self._counters)
        ]
        if all(steps < assignment.end for assignment, steps in able):
            return 0.0
        waits = [
            (assignment.end - steps - 1) * elapsed / max(1, steps - assignment.start) for assignment, steps in able
        ]
        return max(0.0, *waits)

    def fraction(self) -> float:
        """How much of the work is done, from 0 to 1, leaving aside a limit on seconds."""
        if self.ending in (Ending.PATIENCE, Ending.DIVERGED):
            return 1.0
        steps = self.total(Counter.STEPS)
        fractions = [steps / self._step_limit if self._step_limit else 0.0]
        if self._epochs:
            epochs = steps / self._length if self._length else self._rows[:, Counter.EPOCHS_DONE].mean()
            fractions.append(float(epochs) / self._epochs)
        return min(1.0, max(fractions))

    def state_dict(self) -> SchedulerState:
        self._update_remaining()
        return {
            "steps": self.total(Counter.STEPS),
            "samples": self.total(Counter.SAMPLES),
            "holes": torch.tensor(self._skipped, device="cpu"),
            "frontier": self._next_batch,
            "positions": self._rows[:, [Counter.EPOCH, Counter.INDEX]].astype(int).tolist(),
            "epoch_samples": self._rows[:, Counter.EPOCH_SAMPLES].astype(int).tolist(),
        }

    def load_state_dict(self, state: SchedulerState) -> None:
        self._rows[0, [Counter.STEPS, Counter.SAMPLES]] = state["steps"], state["samples"]
        self._skipped = state["holes"].numpy().copy()
        self._next_batch = state["frontier"]
        positions = state["positions"]
        samples = state.get("epoch_samples", [0])
        if len(positions) != len(self.slots):  # a stream splits differently now, so its epoch starts again
            positions = [[min(epoch for epoch, _ in positions), 0]]
            samples = [0]
        self._rows[:, Counter.EPOCH_SAMPLES] = samples
        self._rows[:, [Counter.EPOCH, Counter.INDEX]] = positions
        self._rows[:, Counter.EPOCHS_DONE] = self._rows[:, Counter.EPOCH]

    def _steps_of(self, assignment: Assignment) -> int:
        return int(self._counters.table[assignment.slot, Counter.STEPS])

    def _steps_in(self, span: Span) -> int:
        return span.count * (self._length or 1) if span.in_epochs else span.count

    def _batches_left(self) -> int:
        if self._epochs is None or self._length is None:
            return _ENDLESS
        end = min(_ENDLESS, self._epochs * self._length)
        return min(_ENDLESS, int((self._skipped < end).sum()) + max(0, end - self._next_batch))

    def _update_remaining(self) -> None:
        """Strike off what the last assignments got done."""
        assignments = self._assignments
        self._assignments = []
        if self._length is None or not assignments:
            return
        steps = [self._steps_of(assignment) for assignment in assignments]
        for assignment, done in zip(assignments, steps, strict=True):
            if done > assignment.start:
                self._next_batch = max(self._next_batch, assignment.batch_number(done - 1) + 1)
        left = []
        for assignment, done in zip(assignments, steps, strict=True):
            past_skipped = max(done, assignment.start + len(assignment.skipped))
            left.append(assignment.skipped[done - assignment.start :])
            left.append(np.arange(assignment.batch_number(past_skipped), self._next_batch, assignment.stride))
        self._skipped = np.sort(np.concatenate(left))


@dataclass(frozen=True)
class RunProgress:
    """How far a run has come. An ensemble counts by its slowest member that still trains, or else its furthest."""

    counters: SharedCounters
    schedulers: list[BatchScheduler]

    @property
    def is_done(self) -> bool:
        return all(scheduler.is_done for scheduler in self.schedulers)

    @property
    def steps(self) -> int:
        return self._count(Counter.STEPS)

    @property
    def samples(self) -> int:
        return self._count(Counter.SAMPLES)

    def first_and_recent_loss(self, slots: Sequence[int]) -> tuple[float, float] | None:
        """Of this call, over these learners. None if none of their steps had a loss."""
        rows = self.counters.table[list(slots)]
        rows = rows[rows[:, Counter.HAS_LOSS] > 0]
        if not len(rows):
            return None
        return float(np.median(rows[:, Counter.FIRST_LOSS])), float(rows[:, Counter.RECENT_LOSS].mean())

    def _count(self, counter: Counter) -> int:
        going = [scheduler.total(counter) for scheduler in self.schedulers if not scheduler.is_done]
        return min(going) if going else max(scheduler.total(counter) for scheduler in self.schedulers)
