"""A learner is everything that is private to one worker's training of one model."""

from collections.abc import Callable
from typing import Protocol

from hogwild.checkpoint.format import LearnerState
from hogwild.data.cursors import cursor_of
from hogwild.model.attributes import Attributes
from hogwild.runtime.randomness import PrivateRNG, derive_seed
from hogwild.scheduling.counters import CounterView, SharedCounters
from hogwild.scheduling.placement import Placement
from hogwild.scheduling.scheduler import Assignment
from hogwild.tuning.layout import LayoutStep
from hogwild.worker.loop import TrainingLoop
from hogwild.worker.optimizers import Optimizers
from hogwild.worker.stabilizer import HARMLESS_STALENESS, Stabilizer
from hogwild.worker.step import EagerStep
from hogwild.worker.task import Task, WorkerConfig
from hogwild.worker.update import Updater

StepFactory = Callable[[Task, Updater, WorkerConfig, Placement, CounterView], EagerStep]


class Trainable(Protocol):
    """A learner, or several that train as one."""

    def run(self, assignment: Assignment, origin: float, until: float) -> None:
        """As `TrainingLoop.run`."""


class Learner(Trainable):
    def __init__(
        self, task: Task, config: WorkerConfig, counters: SharedCounters, placement: Placement, build_step: StepFactory
    ) -> None:
        self.task, self.config, self.placement = task, config, placement
        self.counters = counters.view(placement)
        # The steps done keep a replacement from repeating the draws of the worker that it replaces.
        done = int(sum(self.counters.model_steps))
        self.random = PrivateRNG(derive_seed(config.seed, "learner", placement.member, placement.rank, done))
        with self.random.active():
            self.optimizers = Optimizers(task.model, task.optimizer, config.tune)
        self.cursor = cursor_of(task.source, placement, config.seed, config.epochs, self.counters.row)
        writers = len(placement.local_slots)
        stabilizer = Stabilizer(writers) if config.stabilize and writers - 1 > HARMLESS_STALENESS else None
        updater = Updater(dict(task.model.named_parameters()), self.optimizers.all, config.tune, stabilizer)
        self.step = build_step(task, updater, config, placement, self.counters)
        self.attributes = Attributes(task.model)
        self._loop = TrainingLoop(self.cursor, self.counters, config, stabilizer)

    def run(self, assignment: Assignment, origin: float, until: float) -> None:
        with self.random.active():
            self._loop.run(self.step, assignment, origin, until)
        self.step.bindings.refuse_new_tensors()

    def state_dict(self) -> LearnerState:
        return {
            "optimizers": self.optimizers.state_dict(),
            "random": self.random.state,
            "layout": [self.step.choice, self.step.trials] if isinstance(self.step, LayoutStep) else [None, []],
            "attributes": self.attributes.changed(),
        }

    def load_state_dict(self, state: LearnerState) -> None:
        self.optimizers.load_state_dict(state["optimizers"])
        self.random.state = state["random"] or self.random.state
        if isinstance(self.step, LayoutStep) and self.step.choice is None:
            self.step.choice, self.step.trials = state["layout"][0], list(state["layout"][1])
        self.attributes.load_changes(state["attributes"], self.config.device)
