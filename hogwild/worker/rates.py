"""A learner's learning rates: the `schedule` that scales them, and the schedulers that set them."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from hogwild.runtime import internals
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.context import LearnerContext
from hogwild.worker.optimizers import Optimizers
from hogwild.worker.task import WorkerConfig

Advance = Callable[[int, float], object]
"""Takes a scheduler to this count, given the latest metric."""
_COUNTS = ("epoch", "step", "num_updates", "global_step", "iteration")
_METRICS = ("metric", "metrics")


class Rates:
    """Each learner has schedulers of its own, and before a step brings them up to the count of the whole model.

    So they need no saved state: after a resume they catch up in the same way.
    """

    def __init__(
        self,
        config: WorkerConfig,
        context: LearnerContext,
        optimizers: Optimizers,
        factory: Callable | None,
        batches: int | None,
        check_rate: Callable[[float, float], None],
    ) -> None:
        """`batches` are those of an epoch, if their number is known.

        `check_rate` is given a step's factor on the rates, and the highest rate that the number of workers bears.
        """
        self._config = config
        self._context = context
        self._optimizers = optimizers
        self._count = 0
        self._check_rate = check_rate
        built = factory(optimizers.built) if factory else []
        self._advances: list[Advance] = []
        for scheduler in built if isinstance(built, list | tuple) else [built]:
            self._check_optimizer(scheduler)
            self._check_length(scheduler, batches)
            self._advances.append(self._advance_of(scheduler))
            internals.allow_scheduler_step_first(scheduler.optimizer)
        if factory:
            optimizers.note_settings()

    def advance(self, assignment: Assignment) -> float:
        """Call it before each step. Returns the factor on the learning rates."""
        if self._advances:
            self._catch_up(assignment)
        scale = self._scale()
        if assignment.highest_rate < math.inf:
            self._check_rate(scale, assignment.highest_rate)
        return scale

    def _scale(self) -> float:
        schedule = self._config.schedule
        if schedule is None:
            return 1.0
        progress = self._context.progress
        scale = float(schedule(progress))
        if not 0 <= scale < math.inf:
            raise ValueError(f"schedule({progress}) returned {scale}; it must be finite and at least 0.")
        return scale

    def _catch_up(self, assignment: Assignment) -> None:
        every = self._config.scheduler_every
        if every == "step":
            target = self._context.step
        elif every == "epoch":
            target = self._context.worker.epoch
        else:
            target = len(assignment.scores)
        if target <= self._count:
            return
        with self._optimizers.scheduling():
            for done in range(self._count, target):
                metric = assignment.scores[done] if every == "evaluation" else math.nan
                for advance in self._advances:
                    advance(done + 1, metric)
        self._count = target

    def _advance_of(self, scheduler: Any) -> Advance:
        """Torch's count by themselves or follow a metric. Others, such as timm's, are told the count."""
        name = type(scheduler).__name__
        step = getattr(scheduler, "step", None)
        if self._config.scheduler_every == "step" and not getattr(scheduler, "t_in_epochs", True):
            step = getattr(scheduler, "step_update", step)
        if not callable(step):
            raise TypeError(f"`scheduler` returned a {name}, which has no method step().")
        parameters = inspect.signature(step).parameters.values()
        positional = [
            parameter
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        required = [parameter.name for parameter in positional if parameter.default is parameter.empty]
        if not required:
            return lambda count, metric: step()
        if len(required) == 1 and required[0] in _METRICS:
            self._check_metric(scheduler)
            return lambda count, metric: step(metric)
        if len(required) > 1 or required[0] not in _COUNTS:
            raise TypeError(
                f"the step() of this `scheduler`, a {name}, needs {', '.join(required)}, which train() cannot give. "
                "Wrap it in an object whose step() takes nothing, `epoch` or `metric`."
            )
        takes_metric = len(positional) > 1 and positional[1].name in _METRICS
        if takes_metric and self._config.scheduler_every == "evaluation":
            return step
        return lambda count, metric: step(count)

    def _check_optimizer(self, scheduler: Any) -> None:
        if not any(getattr(scheduler, "optimizer", None) is optimizer for optimizer in self._optimizers.all):
            raise TypeError(
                "scheduler(optimizer) must return a learning-rate scheduler of the optimizer that it is given, "
                f"or a list of them, not {scheduler!r:.80}."
            )

    def _check_metric(self, scheduler: Any) -> None:
        name = type(scheduler).__name__
        if self._config.scheduler_every != "evaluation" or self._config.metric is None:
            raise ValueError(f'{name} needs scheduler_every="evaluation", and `maximize` or `minimize`.')
        mode = "min" if self._config.minimize else "max"
        if getattr(scheduler, "mode", mode) != mode:
            raise ValueError(f"{name} gets the metric to {mode}imize, so build it with mode={mode!r}.")

    def _check_length(self, scheduler: Any, batches: int | None) -> None:
        """OneCycleLR raises once it is taken past its end."""
        config = self._config
        total = getattr(scheduler, "total_steps", None)
        if not isinstance(total, int) or config.scheduler_every != "step" or config.seconds or config.may_stop_early:
            return
        if config.epochs and not batches:
            return
        planned = min(config.steps or math.inf, (config.epochs or math.inf) * (batches or 1))
        if planned > total + 1:
            raise ValueError(
                f"this `scheduler` ends after {total:,} steps, but the run has {planned:,}. Build it with that many."
            )
