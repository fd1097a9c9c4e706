"""A learner's learning rates: the `schedule` that scales them, and torch's schedulers that set them."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from hogwild.runtime import internals
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.context import NO_LENGTH, LearnerContext
from hogwild.worker.optimizers import Optimizers
from hogwild.worker.task import WorkerConfig


class Rates:
    """Each learner has schedulers of its own, and before a step brings them up to the count of the whole model.

    So they need no saved state: after a resume they catch up in the same way.
    """

    def __init__(
        self, config: WorkerConfig, context: LearnerContext, optimizers: Optimizers, factory: Callable | None
    ) -> None:
        self._config, self._context, self._optimizers, self._count = config, context, optimizers, 0
        built = factory(optimizers.built) if factory else []
        self._schedulers: list[Any] = list(built) if isinstance(built, list | tuple) else [built]
        for scheduler in self._schedulers:
            self._check(scheduler)
            internals.allow_scheduler_step_first(scheduler.optimizer)
        if factory:
            optimizers.note_settings()

    def advance(self, assignment: Assignment) -> float:
        """Call it before each step. Returns the factor on the learning rates."""
        if self._schedulers:
            self._catch_up(assignment)
        if (schedule := self._config.schedule) is None:
            return 1.0
        progress = self._context.progress
        if not 0 <= (scale := float(schedule(progress))) < math.inf:
            raise ValueError(f"schedule({progress}) returned {scale}; it must be finite and at least 0.")
        if scale == 0 and self._context.fraction() is None:  # the whole first epoch would learn nothing
            raise ValueError(NO_LENGTH)
        return scale

    def _catch_up(self, assignment: Assignment) -> None:
        every, context = self._config.scheduler_every, self._context
        target = (
            context.step if every == "step" else context.worker.epoch if every == "epoch" else len(assignment.scores)
        )
        if target <= self._count:
            return
        with self._optimizers.scheduling():
            for count in range(self._count, target):
                for scheduler in self._schedulers:
                    scheduler.step(*[assignment.scores[count]] if isinstance(scheduler, ReduceLROnPlateau) else [])
        self._count = target

    def _check(self, scheduler: Any) -> None:
        if not any(getattr(scheduler, "optimizer", None) is each for each in self._optimizers.all):
            raise TypeError(
                "scheduler(optimizer) must return a learning-rate scheduler of the optimizer that it is given, "
                f"or a list of them, not {scheduler!r:.80}."
            )
        if not isinstance(scheduler, ReduceLROnPlateau):
            return
        if self._config.scheduler_every != "evaluation" or self._config.metric is None:
            raise ValueError('ReduceLROnPlateau needs scheduler_every="evaluation", and `maximize` or `minimize`.')
        if scheduler.mode != (mode := "min" if self._config.minimize else "max"):
            raise ValueError(f"ReduceLROnPlateau gets the metric to {mode}imize, so build it with mode={mode!r}.")
