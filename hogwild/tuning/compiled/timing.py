"""When to compile. A run that repeats decides by counts of steps, and any other by the time that is left."""

import math
from typing import Protocol

from hogwild.tuning.compiled.cost import StepCost
from hogwild.worker.context import LearnerContext
from hogwild.worker.step import clock

FIRST_LOOK = 256
_MEASURED_SECONDS = 0.7


class Timing(Protocol):
    waits: bool
    """Whether training waits for the compiler. If not, it goes on eagerly until the code is there."""

    def next_look(self, cost: StepCost, steps: int) -> int:
        """The step at which to ask again, or 0 to trace the step now."""

    def start(self, cost: StepCost, steps: int) -> int:
        """After tracing: the step from which the compiled code is used."""

    def compiling_pays(self, cost: StepCost) -> bool:
        """Whether to begin compiling code that the cache lacks."""


class AtOnce(Timing):
    waits = True

    def next_look(self, cost: StepCost, steps: int) -> int:
        return 0

    def start(self, cost: StepCost, steps: int) -> int:
        return steps + 1

    def compiling_pays(self, cost: StepCost) -> bool:
        return True


class AtFixedStep(Timing):
    """Once the eager steps have cost several times what compiling does. The run's limits play no part in that, so
    a run that is extended switches where a longer run would have."""

    waits = True

    def __init__(self, context: LearnerContext, learners: int) -> None:
        self._context, self._learners = context, learners

    def next_look(self, cost: StepCost, steps: int) -> int:
        # Compiling begins halfway, so that the code is there in time.
        return half if steps < (half := self._switch(cost) // 2) else 0

    def start(self, cost: StepCost, steps: int) -> int:
        return max(steps + 1, self._switch(cost))

    def compiling_pays(self, cost: StepCost) -> bool:
        return (self._context.fraction() or 0) * self._switch(cost) < self._context.step + 1

    def _switch(self, cost: StepCost) -> int:
        return int(4 * cost.compiling_seconds / (cost.eager_seconds * self._learners))


class ByTimeLeft(Timing):
    """Even if the compiled step gains nothing, the run is then at most a quarter slower."""

    waits = False

    def __init__(self, context: LearnerContext, may_stop_early: bool) -> None:
        self._context, self._most_left = context, 2.0 if may_stop_early else math.inf
        self._first: tuple[float, float] | None = None

    def next_look(self, cost: StepCost, steps: int) -> int:
        self._first = self._first or (clock(), self._context.fraction() or 0)
        measured = clock() - self._first[0] >= _MEASURED_SECONDS
        return 0 if measured and self._seconds_left() >= 4 * cost.tracing_seconds else steps + FIRST_LOOK

    def start(self, cost: StepCost, steps: int) -> int:
        return steps + 1

    def compiling_pays(self, cost: StepCost) -> bool:
        return self._seconds_left() >= 2 * cost.compiling_seconds

    def _seconds_left(self) -> float:
        assert self._first is not None
        (started, then), now = self._first, self._context.fraction() or 0
        # Where the end is not in sight, a run is taken to go on for half as long again. A limit that a callback or
        # patience may cut short, such as a generous time-out, is believed only as far as the run has borne it out.
        return (clock() - started) * min((1 - now) / (now - then) if now > then else 0.5, self._most_left)
