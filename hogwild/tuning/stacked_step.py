"""The step of a worker's ensemble members, taken as one stack once that has matched their own eager steps."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.data import batches
from hogwild.data.cursors import Cursor
from hogwild.data.sources import Columns
from hogwild.scheduling.counters import Counter
from hogwild.scheduling.scheduler import Assignment
from hogwild.tuning import stacking
from hogwild.tuning.chooser import Choice, Refusal
from hogwild.tuning.compiled import COMPILED
from hogwild.tuning.fast_update import FastUpdater
from hogwild.tuning.observation import Observation
from hogwild.tuning.stack import Stack
from hogwild.tuning.trial import Sandbox, compare
from hogwild.worker.context import LearnerContext
from hogwild.worker.learner import Learner, Trainable
from hogwild.worker.loop import TrainingLoop
from hogwild.worker.step import EagerStep, Step
from hogwild.worker.update import Updater

STACKING = "stacking"


class _StackedCursor(Cursor):
    """Equal steps give equal batch numbers, so one assignment serves all members."""

    def __init__(self, learners: Sequence[Learner]) -> None:
        self._cursors = [learner.cursor for learner in learners]

    @property
    def epoch(self) -> int:
        return self._cursors[0].epoch

    def take(self, assignment: Assignment, steps: int) -> np.ndarray:
        return np.stack([cursor.take(assignment, steps) for cursor in self._cursors])

    def mark_trained(self, samples: int) -> None:
        """The step count alone tells the position."""

    def fraction(self, steps: float) -> float | None:
        return self._cursors[0].fraction(steps)

    def close(self) -> None:
        """The members close their own."""


class _TakeTurns(Exception):
    """Ends the stack's turn before a step. The members go on alone."""


