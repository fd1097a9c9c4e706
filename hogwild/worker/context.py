"""What `current_worker` tells the functions that a learner calls, and what they log."""

import math
import time
from collections.abc import Mapping
from typing import Any

from hogwild.context import Context, Worker
from hogwild.data.cursors import Cursor, worker_at
from hogwild.model.losses import as_floats
from hogwild.reporting.logged import Sums
from hogwild.scheduling.counters import STOP, CounterView
from hogwild.worker.task import WorkerConfig

NO_LENGTH = "`schedule` and `progress` cannot tell how far an epoch of data without len() has come. Pass `steps`."


class LearnerContext(Context):
    def __init__(self, config: WorkerConfig, counters: CounterView, cursor: Cursor) -> None:
        super().__init__(Worker(0, 1))
        self._config = config
        self.counters = counters
        self._cursor = cursor
        self.origin = math.inf
        """When the run's seconds were 0."""
        self.was_asked = False
        self._position = (-1, -1, 0)
        self.pending: list[tuple[str, float]] = []
        """What this step has logged. A step that is undone drops it."""
        self.logged = Sums()

    @property
    def worker(self) -> Worker:
        self.was_asked = True
        cursor = self._cursor
        position = (cursor.placement.slot, cursor.epoch, cursor.reopened_at)
        if position != self._position:
            self._position = position
            self._worker = worker_at(cursor.placement, self._config.seed, cursor.epoch, cursor.reopened_at)
        return self._worker

    @property
    def step(self) -> int:
        self.was_asked = True
        return int(sum(self.counters.model_steps))

    @property
    def progress(self) -> float:
        self.was_asked = True
        fraction = self.fraction()
        if fraction is None:
            raise ValueError(NO_LENGTH)
        return fraction

    def fraction(self) -> float | None:
        """The progress towards the nearest limit, if that can be told."""
        config = self._config
        steps = sum(self.counters.model_steps)
        of_epochs = self._cursor.fraction(steps)
        if of_epochs is None and not (config.steps or config.seconds):
            return None
        of_seconds = (time.monotonic() - self.origin) / config.seconds if config.seconds else 0.0
        return min(1.0, max(of_epochs or 0.0, steps / (config.steps or math.inf), of_seconds))

    def must_stop(self) -> bool:
        return self.counters.halt[0] == STOP or time.monotonic() - self.origin >= (self._config.seconds or math.inf)

    def log(self, values: Mapping[str, Any]) -> None:
        self.was_asked = True
        self.pending += as_floats(values)

    def commit(self, has_loss: bool) -> None:
        for name, value in self.pending:
            self.logged.add("logged loss" if has_loss and name == "loss" else name, value)
        self.pending.clear()

    def frozen(self) -> Context:
        return TrialContext(self.worker, self.step, self.fraction() or 0.0)


class TrialContext(Context):
    def __init__(self, worker: Worker, step: int, progress: float) -> None:
        super().__init__(worker, step, progress)
        self._logged: list[tuple[str, float]] = []

    def log(self, values: Mapping[str, Any]) -> None:
        self._logged += as_floats(values)

    def take_logged(self) -> list[tuple[str, float]]:
        logged = self._logged
        self._logged = []
        return logged
