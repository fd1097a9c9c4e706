"""The counters of a run. Each has one writer, so none needs a lock."""

from dataclasses import dataclass
from enum import IntEnum
from mmap import mmap
from typing import TypeAlias

import numpy as np

from hogwild.scheduling.placement import Placement

Doubles: TypeAlias = "memoryview[float]"
"""Live counters. Python reads a memoryview much faster than it reads a NumPy array."""
RUN, PAUSE, STOP = range(3)
_WIDTH = 32  # a multiple of 128 bytes, since processors fetch cache lines in pairs


class Ending(IntEnum):
    EXHAUSTED = 1
    PATIENCE = 2
    DIVERGED = 3


class Counter(IntEnum):
    STEPS = 0
    SAMPLES = 1
    EPOCH = 2
    INDEX = 3
    """A stream's position: how many batches of EPOCH are done."""
    EPOCHS_DONE = 4
    """The same as one number, as far as it is known."""
    ENDED = 5
    """Why it takes no more steps, as an `Ending`, or 0."""
    LOSS = 6
    STALENESS = 7
    DATA_SECONDS = 8
    MODEL_SECONDS = 9
    UPDATE_SECONDS = 10
    HEARTBEAT = 11
    """When the last step ended, on the host's monotonic clock."""
    DAMPING = 12
    """The sum of the shares by which stabilizing has shortened its steps."""
    EPOCH_SAMPLES = 13
    """The samples in those INDEX batches."""
    STEPS_WITHOUT_LOSS = 14
    FIRST_LOSS = 15
    """That of its first step in this call."""
    RECENT_LOSS = 16
    """A mean that forgets, over about the last eighth of its steps in this call, and at most 100."""
    HAS_LOSS = 17


@dataclass(frozen=True)
class CounterView:
    """What one learner writes and reads."""

    row: Doubles
    model_steps: Doubles
    """The steps of each learner of its model."""
    local_steps: Doubles
    """The steps of those on this node."""
    halt: Doubles

    @property
    def seconds(self) -> float:
        """Those that the learner has spent on steps in this call."""
        return sum(self.row[Counter.DATA_SECONDS : Counter.UPDATE_SECONDS + 1])

    def ask_for_pause(self) -> None:
        """Stops the other workers of the node at once. Tell the caller why, or it sets them going again."""
        self.halt[0] = max(self.halt[0], PAUSE)


class SharedCounters:
    """A row of counters for each slot, over memory that all processes of a node share."""

    def __init__(self, memory: mmap | bytearray) -> None:
        self._memory = memory
        self._cells = memoryview(memory).cast("d")
        self.table = np.frombuffer(memory, np.float64).reshape(-1, _WIDTH)[:-1]

    @staticmethod
    def size(slots: int) -> int:
        return (slots + 1) * _WIDTH * 8

    def __reduce__(self) -> tuple:
        return SharedCounters, (self._memory,)

    def row(self, slot: int) -> Doubles:
        return self._cells[slot * _WIDTH : (slot + 1) * _WIDTH]

    def view(self, placement: Placement) -> CounterView:
        model_steps, local_steps = (
            self._cells[slots.start * _WIDTH + Counter.STEPS : slots.stop * _WIDTH : _WIDTH]
            for slots in (placement.model_slots, placement.local_slots)
        )
        return CounterView(self.row(placement.slot), model_steps, local_steps, self._cells[-1:])

    @property
    def halted(self) -> bool:
        """Set by the caller: workers return after the step that they are in."""
        return bool(self._cells[-1])

    def halt(self, how: int) -> None:
        """RUN, PAUSE or STOP."""
        self._cells[-1] = float(how)
