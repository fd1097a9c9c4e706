"""A learner is everything that is private to one worker's training of one model."""

import time
from collections.abc import Callable
from dataclasses import replace

from hogwild.checkpoint.format import LearnerState
from hogwild.data.cursors import cursor_of
from hogwild.data.generators import generators_in
from hogwild.data.sources import IndexedSource
from hogwild.model.attributes import extra_state
from hogwild.runtime.randomness import PrivateRNG, derive_seed
from hogwild.scheduling.counters import SharedCounters
from hogwild.scheduling.placement import Placement
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.context import LearnerContext
from hogwild.worker.loop import TrainingLoop
from hogwild.worker.optimizers import Optimizers
from hogwild.worker.private_state import PrivateState
from hogwild.worker.rates import Rates
from hogwild.worker.stabilizer import HARMLESS_STALENESS, Stabilizer
from hogwild.worker.step import EagerStep, StepParts
from hogwild.worker.task import Task, WorkerConfig
from hogwild.worker.update import Updater

_WAITING_SECONDS = 0.02
StepFactory = Callable[[StepParts], EagerStep]


class Learner:
    def __init__(
        self, task: Task, config: WorkerConfig, counters: SharedCounters, placement: Placement, build_step: StepFactory
    ) -> None:
        self.task = task
        self.config = config
        self.placement = placement
        self.counters = counters.view(placement)
        # The steps done keep a replacement from repeating the draws of the worker that it replaces.
        done = int(sum(self.counters.model_steps))
        seed = derive_seed(config.seed, "learner", placement.member, placement.rank, done)
        # Every worker got a copy of the user's generators. Only the first keeps their sequence.
        in_data = generators_in(task.source.sample_makers())
        own = [
            generator
            for generator in generators_in([task.model, task.loss])
            if not any(generator is other for other in in_data)
        ]
        reseeded = in_data * bool(placement.slot or done) + own * bool(placement.rank or done)
        self.random = PrivateRNG(seed, in_data + own, reseeded)
        self.cursor = cursor_of(task.source, placement, config.seed, config.epochs, self.counters.row)
        self.context = LearnerContext(placement, config, self.counters, self.cursor)
        with self.random.active(), self.context.active():
            self.optimizers = Optimizers(task.model, task.optimizer, allow_closures=config.has_own_step)
            batches = task.source.length if isinstance(task.source, IndexedSource) else None
            rates = Rates(config, self.context, self.optimizers, task.scheduler, batches)
        self.rates = rates if config.schedule or task.scheduler else None
        writers = len(placement.local_slots)
        stabilizer = Stabilizer(writers) if config.stabilize and writers - 1 > HARMLESS_STALENESS else None
        optimizers = self.optimizers
        updater = Updater(
            optimizers.parameters, optimizers.all, stabilizer, config.clip_grad_norm, task.touched, self._where
        )
        self.step = build_step(StepParts(task, updater, config, placement, self.counters, self.context, optimizers))
        self.private_state = PrivateState(task, placement)
        self.loop = TrainingLoop(self.cursor, self.counters, self.context, self.rates, stabilizer)

    def run(self, assignment: Assignment, origin: float, until: float) -> None:
        """As `TrainingLoop.run`."""
        if not self.step.is_ready():
            time.sleep(_WAITING_SECONDS)
            return
        with self.random.active(), self.private_state.turn() as most_steps:
            if most_steps:
                assignment = replace(assignment, end=min(assignment.end, self.step.steps + most_steps))
            self.loop.run(self.step, assignment, origin, until)
        self.step.bindings.refuse_new_tensors()

    def state_dict(self) -> LearnerState:
        return {
            "optimizers": self.optimizers.state_dict(),
            "random": self.random.state,
            "attributes": self.private_state.attributes.encode_changes() | extra_state(self.task.model),
            "outside": self.private_state.outside.encode_changes(),
            "speed_ups": self.step.state_dict(),
            "cursor": self.cursor.state_dict(),
        }

    def load_state_dict(self, state: LearnerState) -> None:
        self.optimizers.set_training(False)  # as they were when they were saved
        self.optimizers.load_state_dict(state["optimizers"], state.get("grown"))
        self.random.state = state["random"] or self.random.state
        self.private_state.attributes.load_changes(state["attributes"])
        self.private_state.outside.load_changes(state.get("outside", {}))
        if state["random"]:  # else this is not the learner that saved it, and it counts its steps anew
            self.cursor.load_state_dict(state.get("cursor", {}))
            self.step.load_state_dict(state.get("speed_ups", {}))

    def _where(self) -> str:
        return f"{self.placement.name} at step {sum(self.counters.model_steps) + 1:.0f}"
