"""The Hogwild loop. Every mode and every kind of step runs through it."""

import math
from dataclasses import dataclass

import torch

from hogwild.data.cursors import END, Cursor
from hogwild.scheduling.counters import Counter, CounterView
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.stabilizer import Stabilizer
from hogwild.worker.step import Step, clock
from hogwild.worker.task import WorkerConfig


@dataclass
class TrainingLoop:
    cursor: Cursor
    counters: CounterView
    config: WorkerConfig
    stabilizer: Stabilizer | None = None

    def run(self, step: Step, assignment: Assignment, origin: float, until: float) -> None:
        """Train until the assignment is done, the caller halts, or the clock reads `until`."""
        cursor, row, local_steps, halt = self.cursor, self.counters.row, self.counters.local_steps, self.counters.halt
        with torch.enable_grad():
            while assignment.is_open(row) and not halt[0] and (started := clock()) < until:
                if (item := cursor.take(assignment, int(row[Counter.STEPS]))) is END:
                    break
                batch, samples = step.load(item)
                loaded, read_at = clock(), sum(local_steps)
                loss, update_seconds = step(batch, self.rate_scale(loaded - origin))
                ended, staleness = clock(), sum(local_steps) - read_at
                if self.stabilizer:
                    self.stabilizer.observe(staleness)
                    row[Counter.DAMPING] = self.stabilizer.last_damping
                cursor.mark_trained(samples)
                row[Counter.LOSS] += loss
                row[Counter.SAMPLES] += samples
                row[Counter.STALENESS] += staleness
                row[Counter.DATA_SECONDS] += loaded - started
                row[Counter.MODEL_SECONDS] += ended - loaded - update_seconds
                row[Counter.UPDATE_SECONDS] += update_seconds
                row[Counter.HEARTBEAT] = ended
                row[Counter.STEPS] += 1  # last: a step that a kill cuts short is trained again, never skipped

    def rate_scale(self, seconds: float) -> float:
        """The value of `schedule`. The nearest limit sets the progress."""
        config = self.config
        if config.schedule is None:
            return 1.0
        steps = sum(self.counters.model_steps)
        if (of_epochs := self.cursor.fraction(steps)) is None and not (config.steps or config.seconds):
            raise ValueError("`schedule` cannot tell the progress of one epoch of data without len(). Pass `steps`.")
        progress = max(of_epochs or 0.0, steps / (config.steps or math.inf), seconds / (config.seconds or math.inf))
        scale = float(config.schedule(min(progress, 1.0)))
        if not 0 <= scale < math.inf:
            raise ValueError(f"schedule({progress}) returned {scale}; it must be finite and at least 0.")
        return scale