class StackedStep(Step, Trainable):
    def __init__(self, learners: Sequence[Learner], columns: Columns) -> None:
        self._learners, self._first = learners, learners[0]
        self.speed_up = self._first.chooser[STACKING]
        device = self._first.config.device
        on_device = [torch.as_tensor(each).to(device) for each in columns.columns] if device.type != "cpu" else None
        self._columns = Columns(on_device or columns.columns, columns.bundle)
        self._counters = self._first.counters.private_copy()
        cursor, config = _StackedCursor(learners), self._first.config
        context = LearnerContext(self._first.placement, config, self._counters, cursor)
        self._loop = TrainingLoop(cursor, self._counters, config, context)
        self._loss_sums = torch.zeros(len(learners), dtype=torch.float64, device=device)
        self._stack: Stack | None = None
        self.alone_until = 0

    def run(self, assignment: Assignment, origin: float, until: float) -> None:
        self._counters.row[:] = self._first.counters.row
        try:
            with suppress(_TakeTurns):
                self._loop.run(self, assignment, origin, until)
        finally:
            self._publish()

    def load(self, item: np.ndarray) -> tuple[Any, int]:
        batch = batches.map_tensors(self._columns(item.reshape(-1)), lambda each: each.unflatten(0, item.shape))
        return (batch, item), item.shape[1]

    def __call__(self, batch: tuple[Any, np.ndarray], rate_scale: float) -> tuple[float, float]:
        """Each member's loss is published with its weights."""
        (stacked, rows), steps = batch, int(self._counters.row[Counter.STEPS])
        choice = self.speed_up.choose(steps, rows.shape[1])
        if choice is Choice.EAGER:
            self.alone_until = steps + 1
            self.unstack()
            raise _TakeTurns
        if choice is Choice.CHECK and not self._check(rows, steps, rate_scale):
            return 0.0, 0.0
        self._stack = self._stack or Stack(self._learners)
        try:
            self._loss_sums += self._stack.step(stacked, rate_scale)
        except Exception as error:  # if a member fails alone too, the error names it
            self.speed_up.refuse(error)
            self.unstack()
            raise _TakeTurns from None
        return 0.0, 0.0

    def unstack(self) -> None:
        """Give the members back all their state."""
        stack, self._stack = self._stack, None
        if stack:
            stack.unstack_weights()
            stack.unstack_optimizer_state()

    def _check(self, rows: np.ndarray, steps: int, rate_scale: float) -> bool:
        """If it fails, the members take this step alone, since the first has begun it already."""
        self.unstack()
        self._publish()
        first, *others = self._learners
        with first.random.active(), first.context.active():
            seen = Observation(first.step, first.step.load(rows[0])[0])
            if self.speed_up.check(steps, rows.shape[1], partial(self._compare, seen, rows)):
                return seen.undo()
            self._note_alone(0, first.step.finish(seen.loss, rate_scale)[0])
        for place, learner in enumerate(others, 1):
            with learner.random.active(), learner.context.active():
                self._note_alone(place, learner.step(learner.step.load(rows[place])[0], rate_scale)[0])
        return False

    def _note_alone(self, place: int, loss: float | None) -> None:
        self._learners[place].context.commit()
        self._learners[place].counters.row[Counter.STEPS_WITHOUT_LOSS] += loss is None
        self._loss_sums[place] += loss or 0.0

    def _compare(self, seen: Observation, rows: np.ndarray) -> None:
        seen.refuse_side_effects()
        if seen.uses_worker:
            raise Refusal("a step logs values or calls current_worker()")
        if seen.draws:
            raise Refusal("a step draws random numbers, as dropout does")
        stacking.refuse_unlike(self._learners)
        models = {f" of {each.placement.name}": each.task.model for each in self._learners}
        sandbox = Sandbox(models, [each for learner in self._learners for each in learner.optimizers.all], seen.leaves)

        def alone() -> dict[str, Tensor]:
            for learner, own_rows in zip(self._learners, rows, strict=True):
                step = learner.step
                if isinstance(step.updater, FastUpdater):
                    step.updater.unfuse_copies()
                loss = EagerStep.backward(step, step.load(own_rows)[0])
                step.update(Updater(learner.optimizers.parameters, learner.optimizers.all), loss or 0.0, 1.0)
            return {}

        def together() -> dict[str, Tensor]:
            stack = Stack(self._learners)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop over the members
                stack.step(self.load(rows)[0][0], 1.0)
            stack.unstack_weights()
            stack.unstack_gradients()
            stack.unstack_optimizer_state()
            return {}

        compare(sandbox.experiment(alone), sandbox.experiment(together))

    def _publish(self) -> None:
        """Weights and counts move together, so a replacement of this worker goes on from a whole state."""
        if self._stack:
            self._stack.unstack_weights()
        own, losses = self._counters.row, self._loss_sums.tolist()
        self._loss_sums.zero_()
        for learner, loss in zip(self._learners, losses, strict=True):
            row = learner.counters.row
            row[Counter.LOSS] += loss
            for counter in (Counter.SAMPLES, Counter.HEARTBEAT, Counter.STEPS):
                row[counter] = own[counter]


class Turns:
    """Decides whose turn it is in a worker: the stack's, or each learner's."""

    def __init__(self, learners: Sequence[Learner]) -> None:
        self._learners = learners
        self._stacked: StackedStep | None = None
        if len(learners) > 1 and learners[0].config.tune and not learners[0].config.compile:
            try:
                self._stacked = StackedStep(learners, stacking.columns_to_stack(learners))
            except Refusal as refusal:
                learners[0].chooser[STACKING].refuse(refusal)

    def next(self, busy: Sequence[Learner], assignments: dict[int, Assignment]) -> list[tuple[Trainable, Assignment]]:
        own = [(each, assignments[each.placement.slot]) for each in busy]
        if self._stacked is None or self._stacked.speed_up.final:
            return list(own)
        counts, speed_up = [each.step.steps for each in self._learners], self._stacked.speed_up
        # Members that are alone all stop at the same step, from which the stack tries again.
        alone_until = max(*counts, speed_up.next_check if speed_up.reason else self._stacked.alone_until)
        if min(counts) >= alone_until:
            if self._learners[0].config.compile is None and not speed_up.reason:
                self._learners[0].chooser[COMPILED].reason = "a stack serves the members of a run this short"
            return [(self._stacked, own[0][1])]
        return [(each, replace(work, end=min(work.end, alone_until))) for each, work in own]

    def unstack(self) -> None:
        if self._stacked:
            self._stacked.unstack()
