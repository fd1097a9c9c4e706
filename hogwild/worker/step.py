"""A step is a source of the gradient, and then one update of the weights."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from torch.optim import Optimizer

from hogwild.checkpoint.format import SpeedUpState
from hogwild.context import active_context
from hogwild.data import batches
from hogwild.model import losses
from hogwild.model.bindings import Bindings
from hogwild.scheduling.counters import Counter, CounterView
from hogwild.scheduling.placement import Placement
from hogwild.worker import first_batch
from hogwild.worker.context import LearnerContext
from hogwild.worker.gradients import Gradients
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
        """False while it waits for the compiler."""
        return True

    def begin_turn(self) -> None:
        """Other code may have run since its last step."""
        return


class UpdateObserver(Protocol):
    def before_update(self, optimizers: Sequence[Optimizer]) -> None:
        """The gradients are in `.grad`. An optimizer that takes a closure may cause several calls for one update."""

    def after_update(self) -> None: ...


@dataclass(frozen=True)
class StepParts:
    """What a learner builds its step from."""

    task: Task
    updater: Updater
    config: WorkerConfig
    placement: Placement
    counters: CounterView
    context: LearnerContext
    optimizers: Optimizers


class EagerStep(Step):
    """Plain PyTorch."""

    def __init__(self, parts: StepParts) -> None:
        self.task = parts.task
        self.updater = parts.updater
        self.config = parts.config
        self.placement = parts.placement
        self.counters = parts.counters
        self.context = parts.context
        self.bindings = Bindings(self.task.model)
        self.writers = len(self.placement.local_slots)
        """How many workers of this node train now."""
        self.observer: UpdateObserver | None = None
        self._has_seen_batch = False

    @property
    def steps(self) -> int:
        """Those that this learner has taken."""
        return int(self.counters.row[_STEPS])

    def load(self, item: Any) -> tuple[Any, int]:
        self.bindings.before_step(sole_writer=self.writers == 1)
        batch, samples = load_batch(self.task, item)
        if self.config.device.type != "cpu":
            batch = batches.move(batch, self.config.device)
        return batch, samples

    def __call__(self, batch: Any, rate_scale: float) -> Outcome:
        return self.finish(self.gradients(batch), rate_scale)

    def run_eagerly(self, batch: Any, rate_scale: float) -> Outcome:
        """A step that runs the user's code, whatever faster source there is."""
        return self.finish(self.gradients(batch), rate_scale)

    def rehearse(self, batch: Any) -> None:
        """The user's part of a step, for a trial in a sandbox."""
        self.gradients(batch)

    @contextmanager
    def observed_by(self, observer: UpdateObserver) -> Iterator[None]:
        self.observer = observer
        try:
            yield
        finally:
            self.observer = None

    def gradients(self, batch: Any) -> Gradients | None:
        """None if the loss skips this batch."""
        self.updater.clear()
        if self._has_seen_batch:
            return differentiate(self.task.loss(self.task.model, batch))
        with self.checking_first(batch):
            returned = self.task.loss(self.task.model, batch)
        return differentiate(returned)

    def finish(self, gradients: Gradients | None, rate_scale: float) -> Outcome:
        computed = clock()
        if gradients is not None and self.observer:
            self.observer.before_update(self.updater.optimizers)
            try:
                self.update(gradients, rate_scale)
            finally:
                self.observer.after_update()
        elif gradients is not None:
            self.update(gradients, rate_scale)
        if gradients is None or gradients.parameters is None:  # the user's code has run
            self.keep_shared()
        return None if gradients is None else gradients.loss, clock() - computed

    def update(self, gradients: Gradients, rate_scale: float) -> None:
        self.updater(gradients, rate_scale)

    def keep_shared(self) -> None:
        self.bindings.keep_shared(sole_writer=self.writers == 1)

    @contextmanager
    def checking_first(self, batch: Any) -> Iterator[None]:
        with nullcontext() if self._has_seen_batch else first_batch.checked(batch):
            yield
        self._has_seen_batch = True

    def warm_up(self) -> None:
        """Load what the steps will need, before the run's clock starts."""
        self.updater.warm_up()

    def state_dict(self) -> dict[str, SpeedUpState]:
        return {}

    def load_state_dict(self, states: dict[str, SpeedUpState]) -> None:
        """The records of the speed-ups."""

    def close(self) -> None:
        """End whatever processes it has started."""


def differentiate(returned: Any) -> Gradients | None:
    """From what a loss function has returned to gradients in `.grad`."""
    loss, extras = losses.split(returned)
    if extras:
        active_context().log(extras)
    if loss is None:
        return None
    loss.backward()
    return Gradients(loss.item())


def load_batch(task: Task, item: Any) -> tuple[Any, int]:
    if task.source.load:
        return task.source.load(item), len(item)
    return item, batches.count_samples(item)
