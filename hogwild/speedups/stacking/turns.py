"""Like members take their turn together: one gradient for all, and then each member's own update."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from hogwild.data.cursors import END
from hogwild.jit.refusal import Refusal
from hogwild.jit.update.gradients import Gradients
from hogwild.jit.update.plain import is_known
from hogwild.scheduling.scheduler import Assignment
from hogwild.speedups.names import STACKING
from hogwild.speedups.stacking import likeness
from hogwild.speedups.stacking.batches import NOT_TENSORS, Batches, loader_of, take_batches
from hogwild.speedups.step import GatedStep, SourceError
from hogwild.verify.choice import Choice, choose
from hogwild.verify.gate import Gate, SpeedUp
from hogwild.verify.observation import Observation
from hogwild.worker.learner import Learner
from hogwild.worker.step import clock
from hogwild.worker.turns import OnDivergence, Turn, Turns


class StackingTurns(Turns):
    def __init__(self, learners: Sequence[Learner], on_divergence: OnDivergence) -> None:
        super().__init__(learners, on_divergence)
        self._groups = [_Group(group, reason, on_divergence) for group, reason in likeness.like_groups(learners)]

    def next(self, work: Mapping[Learner, Assignment]) -> list[Turn]:
        turns = []
        for group in self._groups:
            group_work = {learner: work[learner] for learner in group.all if learner in work}
            if len(group_work) < 2 or group.gate.is_refused:
                turns += super().next(group_work)
                continue
            reopens_at = group.gate.closed_until
            if min(learner.step.steps for learner in group_work) >= reopens_at:
                turns.append(Turn(list(group_work), partial(group.run, group_work)))
                continue
            # After a refusal all stop at the same step, from which the stack tries again.
            turns += super().next(
                {key: replace(part, end=min(part.end, int(reopens_at))) for key, part in group_work.items()}
            )
        return turns


class _Group:
    def __init__(self, learners: list[Learner], reason: Refusal | None, on_divergence: OnDivergence) -> None:
        self.all = learners
        self.learners: list[Learner] = []
        self.steps: list[GatedStep] = []
        self.given = Batches()
        self._on_divergence = on_divergence
        self._version = 0
        self._has_known_optimizers = False
        self.gate = Gate(STACKING, self._speed_up)
        if reason:
            self.gate.refuse(reason, 0)
        for learner in learners:
            _gated(learner).stack_gate = self.gate
        self._load = loader_of(_gated(learners[0]).columns, learners[0].config.device)

    def run(self, work: Mapping[Learner, Assignment], origin: float, until: float) -> None:
        self.learners = list(work)
        self.steps = list(map(_gated, work))
        self._version += 1
        self._has_known_optimizers = all(
            is_known(optimizer) for step in self.steps for optimizer in step.updater.optimizers
        )
        for learner in work:
            learner.context.origin = origin
            learner.step.begin_turn()
        halt = self.learners[0].counters.halt
        counters = self.learners[0].all_counters
        with torch.enable_grad():
            while not halt[0] and clock() < until and all(assignment.is_open(counters) for assignment in work.values()):
                steps = max(step.steps for step in self.steps)
                if steps < self.gate.closed_until:
                    break
                self._step(work, steps)

    def _step(self, work: Mapping[Learner, Assignment], steps: int) -> None:
        given = self.given = take_batches(work, self._load)
        scales = [
            self._rate_scale(learner, work[learner], item) for learner, item in zip(work, given.items, strict=True)
        ]
        if self.steps[0].runs_users_code or not self._has_known_optimizers:
            self._version += 1
        if given.kind == NOT_TENSORS:
            self.gate.refuse(Refusal(f"a batch holds {NOT_TENSORS}"), steps)
        choice = Choice() if given.stacked is None else self._choose(steps)
        if choice.source:
            self._step_together(self.gate, choice.source, scales, steps)
            return
        if choice.seen:  # the first member has begun its step
            self._finish(0, choice.seen.gradients, scales[0])
        for index in range(bool(choice.seen), len(work)):
            self._step_alone(index, scales[index])

    def _choose(self, steps: int) -> Choice:
        first = self.learners[0]
        with ExitStack() as stack:

            def observe() -> Observation:
                stack.enter_context(first.random.active())
                stack.enter_context(first.context.active())
                return self.steps[0].observe(self.given.batch_of(0))

            # A check needs a shape that all members have.
            return choose(self.gate, self.given, steps, self._version, None if self.given.odd else observe)

    def _step_together(self, gate: Gate, source: Callable, scales: list[float], steps: int) -> None:
        try:
            result = source(self.given.stacked)
        except SourceError as error:
            for index, scale in enumerate(scales):  # if a member's batch is at fault, this raises torch's own error
                self._step_alone(index, scale)
            gate.refuse(error.__cause__ if isinstance(error.__cause__, Exception) else error, steps)
            return
        for index, scale in enumerate(scales):
            if index not in self.given.odd:
                if result.random_states:
                    learner = self.learners[index]
                    learner.random.set_state_on(learner.config.device, result.random_states[index])
                self._finish(index, result.take(index), scale)
        for index in self.given.odd:
            self._step_alone(index, scales[index])

    def _step_alone(self, index: int, scale: float) -> None:
        if self.given.items[index] is END:
            return
        learner = self.learners[index]
        with learner.random.active(), learner.context.active():
            gradients = self.steps[index].gradients(self.given.batch_of(index))
        self._version += 1
        self._finish(index, gradients, scale)

    def _finish(self, index: int, gradients: Gradients | None, scale: float) -> None:
        learner = self.learners[index]
        step = self.steps[index]
        step.version += step.runs_users_code
        try:
            if not self._has_known_optimizers:  # the optimizer is the user's own code
                with learner.random.active(), learner.context.active():
                    loss, _ = step.finish(gradients, scale)
            else:
                loss, _ = step.finish(gradients, scale)
        except FloatingPointError as error:
            self._on_divergence(learner, error)
            return
        learner.loop.count(self.given.samples[index], loss, clock())

    def _rate_scale(self, learner: Learner, assignment: Assignment, item: object) -> float:
        if learner.rates is None or item is END:
            return 1.0
        with learner.context.active():
            return learner.rates.advance(assignment)

    def _speed_up(self) -> SpeedUp:
        from hogwild.speedups.stacking.speed_up import Stacking

        return Stacking(self)


def _gated(learner: Learner) -> GatedStep:
    assert isinstance(learner.step, GatedStep)
    return learner.step
