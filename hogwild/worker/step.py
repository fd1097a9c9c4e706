"""A step turns one batch into one update of the weights."""

import math
import time
from dataclasses import dataclass
from typing import Any, Protocol

from hogwild.data import batches
from hogwild.model import losses
from hogwild.model.bindings import Bindings
from hogwild.scheduling.counters import Counter, CounterView
from hogwild.scheduling.placement import Placement
from hogwild.tuning.chooser import Chooser
from hogwild.worker.task import Task, WorkerConfig
from hogwild.worker.update import Updater

clock = time.monotonic


class Step(Protocol):
    def load(self, item: Any) -> tuple[Any, int]:
        """The batch for an item of the data, and its number of samples."""

    def __call__(self, batch: Any, rate_scale: float) -> tuple[float, float]:
        """Update the weights, with learning rates scaled. Returns the loss, and the seconds of the update alone."""


@dataclass(frozen=True)
class StepContext:
    """What a learner builds its step from."""

    task: Task
    updater: Updater
    config: WorkerConfig
    placement: Placement
    counters: CounterView
    chooser: Chooser


class EagerStep(Step):
    """Plain PyTorch, with a check that no NaN reaches the weights. Subclasses get the gradient in other ways."""

    def __init__(self, context: StepContext) -> None:
        self.task, self.updater, self.config = context.task, context.updater, context.config
        self.placement, self.counters = context.placement, context.counters
        self.bindings = Bindings(self.task.model)

    @property
    def steps(self) -> int:
        """Those that this learner has taken."""
        return int(self.counters.row[Counter.STEPS])

    def load(self, item: Any) -> tuple[Any, int]:
        batch, samples = load_batch(self.task, item)
        return batch if self.config.device.type == "cpu" else batches.move(batch, self.config.device), samples

    def __call__(self, batch: Any, rate_scale: float) -> tuple[float, float]:
        self.updater.clear()
        return self.finish(self.backward(batch), rate_scale)

    def finish(self, loss: float, rate_scale: float) -> tuple[float, float]:
        """The rest of a step whose gradient is in `.grad`."""
        computed = clock()
        self.update(self.updater, loss, rate_scale)
        self.bindings.keep_shared(sole_writer=len(self.placement.local_slots) == 1)
        return loss, clock() - computed

    def update(self, updater: Updater, loss: float, rate_scale: float) -> None:
        self._check_gradient(updater, loss)
        if self.config.clip_grad_norm is not None:
            updater.clip(self.config.clip_grad_norm)
        updater.step(rate_scale)

    def backward(self, batch: Any) -> float:
        """Leave the gradient in `.grad`, and return the loss."""
        loss = losses.scalar(self.task.loss(self.task.model, batch))
        loss.backward()
        return loss.item()

    def _check_gradient(self, updater: Updater, loss: float) -> None:
        if not updater.has_gradient():
            raise ValueError(
                "the loss reached no parameter of the model. Compute it with the `model` that is passed in."
            )
        name = updater.first_non_finite()
        if name or not math.isfinite(loss):
            what = f"the gradient of `{name}` holds NaN or infinity" if name else "the loss is not finite"
            raise FloatingPointError(
                f"{what} in {self.placement.name} at step {sum(self.counters.model_steps) + 1:.0f} (loss {loss:.4g}). "
                "The update was not applied. Look for bad samples, or lower the learning rate."
            )


def load_batch(task: Task, item: Any) -> tuple[Any, int]:
    return (task.source.load(item), len(item)) if task.source.load else (item, batches.count_samples(item))
