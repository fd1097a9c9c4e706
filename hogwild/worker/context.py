"""What `current_worker` tells the functions that a learner calls, and what they log."""

import math
import time
from collections.abc import Mapping
from typing import Any

from hogwild.context import Context, Worker
from hogwild.data.cursors import Cursor
from hogwild.model.losses import is_number
from hogwild.reporting.logged import Sums
from hogwild.runtime.randomness import derive_seed
from hogwild.scheduling.counters import STOP, CounterView
from hogwild.scheduling.placement import Placement
from hogwild.worker.task import WorkerConfig


class LearnerContext(Context):
    def __init__(self, placement: Placement, config: WorkerConfig, counters: CounterView, cursor: Cursor) -> None:
        super().__init__(Worker(0, 1, epoch=-1))
        self._placement, self._config, self._counters, self._cursor = placement, config, counters, cursor
        self.origin = math.inf
        """When the run's seconds were 0."""
        self.was_asked = False
        self.pending: list[tuple[str, float]] = []
        """What this step has logged. A step that is undone drops it."""
        self.logged = Sums()

    @property
    def worker(self) -> Worker:
        self.was_asked = True
        if (epoch := self._cursor.epoch) != self._worker.epoch:
            rank, member, count = self._placement.rank, self._placement.member, len(self._placement.model_slots)
            self._worker = Worker(
                rank, count, member, epoch, derive_seed(self._config.seed, "stream", member, rank, epoch)
            )
        return self._worker

    @property
    def step(self) -> int:
        self.was_asked = True
        return int(sum(self._counters.model_steps))

    @property
    def progress(self) -> float:
        self.was_asked = True
        if (fraction := self.fraction()) is None:
            raise ValueError(
                "`schedule` and `progress` cannot tell how far an epoch of data without len() has come. Pass `steps`."
            )
        return fraction

    def fraction(self) -> float | None:
        """The progress towards the nearest limit, if that can be told."""
        config, steps = self._config, sum(self._counters.model_steps)
        if (of_epochs := self._cursor.fraction(steps)) is None and not (config.steps or config.seconds):
            return None
        of_seconds = (time.monotonic() - self.origin) / config.seconds if config.seconds else 0.0
        return min(1.0, max(of_epochs or 0.0, steps / (config.steps or math.inf), of_seconds))

    def must_stop(self) -> bool:
        return self._counters.halt[0] == STOP or time.monotonic() - self.origin >= (self._config.seconds or math.inf)

    def log(self, values: Mapping[str, Any]) -> None:
        self.was_asked = True
        for name, value in values.items():
            if not is_number(value):
                raise TypeError(f"only single numbers can be logged, but {name!r} is {value!r:.80}.")
            self.pending.append((str(name), float(value.item() if hasattr(value, "item") else value)))

    def commit(self) -> None:
        for name, value in self.pending:
            self.logged.add(name, value)
        self.pending.clear()

    def frozen(self) -> Context:
        return Context(self.worker, self.step, self.fraction() or 0.0)
