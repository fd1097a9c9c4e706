"""The learners of one worker take turns."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.learner import Learner

OnDivergence = Callable[[Learner, FloatingPointError], None]


class Turn(NamedTuple):
    learners: Sequence[Learner]
    run: Callable[[float, float], None]
    """Its arguments are the last two of `TrainingLoop.run`."""


class Turns:
    """Each learner alone."""

    def __init__(self, learners: Sequence[Learner], on_divergence: OnDivergence) -> None:
        self.on_divergence = on_divergence

    def next(self, work: Mapping[Learner, Assignment]) -> list[Turn]:
        """One round, in which each of these learners has a turn."""
        return [Turn([learner], partial(self._run_alone, learner, assignment)) for learner, assignment in work.items()]

    def _run_alone(self, learner: Learner, assignment: Assignment, origin: float, until: float) -> None:
        try:
            learner.run(assignment, origin, until)
        except FloatingPointError as error:
            self.on_divergence(learner, error)


TurnsFactory = Callable[[Sequence[Learner], OnDivergence], Turns]
