"""The step of like ensemble members, taken as one stack once that has matched their own eager steps."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hogwild.data.cursors import END
from hogwild.data.sources import IndexedSource
from hogwild.scheduling.counters import Counter
from hogwild.scheduling.scheduler import Assignment
from hogwild.tuning import stacking
from hogwild.tuning.chooser import Choice, Refusal, SpeedUp
from hogwild.tuning.compiled import COMPILED
from hogwild.tuning.fast_update import FastUpdater
from hogwild.tuning.observation import Observation
from hogwild.tuning.stack import Stack
from hogwild.tuning.stacked_batches import Batches, StackedCursor
from hogwild.tuning.trial import Sandbox, compare
from hogwild.worker.context import LearnerContext
from hogwild.worker.learner import Learner
from hogwild.worker.loop import TrainingLoop
from hogwild.worker.step import EagerStep, Step, clock
from hogwild.worker.update import Updater

OnDivergence = Callable[[Learner, FloatingPointError], None]


class StackedStep(Step):
    """During a turn the members count in private, since their weights reach shared memory only at its end."""

    def __init__(self, learners: list[Learner], record: SpeedUp, on_divergence: OnDivergence) -> None:
        self.learners, self._record, self._on_divergence, first = learners, record, on_divergence, learners[0]
        self._places, self._cursor, counters = (
            range(len(learners)),
            StackedCursor(learners),
            first.counters.private_copy(),
        )
        context = LearnerContext(first.placement, first.config, counters, self._cursor)
        self._loop = TrainingLoop(self._cursor, counters, context)
        self._stack: Stack | None = None
        self._generators = [torch.Generator() for _ in learners]
        self._draws, self._unchecked, self._unlike = False, True, _need_own_optimizers(learners)

    def run(self, assignments: dict[Learner, Assignment], origin: float, until: float) -> None:
        self._cursor.assignments = assignments
        for learner in self.learners:
            learner.context.counters, learner.context.origin = learner.counters.private_copy(), origin
            learner.cursor.row = learner.context.counters.row
        try:
            self._loop.run(self, Assignment(0, sys.maxsize), origin, until)
        finally:
            self._publish(self._places)
            for learner in self.learners:
                learner.context.counters, learner.cursor.row = learner.counters, learner.counters.row

    def is_ready(self) -> bool:
        """A turn ends after a refusal, and where the members may go over to the compiled step."""
        record, due = self._record, self._steps >= self._record.next_check
        return not (record.final or (record.reason and not due) or (due and has_compiled_step(self.learners, record)))

    def load(self, item: Batches) -> tuple[Batches, int]:
        return item, 0

    def __call__(self, given: Batches, rate_scale: float) -> tuple[float, float]:
        scales = [
            self._advance(each) if item is not END else 1.0
            for each, item in zip(self.learners, given.items, strict=True)
        ]
        choice = Choice.EAGER if given.stacked is None else self._record.choose(self._steps, given.shape)
        if given.shape is None and not any(each is END for each in given.items):
            self._record.refuse(Refusal("a batch holds more than dense tensors"))
        alone: Sequence[int] = self._places
        checks = choice is Choice.CHECK or (choice is Choice.FAST and self._unchecked)
        if checks and given.odd:  # a check needs a shape that all members have
            choice = Choice.EAGER
        elif checks and not self._check(given, scales):
            choice, alone = Choice.EAGER, alone[1:]
        if choice is Choice.EAGER or not self._step_together(given, scales):
            self.unstack()
            for place in alone:
                self._step_alone(place, given, scales[place])
        return 0.0, 0.0

    def unstack(self) -> None:
        """Give the members back all their state."""
        stack, self._stack = self._stack, None
        if stack:
            stack.unstack_weights(self._places)
            stack.unstack_optimizer_state(self._places)

    @property
    def _steps(self) -> int:
        return int(max(each.context.counters.row[Counter.STEPS] for each in self.learners))

    def _advance(self, learner: Learner) -> float:
        if learner.rates is None:
            return 1.0
        with learner.context.active():
            return learner.rates.advance(self._cursor.assignments[learner])

    def _step_together(self, given: Batches, scales: list[float]) -> bool:
        apart = self._unlike or len(set(scales)) > 1 or bool(given.odd)
        if self._stack and self._stack.apart != apart:
            self.unstack()
        stack = self._stack = self._stack or Stack(self.learners, apart)
        stack.unstack_optimizer_state(given.odd)
        self._publish(given.odd)
        try:
            losses = stack.step(given.stacked, scales, self._own_generators()).tolist()
        except Exception as error:  # if a member fails alone too, the error names it
            if not isinstance(error, FloatingPointError):
                self._record.refuse(error)
            for place in given.odd:
                stack.restack(place)
            return False
        for place, learner in enumerate(self.learners):
            if place in given.odd:
                self._step_alone(place, given, scales[place])
                stack.restack(place)
                continue
            if self._draws:
                learner.random.state["torch"] = self._generators[place].get_state()
            self._count(learner, given.samples[place], losses[place])
        return True

    def _step_alone(self, place: int, given: Batches, scale: float, begun: Observation | None = None) -> None:
        """The member must hold all its state."""
        learner = self.learners[place]
        learner.counters.row[:] = learner.context.counters.row
        if given.items[place] is END:
            return
        try:
            if begun:
                loss = learner.step.finish(begun.loss, scale)[0]
            else:
                with learner.random.active(), learner.context.active():
                    loss = learner.step(self._cursor.batch_of(given.items[place]), scale)[0]
        except FloatingPointError as error:
            self._on_divergence(learner, error)
            learner.context.counters.row[:] = learner.counters.row
            return
        self._count(learner, given.samples[place], loss)

    def _count(self, learner: Learner, samples: int, loss: float | None) -> None:
        row = learner.context.counters.row
        learner.context.commit(loss is not None)
        learner.cursor.mark_trained(samples)
        row[Counter.STEPS_WITHOUT_LOSS if loss is None else Counter.LOSS] += 1 if loss is None else loss
        row[Counter.SAMPLES] += samples
        row[Counter.STEPS] += 1

    def _own_generators(self) -> list[torch.Generator]:
        pairs = zip(self._generators, self.learners, strict=True) if self._draws else ()
        return [generator.set_state(learner.random.state["torch"]) for generator, learner in pairs]

    def _check(self, given: Batches, scales: list[float]) -> bool:
        """If it fails, the first member has taken this step alone, since it had begun it already."""
        self.unstack()
        self._publish(self._places)
        first, steps, is_due = self.learners[0], self._steps, self._steps >= self._record.next_check
        with first.random.active(), first.context.active():
            seen = Observation(first.step, self._cursor.batch_of(given.items[0]))
            if not self._record.check(steps, given.shape, partial(self._compare, seen, given)):
                self._step_alone(0, given, scales[0], seen)
                return False
            self._unchecked = False
            if first.compiled and is_due:  # not in the extra check after a resume, or the run would differ
                first.compiled.prepare(seen)
            return seen.undo()

    def _compare(self, seen: Observation, given: Batches) -> None:
        seen.refuse_side_effects()
        if seen.loss is None or seen.uses_worker:
            raise Refusal("a step logs values, returns None or calls current_worker()")
        if others := [name for name in seen.draws if name != "torch"]:
            raise Refusal(f"a step draws numbers from {others[0]}")
        stacking.refuse_unlike(self.learners)
        self._draws = bool(seen.draws)
        models = {f" of {each.placement.name}": each.task.model for each in self.learners}
        sandbox = Sandbox(models, [each for learner in self.learners for each in learner.optimizers.all], seen.leaves)

        def batch_of(place: int) -> Any:
            return seen.batch() if place == 0 else copy.deepcopy(self._cursor.batch_of(given.items[place]))

        def alone() -> dict[str, Tensor]:
            states = {}
            for place, learner in enumerate(self.learners):
                if isinstance(learner.step.updater, FastUpdater):
                    learner.step.updater.unfuse_copies()
                torch.set_rng_state(learner.random.state["torch"])
                loss = EagerStep.backward(learner.step, batch_of(place))
                learner.step.update(Updater(learner.optimizers.parameters, learner.optimizers.all), loss or 0.0, 1.0)
                states[f"the random state of {learner.placement.name}"] = torch.get_rng_state()
            return states if self._draws else {}

        def together() -> dict[str, Tensor]:
            stack, generators = Stack(self.learners, self._unlike), self._own_generators()
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop over the members
                stack.step(copy.deepcopy(given.stacked), [1.0] * len(self.learners), generators)
            stack.unstack_weights(self._places)
            stack.unstack_gradients()
            stack.unstack_optimizer_state(self._places)
            pairs = zip(self.learners, generators, strict=False)
            return {f"the random state of {learner.placement.name}": each.get_state() for learner, each in pairs}

        try:
            compare(sandbox.experiment(alone), sandbox.experiment(together))
        except FloatingPointError:  # that member is about to be stopped, and the others can try again
            self._record.next_check = self._steps + 1
            raise Refusal("a member has diverged", final=False) from None

    def _publish(self, places: Iterable[int]) -> None:
        """Weights and counts move together, so a replacement of this worker goes on from a whole state."""
        for place in places:
            if self._stack:
                self._stack.unstack_weights([place])
            learner = self.learners[place]
            learner.context.counters.row[Counter.HEARTBEAT] = clock()
            learner.counters.row[:] = learner.context.counters.row


def has_compiled_step(learners: Iterable[Learner], record: SpeedUp) -> bool:
    """Whether a check of the stack has had a member's step traced. The compiler has time until the next check."""
    return bool(record.shapes) and any((own := each.chooser[COMPILED]).shapes and not own.final for each in learners)


def _need_own_optimizers(learners: Sequence[Learner]) -> bool:
    def outline(learner: Learner) -> str:
        source, optimizers = learner.task.source, learner.optimizers.all
        settings = [{**group, "params": None} for each in optimizers for group in each.param_groups]
        counts = [[(len(own), float(own.get("step", 0))) for own in each.state.values() if own] for each in optimizers]
        return repr((settings, counts, source.size if isinstance(source, IndexedSource) else learner.placement.slot))

    return any(each.task.scheduler for each in learners) or len(set(map(outline, learners))) > 1
