"""A step turns one batch into one update of the weights."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from hogwild.context import active_context
from hogwild.data import batches
from hogwild.model import losses
from hogwild.model.bindings import Bindings
from hogwild.scheduling.counters import Counter, CounterView
from hogwild.scheduling.placement import Placement
from hogwild.tuning.chooser import Chooser
from hogwild.worker import first_batch
from hogwild.worker.context import LearnerContext
from hogwild.worker.optimizers import Optimizers
from hogwild.worker.task import Task, WorkerConfig
from hogwild.worker.update import Updater

clock = time.monotonic
_STEPS = int(Counter.STEPS)
Outcome = tuple[float | None, float]
"""A step's loss, if it has one, and the seconds of its update alone."""


class Step(Protocol):
    def load(self, item: Any) -> tuple[Any, int]:
        """The batch for an item of the data, and its number of samples."""

    def __call__(self, batch: Any, rate_scale: float) -> Outcome:
        """Update the weights, with learning rates scaled."""

    def is_ready(self) -> bool:
        """False while it waits for something, such as the compiler."""
        return True

    def begin_turn(self) -> None:
        """Other code may have run since its last step."""
        return


@dataclass(frozen=True)
class StepParts:
    """What a learner builds its step from."""

    task: Task
    updater: Updater
    config: WorkerConfig
    placement: Placement
    counters: CounterView
    chooser: Chooser
    context: LearnerContext
    optimizers: Optimizers


class EagerStep(Step):
    """Plain PyTorch, with a check that no NaN reaches the weights. Subclasses get the gradient in other ways."""

    def __init__(self, parts: StepParts) -> None:
        self.task, self.updater, self.config = parts.task, parts.updater, parts.config
        self.placement, self.counters, self.context = parts.placement, parts.counters, parts.context
        self.bindings = Bindings(self.task.model)
        self._has_seen_batch = False

    @property
    def steps(self) -> int:
        """Those that this learner has taken."""
        return int(self.counters.row[_STEPS])

    def load(self, item: Any) -> tuple[Any, int]:
        batch, samples = load_batch(self.task, item)
        return batch if self.config.device.type == "cpu" else batches.move(batch, self.config.device), samples

    def __call__(self, batch: Any, rate_scale: float) -> Outcome:
        self.updater.clear()
        return self.finish(self.backward(batch), rate_scale)

    def finish(self, loss: float | None, rate_scale: float) -> Outcome:
        """The rest of a step whose gradient is in `.grad`."""
        computed = clock()
        if loss is not None:
            with self.marking_rows(self.updater):
                self.update(self.updater, loss, rate_scale)
        self.keep_shared()
        return loss, clock() - computed

    def marking_rows(self, updater: Updater) -> AbstractContextManager:
        return self.task.touched.marking(updater.optimizers) if self.task.touched else nullcontext()

    def why_not_compiled(self) -> str | None:
        return None if self.config.device.type == "cpu" else "it is compiled for the CPU only"

    def keep_shared(self) -> None:
        self.bindings.keep_shared(sole_writer=len(self.placement.local_slots) == 1)

    def update(self, updater: Updater, loss: float, rate_scale: float) -> None:
        if not updater.has_gradient():
            raise ValueError(
                "the loss reached no parameter of the model. Compute it with the `model` that is passed in."
            )
        self.check_and_clip(updater, loss)
        updater.step(rate_scale)

    def backward(self, batch: Any) -> float | None:
        """Leave the gradient in `.grad`, and return the loss."""
        if self._has_seen_batch:
            return self.differentiate(self.task.loss(self.task.model, batch))
        with self.checking_first(batch):
            return self.differentiate(self.task.loss(self.task.model, batch))

    @contextmanager
    def checking_first(self, batch: Any) -> Iterator[None]:
        with nullcontext() if self._has_seen_batch else first_batch.checked(batch):
            yield
        self._has_seen_batch = True

    def differentiate(self, returned: Any) -> float | None:
        loss, extras = losses.split(returned)
        if extras:
            active_context().log(extras)
        if loss is None:
            return None
        loss.backward()
        return loss.item()

    def check_and_clip(self, updater: Updater, loss: float | None) -> None:
        name = updater.first_non_finite()
        if name or not math.isfinite(loss or 0):
            what = f"the gradient of `{name}` holds NaN or infinity" if name else "the loss is not finite"
            raise FloatingPointError(
                f"{what} in {self.placement.name} at step {sum(self.counters.model_steps) + 1:.0f}"
                f"{'' if loss is None else f' (loss {loss:.4g})'}. "
                "The update was not applied. Look for bad samples, or lower the learning rate."
            )
        if self.config.clip_grad_norm is not None:
            updater.clip(self.config.clip_grad_norm)


def load_batch(task: Task, item: Any) -> tuple[Any, int]:
    return (task.source.load(item), len(item)) if task.source.load else (item, batches.count_samples(item))
