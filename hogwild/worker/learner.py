"""A learner is everything that is private to one worker's training of one model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol, cast

from hogwild.checkpoint.format import LearnerState
from hogwild.data.cursors import Cursor, cursor_of
from hogwild.data.generators import generators_in
from hogwild.data.share_cursor import ShareCursor
from hogwild.data.sources import IndexedSource
from hogwild.jit.codegen import threads
from hogwild.jit.update.plain import Updater
from hogwild.model.attributes import Changes, extra_state
from hogwild.model.outside import OutsideChanges
from hogwild.runtime.randomness import PrivateRNG, derive_seed
from hogwild.scheduling.counters import SharedCounters
from hogwild.scheduling.findings import Finding, RateRose, SplitsItself
from hogwild.scheduling.placement import Placement
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.context import LearnerContext
from hogwild.worker.loop import TrainingLoop
from hogwild.worker.optimizers import Optimizers
from hogwild.worker.private_state import PrivateState
from hogwild.worker.rates import Rates
from hogwild.worker.stabilizer import HARMLESS_STALENESS, Stabilizer
from hogwild.worker.step import LossStep, StepParts
from hogwild.worker.task import Task, WorkerConfig

_STALENESS_ADVICE = (
    "If one worker trains this well, staleness is the likely cause: leave `workers` out. "
    "Otherwise look for bad samples, or lower the learning rate."
)
StepFactory = Callable[[StepParts], LossStep]


class Probe(Protocol):
    """Runs a learner's loop in its place, to take some of the steps under observation."""

    def run(self, assignment: Assignment, origin: float, until: float) -> None:
        """As `TrainingLoop.run`, but it may return sooner."""

    def forget_changes(self) -> None:
        """The learner's state was changed from outside, and not by its steps."""


class Learner:
    def __init__(
        self, task: Task, config: WorkerConfig, counters: SharedCounters, placement: Placement, build_step: StepFactory
    ) -> None:
        self.task = task
        self.config = config
        self.placement = placement
        self.all_counters = counters
        self.counters = counters.view(placement)
        self.findings: list[Finding] = []
        self.probe: Probe | None = None
        # The steps done keep a replacement from repeating the draws of the worker that it replaces.
        done = int(sum(self.counters.model_steps))
        seed = derive_seed(config.seed, "learner", placement.member, placement.rank, done)
        # Every worker got a copy of the user's generators. Only the first keeps their sequence.
        in_data = generators_in(task.source.sample_makers())
        in_step = [
            generator
            for generator in generators_in([task.model, task.loss])
            if not any(generator is other for other in in_data)
        ]
        reseeded = in_data * bool(placement.slot or done) + in_step * bool(placement.rank or done)
        self.random = PrivateRNG(seed, in_data + in_step, reseeded)
        self.cursor = self._build_cursor()
        self.context = LearnerContext(config, self.counters, self.cursor)
        with self.random.active(), self.context.active():
            self.optimizers = Optimizers(task.model, task.optimizer, allow_closures=config.has_own_step)
            batches = task.source.length if isinstance(task.source, IndexedSource) else None
            rates = Rates(config, self.context, self.optimizers, task.scheduler, batches, self._check_rate)
        self.rates = rates if config.schedule or task.scheduler else None
        writers = len(placement.local_slots)
        is_stabilized = config.stabilize and not placement.is_measured and writers - 1 > HARMLESS_STALENESS
        stabilizer = Stabilizer(writers) if is_stabilized else None
        optimizers = self.optimizers
        norm = cast(float | None, placement.settings.get("clip_grad_norm", config.clip_grad_norm))
        updater = Updater(optimizers.parameters, optimizers.all, stabilizer, norm, task.touched, self._where)
        if not (placement.is_sole_writer or placement.is_measured):
            updater.advice = _STALENESS_ADVICE
        self.step = build_step(StepParts(task, updater, config, placement, self.counters, self.context, optimizers))
        self.private_state = PrivateState(task, config.saves)
        self.loop = TrainingLoop(self.cursor, self.counters, self.context, self.rates, stabilizer)

    def run(self, assignment: Assignment, origin: float, until: float) -> None:
        """As `TrainingLoop.run`."""
        self.step.writers = assignment.writers or self.step.writers
        self.step.threads = self.config.threads_for(self.step.writers if self.placement.is_measured else None)
        with self.random.active(), self.private_state.turn() as most_steps, threads.using(self.step.threads):
            if most_steps:
                assignment = replace(assignment, end=min(assignment.end, self.step.steps + most_steps))
            if self.probe:
                self.probe.run(assignment, origin, until)
            else:
                self.loop.run(self.step, assignment, origin, until)
        self.step.bindings.refuse_new_tensors()

    def state_dict(self) -> LearnerState:
        return {
            "optimizers": self.optimizers.state_dict(),
            "random": self.random.state,
            "attributes": self.private_state.attributes.encode_changes() | extra_state(self.task.model),
            "outside": self.private_state.outside.encode_changes(),
            "gradients": self.optimizers.gradients() if self.config.has_own_step else {},
            "speed_ups": self.step.state_dict(),
            "cursor": self.cursor.state_dict(),
        }

    def load_state_dict(self, state: LearnerState) -> None:
        self.take_over(state)
        self.random.state = state["random"] or self.random.state
        if state["random"]:  # else this is not the learner that saved it, and it counts its steps anew
            self.optimizers.load_gradients(state.get("gradients", {}))
            self.cursor.load_state_dict(state.get("cursor", {}))
            self.step.load_state_dict(state.get("speed_ups", {}))

    def take_over(self, state: LearnerState) -> None:
        """Go on from what another learner has learned, with this one's draws and data."""
        self.optimizers.set_training(False)  # as they were when they were saved
        self.optimizers.load_state_dict(state["optimizers"], state.get("grown"))
        self.load_changes(state["attributes"], state.get("outside", {}))

    def load_changes(self, attributes: Changes, outside: OutsideChanges) -> None:
        self.private_state.attributes.load_changes(attributes)
        self.private_state.outside.load_changes(outside)
        if self.probe:
            self.probe.forget_changes()

    def _build_cursor(self) -> Cursor:
        source = self.task.source
        config = self.config
        if self.placement.is_measured and not isinstance(source, IndexedSource):
            on_split = partial(self._pause_for, SplitsItself())
            return ShareCursor(source, self.placement, config.seed, config.epochs, self.all_counters, on_split)
        return cursor_of(source, self.placement, config.seed, config.epochs, self.counters.row)

    def _check_rate(self, scale: float, highest: float) -> None:
        rate = scale * self.step.updater.highest_rate()
        if rate > highest:
            self._pause_for(RateRose(rate))

    def _pause_for(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.counters.ask_for_pause()

    def _where(self) -> str:
        return f"{self.placement.name} at step {sum(self.counters.model_steps) + 1:.0f}"


ProbeFactory = Callable[[Learner], Probe | None]
