"""One learner's way through its data."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from hogwild.context import Worker
from hogwild.data.batches import count_samples
from hogwild.data.sources import IndexedSource, IterableSource, PerWorkerSource, Source
from hogwild.runtime import randomness
from hogwild.scheduling.counters import Counter, Doubles
from hogwild.scheduling.placement import Placement
from hogwild.scheduling.scheduler import Assignment

END = object()
_ORDER_ENTRIES = 1 << 24


class Cursor(Protocol):
    may_use_model: bool = False
    """Whether making an item may read the weights, as a rollout in reinforcement learning does."""

    @property
    def epoch(self) -> int:
        """That of the last item."""

    def take(self, assignment: Assignment, steps: int) -> Any:
        """The item for a learner that has taken this many steps, or END."""

    def mark_trained(self, samples: int) -> None:
        """The last item has reached the weights."""

    def fraction(self, steps: float) -> float | None:
        """How much of its epochs a model with this many steps has done; None if that cannot be told."""

    def close(self) -> None:
        """Let a generator run its `finally`, and a DataLoader end its processes."""


class IndexedCursor(Cursor):
    def __init__(self, source: IndexedSource, placement: Placement, seed: int, epochs: int | None) -> None:
        self._source, self._member, self._seed = source, placement.member, seed
        self._batches = epochs and epochs * source.length
        # The members of one worker each keep only a window of their order, so that all windows have a fixed size.
        self._window = (
            max(1, _ORDER_ENTRIES // placement.in_worker // source.batch_size)
            if placement.in_worker > 1
            else source.length
        )
        self._held, self._order = (-1, 0), np.empty(0)

    @property
    def epoch(self) -> int:
        return max(0, self._held[0])

    def take(self, assignment: Assignment, steps: int) -> np.ndarray:
        epoch, index = divmod(assignment.batch_number(steps), self._source.length)
        (window, index), size = divmod(index, self._window), self._source.batch_size
        if (epoch, window) != self._held:
            start, stop = window * self._window * size, (window + 1) * self._window * size
            self._held, self._order = (epoch, window), self._source.order(self._seed, self._member, epoch, start, stop)
        return self._order[index * size : (index + 1) * size]

    def mark_trained(self, samples: int) -> None:
        """The step count alone tells the position."""

    def fraction(self, steps: float) -> float:
        return steps / self._batches if self._batches else 0.0

    def close(self) -> None:
        """Nothing is open."""


class IterableCursor(Cursor):
    """Keeps its position in the counters, where a replacement or a resumed run finds it."""

    def __init__(
        self, source: IterableSource, placement: Placement, seed: int, epochs: int | None, row: Doubles
    ) -> None:
        self._source, self._placement, self._seed, self._epochs, self._row = source, placement, seed, epochs, row
        self._items: Iterator | None = None
        self.may_use_model = isinstance(source, PerWorkerSource)
        self.length: int | None = None

    @property
    def epoch(self) -> int:
        return int(self._row[Counter.EPOCH])

    def take(self, assignment: Assignment, steps: int) -> Any:
        row = self._row
        while self._epochs is None or row[Counter.EPOCH] < self._epochs:
            if self._items is None:
                self._items = self._open(int(row[Counter.EPOCH]), int(row[Counter.INDEX]))
            if (item := next(self._items, END)) is not END:
                return item
            if self._epochs is None and not row[Counter.INDEX]:  # else this would loop for ever
                break
            # In this order a kill in between repeats an epoch, rather than skipping part of the next.
            self._items, row[Counter.INDEX], row[Counter.EPOCH_SAMPLES] = None, 0, 0
            row[Counter.EPOCH] = row[Counter.EPOCHS_DONE] = row[Counter.EPOCH] + 1
        row[Counter.EXHAUSTED] = 1
        return END

    def mark_trained(self, samples: int) -> None:
        self._row[Counter.EPOCH_SAMPLES] += samples
        self._row[Counter.INDEX] += 1
        self._note_position()

    def fraction(self, steps: float) -> float | None:
        if self._epochs == 1 and self.length is None:
            return None
        return self._row[Counter.EPOCHS_DONE] / self._epochs if self._epochs else 0.0

    def close(self) -> None:
        self._items = None

    def _note_position(self) -> None:
        row = self._row
        row[Counter.EPOCHS_DONE] = row[Counter.EPOCH] + (
            min(1.0, row[Counter.INDEX] / self.length) if self.length else 0
        )

    def _open(self, epoch: int, trained: int) -> Iterator:
        rank, member = self._placement.rank, self._placement.member
        seed = randomness.derive_seed(self._seed, "stream", member, rank, epoch)
        before = randomness.get_state()
        randomness.seed_all(seed)  # so that a resumed run finds the same order
        batches, self.length = self._source.open(
            Worker(rank, len(self._placement.model_slots), member, epoch, seed), self._seed
        )
        items = iter(batches)
        if trained:
            samples, recorded = 0, self._row[Counter.EPOCH_SAMPLES]
            for item in itertools.islice(items, trained):
                samples += len(item) if self._source.load else count_samples(item)
                self._row[Counter.HEARTBEAT] = time.monotonic()
            if recorded > 0 and samples != recorded:  # the batches have another size now, so the position is lost
                self._row[Counter.INDEX] = self._row[Counter.EPOCH_SAMPLES] = 0
                return self._open(epoch, 0)
            self._row[Counter.EPOCH_SAMPLES] = samples
            randomness.set_state(before)
        self._note_position()
        return items


def cursor_of(source: Source, placement: Placement, seed: int, epochs: int | None, row: Doubles) -> Cursor:
    if isinstance(source, IndexedSource):
        return IndexedCursor(source, placement, seed, epochs)
    return IterableCursor(source, placement, seed, epochs, row)
