"""A step computes the gradient and updates the weights: by a replay if there is one, and otherwise eagerly."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from hogwild import context
from hogwild.data import batches
from hogwild.data.columns import Columns
from hogwild.data.sources import IndexedSource
from hogwild.data.streams import PerWorkerSource
from hogwild.jit import seams
from hogwild.jit.replayer import NOT_REPLAYED
from hogwild.jit.schedule import SpeedUpState
from hogwild.jit.update.checked import CheckedUpdate
from hogwild.jit.update.gradients import Gradients
from hogwild.jit.update.plain import Updater
from hogwild.model import losses
from hogwild.model.bindings import Bindings
from hogwild.scheduling.counters import Counter, CounterView
from hogwild.scheduling.placement import Placement
from hogwild.worker import first_batch
from hogwild.worker.context import LearnerContext
from hogwild.worker.optimizers import Optimizers
from hogwild.worker.replayed import StepReplay, Unloaded
from hogwild.worker.slowness import SlownessWatch
from hogwild.worker.task import Task, WorkerConfig

FUSED = "fused optimizer"
REPLAYED = "replayed step"
_WORK_FOR_THREADS = 3e7
"""Weights times samples. A smaller eager step gains nothing from torch's threads."""
clock = time.monotonic
_STEPS = int(Counter.STEPS)
Outcome = tuple[float | None, float]
"""A step's loss, if it has one, and the seconds of its update alone."""


class Step(Protocol):
    def load(self, item: Any) -> tuple[Any, int]:
        """The batch for an item of the data, and its number of samples."""

    def __call__(self, batch: Any, rate_scale: float) -> Outcome:
        """Update the weights, with learning rates scaled."""

    def begin_turn(self) -> None:
        """Other code may have run since its last step."""
        return None

    def end_turn(self) -> None:
        """Other code may run before its next step."""
        return None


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


