"""Who trains on what. Work is dealt ahead, so that a step needs no lock and the step count is exact."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hogwild.parts.board import Board, Cell

_ENDLESS = 2**52  # still exact on the board, which holds doubles


@dataclass
class Share:
    """A slot's work until the next deal. With the slot's step count it tells what is left, even after a crash."""

    start: int
    end: int
    holes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    first: int = 0
    stride: int = 1

    def is_open(self, line: Any) -> bool:
        return line[Cell.STEPS] < self.end and not line[Cell.EXHAUSTED]

    def batch_number(self, steps: int) -> int:
        turn = steps - self.start
        return int(self.holes[turn]) if turn < len(self.holes) else self.first + (turn - len(self.holes)) * self.stride


class Ledger:
    """The work of one model. `length` is the number of batches in an epoch, or None for a stream."""

    def __init__(self, board: Board, team: range, length: int | None, epochs: int | None, steps: int | None) -> None:
        self.team = team
        self._lines = board.table[team.start : team.stop]
        self._length, self._epochs, self._step_limit = length, epochs, steps
        self._shares: list[Share] = []
        # Numbered batches still to train: the holes, and all from the frontier on.
        self._holes = np.empty(0, np.int64)
        self._frontier = 0

    def total(self, cell: Cell) -> int:
        return int(self._lines[:, cell].sum())

    def finished(self) -> str | None:
        """The limit that has been reached. Call it while the workers rest."""
        self._settle()
        if self._step_limit is not None and self.total(Cell.STEPS) >= self._step_limit:
            return "steps"
        if self._length is not None:
            return None if self._batches_left() else "epochs"
        if not self._lines[:, Cell.EXHAUSTED].all():
            return None
        if self._epochs is None or not self.total(Cell.STEPS):
            raise ValueError("`data` is empty: data(worker) gave no batch to any worker in a whole epoch.")
        return "epochs"

    def deal(self) -> dict[int, Share]:
        """Spread all the remaining work evenly. Call it while the workers rest."""
        self._settle()
        left = _ENDLESS if self._step_limit is None else max(0, self._step_limit - self.total(Cell.STEPS))
        if self._length is not None:
            left = min(left, self._batches_left())
        able = np.flatnonzero(self._lines[:, Cell.EXHAUSTED] == 0).tolist()
        self._shares = [Share(int(steps), int(steps)) for steps in self._lines[:, Cell.STEPS]]
        for turn, place in enumerate(able):
            share = self._shares[place]
            share.end += len(range(turn, left, len(able)))
            share.holes, share.stride = self._holes[turn :: len(able)].copy(), len(able)
            share.first = self._frontier + (turn - len(self._holes)) % len(able)
        return dict(zip(self.team, self._shares, strict=True))

    def spare_seconds(self, elapsed: float) -> float:
        """How long a worker that has finished its share would wait for the slowest; 0 if none has."""
        pairs = list(zip(self._shares, self._lines, strict=False))  # none before the first deal
        if not any(line[Cell.STEPS] >= share.end and not line[Cell.EXHAUSTED] for share, line in pairs):
            return 0.0
        return max(
            (
                (share.end - line[Cell.STEPS] - 1) * elapsed / max(1, line[Cell.STEPS] - share.start)
                for share, line in pairs
                if share.is_open(line)
            ),
            default=0.0,
        )

    def fraction(self) -> float:
        """How much of the work is done, from 0 to 1, leaving aside a limit on seconds."""
        steps = self.total(Cell.STEPS)
        fractions = [steps / self._step_limit if self._step_limit else 0.0]
        if self._epochs:
            epochs = steps / self._length if self._length else self._lines[:, Cell.EPOCHS_DONE].mean()
            fractions.append(float(epochs) / self._epochs)
        return min(1.0, max(fractions))

    def state(self) -> dict[str, Any]:
        self._settle()
        return {
            "steps": self.total(Cell.STEPS),
            "samples": self.total(Cell.SAMPLES),
            "holes": torch.tensor(self._holes, device="cpu"),
            "frontier": self._frontier,
            "positions": self._lines[:, [Cell.EPOCH, Cell.INDEX]].astype(int).tolist(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._lines[0, [Cell.STEPS, Cell.SAMPLES]] = state["steps"], state["samples"]
        self._holes, self._frontier = state["holes"].numpy().copy(), state["frontier"]
        positions = state["positions"]
        if len(positions) != len(self.team):  # a stream splits differently now, so its epoch starts again
            positions = [min(epoch for epoch, _ in positions), 0]
        self._lines[:, [Cell.EPOCH, Cell.INDEX]] = positions
        self._lines[:, Cell.EPOCHS_DONE] = self._lines[:, Cell.EPOCH]

    def _batches_left(self) -> int:
        if self._epochs is None or self._length is None:
            return _ENDLESS
        end = self._epochs * self._length
        return int((self._holes < end).sum()) + max(0, end - self._frontier)

    def _settle(self) -> None:
        """Strike off what the last shares got done."""
        shares, self._shares = self._shares, []
        if self._length is None or not shares:
            return
        steps = self._lines[:, Cell.STEPS].astype(int).tolist()
        for share, done in zip(shares, steps, strict=True):
            if done > share.start:
                self._frontier = max(self._frontier, share.batch_number(done - 1) + 1)
        left = []
        for share, done in zip(shares, steps, strict=True):
            past_holes = max(done, share.start + len(share.holes))
            left.append(share.holes[done - share.start :])
            left.append(np.arange(share.batch_number(past_holes), self._frontier, share.stride))
        self._holes = np.sort(np.concatenate(left))
