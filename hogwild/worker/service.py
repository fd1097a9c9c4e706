"""A worker: the object in a child process that the caller tells what to train."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from hogwild.checkpoint.format import LearnerState, SharedState
from hogwild.checkpoint.weights import plain
from hogwild.model.fingerprint import PrivateWrites
from hogwild.runtime.process.service import Service
from hogwild.scheduling.counters import SharedCounters
from hogwild.scheduling.placement import Placement
from hogwild.scheduling.scheduler import Assignment
from hogwild.tuning.stacked_step import Turns
from hogwild.worker.learner import Learner, StepFactory
from hogwild.worker.optimizers import ResumeError, StateLayout
from hogwild.worker.step import clock
from hogwild.worker.task import Task, WorkerConfig

if TYPE_CHECKING:  # it loads Numba, which most short runs never need
    from hogwild.tuning.compiled.program import Programs

_TURN_SECONDS = 0.1
_SHORTEST_TURN_SECONDS = 0.005


@dataclass(frozen=True)
class OptimizerOutline:
    description: str
    shared_layout: StateLayout
    with_modes: list[str]
    """The classes of those that have `train()` and `eval()`."""


class WorkerService(Service):
    """Has one learner, or in an ensemble one for each of its members, which take turns."""

    def __init__(
        self, tasks: Sequence[Task], config: WorkerConfig, counters: SharedCounters, build_step: StepFactory
    ) -> None:
        self._tasks, self._config, self._counters, self._build_step = tasks, config, counters, build_step
        self._learners: list[Learner] = []
        self._turns = Turns([])
        first = tasks[0]
        self._private_writes = PrivateWrites(
            {"loss": first.loss, "optimizer": first.optimizer, "schedule": config.schedule}
        )
        self._turns_taken = 0
        self._programs = functools.cache(_new_programs)
        if config.device.type == "cuda":
            torch.cuda.set_device(config.device)

    def build(self, placements: Sequence[Placement]) -> OptimizerOutline:
        """Build the learners."""
        self._learners = [
            Learner(task, self._config, self._counters, placement, self._build_step, self._programs)
            for task, placement in zip(self._tasks, placements, strict=True)
        ]
        self._turns = Turns(self._learners)
        optimizers = self._learners[0].optimizers
        with_modes = [type(each).__name__ for learner in self._learners for each in learner.optimizers.with_modes]
        return OptimizerOutline(optimizers.describe(), optimizers.shared_layout(), with_modes)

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
        self._learners[0].optimizers.warm_up(self._config.tune)
        return None

    def train(self, assignments: dict[int, Assignment], origin: float) -> Iterator[None]:
        """`origin` is when the run's seconds were 0. It yields so that an inline worker can be watched."""
        deadline = origin + (self._config.seconds or math.inf)
        for learner in self._learners:
            learner.optimizers.set_training(True)
        while not self._counters.halted and clock() < deadline:
            busy = [each for each in self._learners if assignments[each.placement.slot].is_open(each.counters.row)]
            if not busy:
                break
            for trainable, assignment in self._turns.next(busy, assignments):
                # Turns shorten towards the deadline, so that every member gets its part of the time.
                turn = min(_TURN_SECONDS, max(_SHORTEST_TURN_SECONDS, (deadline - clock()) / (2 * len(busy))))
                trainable.run(assignment, origin, min(deadline, clock() + turn))
                self._turns_taken += 1
                if self._turns_taken.bit_count() == 1:  # ever more rarely
                    self._private_writes.check()
                yield
        self._private_writes.check()
        for learner in self._learners:  # a model at rest is saved or scored
            learner.optimizers.set_training(False)
        if self._config.device.type == "cuda":
            torch.cuda.synchronize()

    def state_dicts(self) -> dict[int, LearnerState]:
        self._turns.unstack()
        return {learner.placement.slot: plain(learner.state_dict()) for learner in self._learners}

    def close(self) -> None:
        for learner in self._learners:
            learner.cursor.close()
        self.release()

    def release(self) -> None:
        if self._programs.cache_info().currsize:
            self._programs().close()


def _new_programs() -> "Programs":
    from hogwild.tuning.compiled.program import Programs

    return Programs()