class LossStep(Step):
    """The step around the user's `loss`."""

    def __init__(self, parts: StepParts) -> None:
        self.task = parts.task
        self.updater = parts.updater
        self.config = config = parts.config
        self.placement = parts.placement
        self.counters = parts.counters
        self.context = parts.context
        self.bindings = Bindings(self.task.model)
        self.writers = len(self.placement.local_slots)
        """How many workers of this node train now."""
        self.spans_nodes = self.placement.local_slots != self.placement.model_slots
        self.threads = 1
        """How many CPUs it may use now."""
        self.observer: UpdateObserver | None = None
        self.version = 0
        """Grows whenever the user's code may have run, and so may have changed something."""
        load = self.task.source.load
        self.columns = load if isinstance(load, Columns) and load.is_dense else None
        self.runs_users_code = (
            self.columns is None or self.task.source.runs_users_code or bool(config.schedule or self.task.scheduler)
        )
        """Between two steps."""
        self.is_tuned = config.device.type == "cpu" and (config.tune or config.compile is True)
        self.checked_update = CheckedUpdate(self.updater, self.is_tuned)
        self.replay: StepReplay | None = None
        self.rate_scale = 1.0
        self.update_seconds = 0.0
        self._slowness = SlownessWatch(
            self.context, len(self.updater.named), isinstance(self.task.source, PerWorkerSource)
        )
        self._weights = _multiplied_weights(self.task.model)
        self._has_seen_batch = False
        self._has_run_eagerly = True

    @property
    def steps(self) -> int:
        """Those that this learner has taken."""
        return int(self.counters.row[_STEPS])

    def enable_replay(self) -> None:
        roots = {"model": self.task.model, "loss": self.task.loss, **self.further_roots()}
        can_abandon = isinstance(self.task.source, IndexedSource)  # a stream would not give the batch again
        must_stop = self.context.must_stop if can_abandon else bool
        self.replay = StepReplay(self.recorded, roots, self.columns, self.config.compile is True, must_stop)

    def further_roots(self) -> dict[str, Any]:
        return {"optimizer.param_groups": tuple(self.updater.named.values())}

    def begin_turn(self) -> None:
        self.version += 1
        self.bindings.begin_turn()

    def end_turn(self) -> None:
        if self.replay:
            self.replay.settle()
            self._slowness.look(self.replay.replayer)
        self.bindings.end_turn()

    def load(self, item: Any) -> tuple[Any, int]:
        unloaded = self.replay.unloaded(item) if self.replay else None
        return (unloaded, unloaded.samples) if unloaded else self.load_now(item)

    def load_now(self, item: Any) -> tuple[Any, int]:
        # What other nodes have counted is added to a buffer at any moment, as another worker's count is.
        self.bindings.before_step(sole_writer=self.writers == 1 and not self.spans_nodes)
        batch, samples = load_batch(self.task, item)
        if self.config.device.type != "cpu":
            batch = batches.move(batch, self.config.device)
        if self.replay:
            self.replay.samples = samples
        return batch, samples

    def __call__(self, batch: Any, rate_scale: float) -> Outcome:
        self.version += self.runs_users_code
        replay = self.replay
        if replay is None:
            return self.run_unreplayed(batch, rate_scale)
        self.rate_scale = rate_scale
        self.update_seconds = 0.0
        if type(batch) is Unloaded:
            loss: Any = NOT_REPLAYED if self._has_run_eagerly else replay.repeat(batch, self.version)
            if loss is not NOT_REPLAYED:
                return loss, self.update_seconds
            batch, _ = self.load_now(batch.item)
        if self._has_run_eagerly and not replay.is_closed:
            self.before_replay()
            self._has_run_eagerly = False
        loss = replay(batch)
        if loss is not NOT_REPLAYED:
            if replay.replayer.latest and replay.replayer.latest.assigns:
                self.keep_shared()
            return loss, self.update_seconds
        if self.threads > 1 and replay.replayer.has_given_up and self._weights * replay.samples >= _WORK_FOR_THREADS:
            torch.set_num_threads(self.threads)
            try:
                return self.run_unreplayed(batch, rate_scale)
            finally:
                torch.set_num_threads(self.config.threads)
        return self.run_unreplayed(batch, rate_scale)

    def run_unreplayed(self, batch: Any, rate_scale: float) -> Outcome:
        return self.run_eagerly(batch, rate_scale)

    def run_eagerly(self, batch: Any, rate_scale: float) -> Outcome:
        """A step that runs the user's code, whatever faster way there is."""
        return self.finish(self.gradients(batch), rate_scale)

    def before_replay(self) -> None:
        self.updater.clear()

    def recorded(self, batch: Any) -> Any:
        """What `jit` rehearses. It gives the loss as a number."""
        rehearsal = seams.this_thread.rehearsal
        assert rehearsal is not None
        loss, extras = losses.split(self.task.loss(self.task.model, batch))
        context.log(extras)
        if loss is None:
            return None
        loss.backward()
        number = rehearsal.number_of(loss)
        rehearsal.update(self.updater.optimizers, self._apply, number)
        self.updater.clear()
        return number

    def _apply(self, gradients: Gradients) -> None:
        started = clock()
        if not self.checked_update(gradients, self.rate_scale, self.version):
            self.note_users_code()
        self.update_seconds += clock() - started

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
        self.note_eager_call()
        self.updater.clear()
        if self._has_seen_batch:
            return differentiate(self.task.loss(self.task.model, batch))
        with self.checking_first(batch):
            returned = self.task.loss(self.task.model, batch)
        return differentiate(returned)

    def finish(self, gradients: Gradients | None, rate_scale: float) -> Outcome:
        computed = clock()
        is_eager = gradients is None or gradients.parameters is None
        self.version += is_eager
        if gradients is not None:
            if self.observer:
                self.observer.before_update(self.updater.optimizers)
            try:
                is_eager |= not self.checked_update(gradients, rate_scale, self.version)
            finally:
                if self.observer:
                    self.observer.after_update()
        if is_eager:
            self.note_users_code()
        return None if gradients is None else gradients.loss, clock() - computed

    def note_users_code(self) -> None:
        """It has run, if only in an optimizer or a hook."""
        self.version += 1
        self.keep_shared()

    def note_eager_call(self) -> None:
        self._has_run_eagerly = True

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
        """The records of the speed-ups."""
        states = {FUSED: self.update_state(), REPLAYED: self.replay.state_dict() if self.replay else None}
        return {name: state for name, state in states.items() if state}

    def update_state(self) -> SpeedUpState | None:
        return self.checked_update.state_dict()

    def load_state_dict(self, states: dict[str, SpeedUpState]) -> None:
        if self.replay and REPLAYED in states:
            self.replay.replayer.load_state_dict(states[REPLAYED])


def _multiplied_weights(model: nn.Module) -> int:
    """A table's are only looked up."""
    layers = [layer for layer in model.modules() if not isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    return sum(parameter.numel() for layer in layers for parameter in layer.parameters(recurse=False))


def differentiate(returned: Any) -> Gradients | None:
    """From what a loss function has returned to gradients in `.grad`."""
    loss, extras = losses.split(returned)
    if extras:
        context.log(extras)
    if loss is None:
        return None
    loss.backward()
    return Gradients(loss.item())


def load_batch(task: Task, item: Any) -> tuple[Any, int]:
    if task.source.load:
        return task.source.load(item), len(item)
    return item, batches.count_samples(item)
