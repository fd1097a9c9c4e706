"""Decides whose turn it is in a worker: that of a stack of like members, or of a learner alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hogwild.scheduling.scheduler import Assignment
from hogwild.tuning import stacking
from hogwild.tuning.chooser import Refusal
from hogwild.tuning.stacked_step import OnDivergence, StackedStep, has_compiled_step
from hogwild.tuning.stacking import STACKING
from hogwild.worker.learner import Learner


class Turn(NamedTuple):
    learners: Sequence[Learner]
    run: Callable[[float, float], None]
    """Its arguments are the last two of `TrainingLoop.run`."""


class Turns:
    def __init__(self, learners: Sequence[Learner], on_divergence: OnDivergence) -> None:
        self._on_divergence = on_divergence
        may_stack = len(learners) > 1 and learners[0].config.tune and not learners[0].config.compile
        self._groups = stacking.like_groups(learners) if may_stack else [[each] for each in learners]
        self._stacks: dict[Learner, StackedStep] = {}
        """By the first member of its group, whose chooser has the record of the whole group."""
        for group in self._groups:
            for learner in group[1:]:
                learner.chooser.share(STACKING, group[0].chooser)

    def next(self, busy: Sequence[Learner], assignments: dict[int, Assignment]) -> list[Turn]:
        open_work = {each: assignments[each.placement.slot] for each in busy}
        return [
            turn
            for group in self._groups
            for turn in self._turns_of(group[0], {each: open_work[each] for each in group if each in open_work})
        ]

    def unstack(self) -> None:
        for stack in self._stacks.values():
            stack.unstack()

    def _turns_of(self, first: Learner, work: dict[Learner, Assignment]) -> list[Turn]:
        record = first.chooser[STACKING]
        if has_compiled_step(work, record) and max(each.step.steps for each in work) >= record.next_check:
            record.refuse(Refusal("the compiled step is faster"))
        stacks = len(work) > 1 and not record.final
        # After a refusal all stop at the same step, from which the stack tries again.
        behind = stacks and record.reason and min(each.step.steps for each in work) < record.next_check
        if (stack := self._stacks.get(first)) and (behind or not stacks or stack.learners != list(work)):
            self._stacks.pop(first).unstack()
        if stacks and not behind:
            if first not in self._stacks:
                self._stacks[first] = StackedStep(list(work), record, self._on_divergence)
            return [Turn(list(work), partial(self._stacks[first].run, work))]
        if behind:
            work = {each: replace(own, end=min(own.end, record.next_check)) for each, own in work.items()}
        return [Turn([each], partial(self._run_alone, each, own)) for each, own in work.items()]

    def _run_alone(self, learner: Learner, assignment: Assignment, origin: float, until: float) -> None:
        try:
            learner.run(assignment, origin, until)
        except FloatingPointError as error:
            self._on_divergence(learner, error)
