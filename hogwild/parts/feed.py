"""One learner's way through its data."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

from hogwild.parts.board import Cell, Seat
from hogwild.parts.data import Numbered, Source, Streamed
from hogwild.parts.ledger import Share
from hogwild.records import Worker
from hogwild.runtime import randomness

END: Any = object()


class NumberedFeed:
    def __init__(self, source: Numbered, seat: Seat, seed: int, epochs: int | None) -> None:
        self._source, self._member, self._seed = source, seat.member, seed
        self._batches = epochs and epochs * source.length
        self._epoch, self._order = -1, np.empty(0)

    def take(self, share: Share, steps: int) -> np.ndarray:
        epoch, index = divmod(share.batch_number(steps), self._source.length)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._source.order(self._seed, self._member, epoch)
        size = self._source.batch_size
        return self._order[index * size : (index + 1) * size]

    def mark_trained(self) -> None:
        """The step count alone tells the position."""

    def fraction(self, steps: float) -> float:
        return steps / self._batches if self._batches else 0.0

    def close(self) -> None:
        """Nothing is open."""


class StreamFeed:
    """Keeps its position on the board, where a replacement or a resumed run finds it."""

    def __init__(self, source: Streamed, seat: Seat, seed: int, epochs: int | None, line: Any) -> None:
        self._source, self._seat, self._seed, self._epochs, self._line = source, seat, seed, epochs, line
        self._items: Iterator | None = None
        self.length: int | None = None

    def take(self, share: Share, steps: int) -> Any:
        line = self._line
        while self._epochs is None or line[Cell.EPOCH] < self._epochs:
            if self._items is None:
                self._items = self._open(int(line[Cell.EPOCH]), int(line[Cell.INDEX]))
            if (item := next(self._items, END)) is not END:
                return item
            if self._epochs is None and not line[Cell.INDEX]:  # else this would loop for ever
                break
            # In this order a kill in between repeats an epoch, rather than skipping part of the next.
            self._items, line[Cell.INDEX] = None, 0
            line[Cell.EPOCH] = line[Cell.EPOCHS_DONE] = line[Cell.EPOCH] + 1
        line[Cell.EXHAUSTED] = 1
        return END

    def mark_trained(self) -> None:
        self._line[Cell.INDEX] += 1
        self._note_position()

    def fraction(self, steps: float) -> float:
        return self._line[Cell.EPOCHS_DONE] / self._epochs if self._epochs else 0.0

    def close(self) -> None:
        """Lets a generator run its `finally`, and a DataLoader end its processes."""
        self._items = None

    def _note_position(self) -> None:
        line = self._line
        line[Cell.EPOCHS_DONE] = line[Cell.EPOCH] + (min(1.0, line[Cell.INDEX] / self.length) if self.length else 0)

    def _open(self, epoch: int, trained: int) -> Iterator:
        rank, member = self._seat.slot - self._seat.team.start, self._seat.member
        seed = randomness.derive_seed(self._seed, "stream", member, rank, epoch)
        before = randomness.get_state()
        randomness.seed_all(seed)  # so that a resumed run finds the same order
        batches, self.length = self._source.open(Worker(rank, len(self._seat.team), member, epoch, seed), self._seed)
        items = iter(batches)
        if isinstance(batches, DataLoader) and batches.collate_fn is default_collate:
            items = (tuple(batch) if type(batch) is list else batch for batch in items)  # columns, not samples
        if trained:
            for _ in itertools.islice(items, trained):
                self._line[Cell.BEAT] = time.monotonic()
            randomness.set_state(before)
        self._note_position()
        return items


def feed_of(source: Source, seat: Seat, seed: int, epochs: int | None, line: Any) -> NumberedFeed | StreamFeed:
    if isinstance(source, Numbered):
        return NumberedFeed(source, seat, seed, epochs)
    return StreamFeed(source, seat, seed, epochs, line)
