"""The points at which the workers rest for an evaluation, when `eval_every` counts steps or epochs."""

import math

from hogwild.config import Span
from hogwild.scheduling.scheduler import BatchScheduler


class EvalPoints:
    def __init__(self, every: Span, schedulers: list[BatchScheduler], is_scored: bool) -> None:
        """`is_scored` says whether a resumed run has had an evaluation at the step at which it stands."""
        self._every = every
        self._schedulers = schedulers
        done = min((scheduler.spans_done(every) for scheduler in schedulers if not scheduler.is_done), default=math.inf)
        done = min(done, max(scheduler.spans_done(every) for scheduler in schedulers))
        self._number = math.floor(done) + 1 if is_scored or not done else math.ceil(done)

    @property
    def next(self) -> Span:
        """From the start of the run."""
        return Span(self._number * self._every.count, self._every.in_epochs)

    @property
    def is_reached(self) -> bool:
        """By some model, and by all that still train."""
        reached = [scheduler.spans_done(self._every) >= self._number for scheduler in self._schedulers]
        return any(reached) and all(
            has_reached or scheduler.is_done for has_reached, scheduler in zip(reached, self._schedulers, strict=True)
        )

    def advance(self) -> None:
        self._number += 1
