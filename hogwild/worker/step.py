"""A step turns one batch into one update of the weights."""

import math
import time
from typing import Any, Protocol

from hogwild.data import batches
from hogwild.model import losses
from hogwild.model.bindings import Bindings
from hogwild.scheduling.counters import CounterView
from hogwild.scheduling.placement import Placement
from hogwild.worker.task import Task, WorkerConfig
from hogwild.worker.update import Updater

clock = time.monotonic


class Step(Protocol):
    def load(self, item: Any) -> tuple[Any, int]:
        """The batch for an item of the data, and its number of samples."""

    def __call__(self, batch: Any, rate_scale: float) -> tuple[float, float]:
        """Update the weights, with learning rates scaled. Returns the loss, and the seconds of the update alone."""


class EagerStep(Step):
    """Plain PyTorch, with a check that no NaN reaches the weights. Subclasses get the gradient in other ways."""

    def __init__(
        self, task: Task, updater: Updater, config: WorkerConfig, placement: Placement, counters: CounterView
    ) -> None:
        self.task, self.updater, self.config, self.placement, self.counters = task, updater, config, placement, counters
        self.bindings = Bindings(task.model)

    def load(self, item: Any) -> tuple[Any, int]:
        batch, samples = load_batch(self.task, item)
        return batch if self.config.device.type == "cpu" else batches.move(batch, self.config.device), samples

    def __call__(self, batch: Any, rate_scale: float) -> tuple[float, float]:
        self.updater.clear()
        loss = self.backward(batch)
        computed = clock()
        self._check_gradient(loss)
        if self.config.clip_grad_norm is not None:
            self.updater.clip(self.config.clip_grad_norm)
        self.updater.step(rate_scale)
        self.bindings.keep_shared(sole_writer=len(self.placement.local_slots) == 1)
        return loss, clock() - computed

    def backward(self, batch: Any) -> float:
        """Leave the gradient in `.grad`, and return the loss."""
        loss = losses.scalar(self.task.loss(self.task.model, batch))
        loss.backward()
        return loss.item()

    def _check_gradient(self, loss: float) -> None:
        if not self.updater.has_gradient():
            raise ValueError(
                "the loss reached no parameter of the model. Compute it with the `model` that is passed in."
            )
        name = self.updater.first_non_finite()
        if name or not math.isfinite(loss):
            what = f"the gradient of `{name}` holds NaN or infinity" if name else "the loss is not finite"
            raise FloatingPointError(
                f"{what} in {self.placement.name} at step {sum(self.counters.model_steps) + 1:.0f} (loss {loss:.4g}). "
                "The update was not applied. Look for bad samples, or lower the learning rate."
            )


def load_batch(task: Task, item: Any) -> tuple[Any, int]:
    return (task.source.load(item), len(item)) if task.source.load else (item, batches.count_samples(item))
