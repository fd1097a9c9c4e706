"""A worker: the object in a child process that the caller tells what to train."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from hogwild.checkpoint.format import LearnerState, SharedState
from hogwild.checkpoint.weights import plain
from hogwild.model.attributes import Changes
from hogwild.model.outside import OutsideChanges
from hogwild.reporting.logged import Logged
from hogwild.runtime.process.service import Service
from hogwild.scheduling.counters import SharedCounters
from hogwild.scheduling.findings import Finding
from hogwild.scheduling.placement import Placement
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.divergence import Diverged, FiniteWeights
from hogwild.worker.first_batch import naming_batches_of_one
from hogwild.worker.learner import Learner, ProbeFactory, StepFactory
from hogwild.worker.optimizers import ResumeError, StateLayout, needs_closure
from hogwild.worker.private_state import PrivateChanges
from hogwild.worker.step import clock
from hogwild.worker.task import Task, WorkerConfig
from hogwild.worker.turns import Turns, TurnsFactory

News = Logged | Diverged | PrivateChanges | Finding
_TURN_SECONDS = 0.1
_SHORTEST_TURN_SECONDS = 0.005


@dataclass(frozen=True)
class OptimizerOutline:
    description: str
    shared_layout: StateLayout
    frozen: list[str]
    with_modes: list[str]
    """The classes of those that have `train()` and `eval()`."""
    with_closures: list[str]


@dataclass(frozen=True)
class CallersChanges:
    """What the callback has changed."""

    attributes: list[Changes]
    """For each model."""
    outside: OutsideChanges


class WorkerService(Service):
    """Has one learner, or in an ensemble one for each of its members, which take turns."""

    def __init__(
        self,
        tasks: Sequence[Task],
        config: WorkerConfig,
        counters: SharedCounters,
        build_step: StepFactory,
        build_turns: TurnsFactory,
        build_probe: ProbeFactory,
    ) -> None:
        self._tasks = tasks
        self._config = config
        self._counters = counters
        self._build_step = build_step
        self._learners: list[Learner] = []
        self._turns = Turns([], self._stop_member)
        self._finite: dict[Learner, FiniteWeights] = {}
        self._diverged: list[Diverged] = []
        self._build_turns = build_turns
        self._build_probe = build_probe
        if config.device.type == "cuda":
            torch.cuda.set_device(config.device)

    def build(self, placements: Sequence[Placement]) -> OptimizerOutline:
        """Build the learners."""
        self._learners = [
            Learner(task, self._config, self._counters, placement, self._build_step)
            for task, placement in zip(self._tasks, placements, strict=True)
        ]
        self._turns = self._build_turns(self._learners, self._stop_member)
        optimizers = self._learners[0].optimizers
        with_modes = [type(mode).__name__ for learner in self._learners for mode in learner.optimizers.with_modes]
        with_closures = [type(optimizer).__name__ for optimizer in optimizers.all if needs_closure(optimizer)]
        frozen = [name for name, parameter in optimizers.parameters.items() if not parameter.requires_grad]
        return OptimizerOutline(optimizers.describe(), optimizers.shared_layout(), frozen, with_modes, with_closures)

    def load_state_dicts(self, states: dict[int, LearnerState], shared: SharedState | None) -> str | None:
        """Returns how the run that saved them differs, if they do not fit."""
        for learner in self._learners:
            placement = learner.placement
            if shared is not None:
                learner.optimizers.use_shared_state(shared, placement.slot - placement.local_slots.start)
            if placement.slot in states:
                try:
                    learner.load_state_dict(states[placement.slot])
                except ResumeError as error:
                    return str(error)
            learner.probe = self._build_probe(learner)
        self._learners[0].step.warm_up()
        self._finite = {learner: FiniteWeights(learner) for learner in self._learners if learner.placement.members > 1}
        return None

    def open_ahead(self) -> None:
        learner = self._learners[0]
        with learner.random.active(), learner.context.active(), torch.enable_grad():
            learner.cursor.open_ahead()

    def take_over(self, state: LearnerState) -> None:
        """After a rest, from a worker that has trained meanwhile."""
        self._learners[0].take_over(state)

    def train(self, assignments: dict[int, Assignment], origin: float) -> Iterator[News | None]:
        """`origin` is when the run's seconds were 0."""
        deadline = origin + (self._config.seconds or math.inf)
        for learner in self._learners:
            learner.optimizers.set_training(True)
        while not self._counters.halted and clock() < deadline:
            work = {learner: assignments[learner.placement.slot] for learner in self._learners}
            busy = {learner: assignment for learner, assignment in work.items() if assignment.is_open(self._counters)}
            if not busy:
                break
            for turn in self._turns.next(busy):
                # Turns shorten towards the deadline, so that every member gets its part of the time.
                length = min(_TURN_SECONDS, max(_SHORTEST_TURN_SECONDS, (deadline - clock()) / (2 * len(busy))))
                with naming_batches_of_one():
                    turn.run(origin, min(deadline, clock() + length))
                yield from self._news_of(turn.learners)
        for learner in self._learners:  # a model at rest is saved or scored
            learner.optimizers.set_training(False)
        if self._config.device.type == "cuda":
            torch.cuda.synchronize()

    def _news_of(self, learners: Sequence[Learner]) -> Iterator[News | None]:
        for learner in learners:
            while learner.private_state.notices:
                yield learner.private_state.notices.pop()
            while learner.findings:
                yield learner.findings.pop(0)
        for learner in filter(self._finite.__contains__, learners):
            self._finite[learner].keep()
        while self._diverged:
            yield self._diverged.pop()
        sums = {
            learner.placement.member: learner.context.logged.take()
            for learner in learners
            if learner.context.logged.totals
        }
        yield Logged(sums) if sums else None

    def _stop_member(self, learner: Learner, error: FloatingPointError) -> None:
        if learner not in self._finite:
            raise error
        learner.context.pending.clear()
        self._diverged.append(self._finite[learner].stop(error))

    def apply(self, changes: CallersChanges) -> None:
        for learner in self._learners:
            learner.load_changes(changes.attributes[learner.placement.member], changes.outside)

    def state_dicts(self) -> dict[int, LearnerState]:
        return {learner.placement.slot: plain(learner.state_dict()) for learner in self._learners}

    def close(self) -> None:
        for learner in self._learners:
            learner.cursor.close()
        self.release()

    def release(self) -> None:
        for learner in self._learners:
            # They refer to each other, and would hold the user's data until Python's next full collection.
            if learner.step.replay:
                vars(learner.step.replay).clear()
            vars(learner.step).clear()
            vars(learner).clear()
        vars(self._turns).clear()
        self._finite.clear()
        self._learners = []
        self._tasks = []
