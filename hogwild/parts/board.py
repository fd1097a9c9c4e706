"""The counters of a run. Each has one writer, so none needs a lock."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

_WIDTH = 16  # 128 bytes: processors fetch cache lines in pairs


class Cell(IntEnum):
    STEPS = 0
    SAMPLES = 1
    EPOCH = 2
    INDEX = 3
    """A stream's position: how many batches of EPOCH are done."""
    EPOCHS_DONE = 4
    """The same as one number, as far as it is known."""
    EXHAUSTED = 5
    LOSS = 6
    STALENESS = 7
    DATA_SECONDS = 8
    MODEL_SECONDS = 9
    UPDATE_SECONDS = 10
    BEAT = 11
    """When the last step ended, on the host's monotonic clock."""
    CHANNELS_LAST = 12
    DAMPING = 13
    """The factor by which stabilizing shortened the last step."""
    STACKED = 14


@dataclass(frozen=True)
class Seat:
    """One learner's place in a run: a worker's in shared mode, a member's in an ensemble."""

    slot: int
    member: int
    team: range
    """The slots that train this model, on all nodes."""
    neighbours: range
    """Those of them that write this node's copy."""


class Board:
    """A line of cells for each slot, over memory that all processes of a node share."""

    def __init__(self, memory: Any) -> None:
        self._memory = memory
        self._cells: Any = memoryview(memory).cast("d")
        self.table = np.frombuffer(memory, np.float64).reshape(-1, _WIDTH)[:-1]

    @staticmethod
    def size(slots: int) -> int:
        return (slots + 1) * _WIDTH * 8

    def __reduce__(self) -> tuple:
        return Board, (self._memory,)

    def line(self, slot: int) -> Any:
        return self._cells[slot * _WIDTH : (slot + 1) * _WIDTH]

    def column(self, cell: Cell, slots: range) -> Any:
        """A live view, which `sum` reads much faster than it reads NumPy's."""
        return self._cells[slots.start * _WIDTH + cell : slots.stop * _WIDTH : _WIDTH]

    @property
    def halted(self) -> bool:
        """Set by the caller: workers return after the step that they are in."""
        return bool(self._cells[-1])

    @halted.setter
    def halted(self, value: bool) -> None:
        self._cells[-1] = float(value)
