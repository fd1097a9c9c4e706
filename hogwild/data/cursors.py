"""One learner's way through its data."""

import dis
import itertools
import time
from collections.abc import Iterator
from types import GeneratorType
from typing import Any, Protocol

import numpy as np

from hogwild.checkpoint.format import CursorState
from hogwild.context import Worker
from hogwild.data.batches import count_samples
from hogwild.data.order import checksums
from hogwild.data.sources import IndexedSource, Source
from hogwild.data.streams import IterableSource, PerWorkerSource
from hogwild.runtime import randomness
from hogwild.scheduling.counters import Counter, Doubles, Ending
from hogwild.scheduling.placement import Placement
from hogwild.scheduling.scheduler import Assignment

END = object()
_NOT_REPLAYABLE: Iterator = iter(())
_ORDER_ENTRIES = 1 << 24
_COMPUTED_ENTRIES = 1 << 11


class Cursor(Protocol):
    may_use_model: bool = False
    """Whether making an item may read the weights, as a rollout in reinforcement learning does."""
    row: Doubles = memoryview(b"").cast("d")
    """The counters in which a stream keeps its position."""
    reopened_at: int = 0
    """The batch at which an endless stream was opened anew, with another seed."""
    placement: Placement
    """Whose share of the data the last item was."""

    @property
    def epoch(self) -> int:
        """That of the last item."""

    def take(self, assignment: Assignment, steps: int) -> Any:
        """The item for a learner that has taken this many steps, or END."""

    def open_ahead(self) -> None:
        """Open its own share of a stream, before the first item is asked for."""
        return

    def mark_trained(self, samples: int) -> None:
        """The last item has reached the weights."""

    def fraction(self, steps: float) -> float | None:
        """How much of its epochs a model with this many steps has done; None if that cannot be told."""

    def close(self) -> None:
        """Let a generator run its `finally`, and a DataLoader end its processes."""

    def state_dict(self) -> CursorState:
        return {}

    def load_state_dict(self, state: CursorState) -> None:
        return


def worker_at(placement: Placement, seed: int, epoch: int, reopened_at: int) -> Worker:
    rank = placement.rank
    member = placement.member
    own_seed = randomness.derive_seed(seed, "stream", member, rank, epoch, *[reopened_at] * bool(reopened_at))
    return Worker(rank, len(placement.model_slots), member, epoch, own_seed, placement.settings)


class IndexedCursor(Cursor):
    def __init__(self, source: IndexedSource, placement: Placement, seed: int, epochs: int | None) -> None:
        self._source = source
        self.placement = placement
        self._seed = seed
        self._batches = epochs and epochs * source.length
        # The members of one worker each keep only a window of their order, so that all windows have a fixed size.
        self._window = source.length
        if placement.in_worker > 1:
            self._window = max(1, _ORDER_ENTRIES // placement.in_worker // source.batch_size)
        if source.computes_order:
            self._window = min(self._window, max(1, _COMPUTED_ENTRIES // source.batch_size))
        self._held = (-1, 0)
        self._order = np.empty(0)

    @property
    def epoch(self) -> int:
        return max(0, self._held[0])

    def take(self, assignment: Assignment, steps: int) -> np.ndarray:
        epoch, index = divmod(assignment.batch_number(steps), self._source.length)
        (window, index) = divmod(index, self._window)
        size = self._source.batch_size
        if (epoch, window) != self._held:
            start = window * self._window * size
            stop = (window + 1) * self._window * size
            self._held = (epoch, window)
            self._order = self._source.order(self._seed, self.placement.member, epoch, start, stop)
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
        self._source = source
        self.placement = placement
        self._seed = seed
        self._epochs = epochs
        self.row = row
        self._items: Iterator | None = None
        self.may_use_model = isinstance(source, PerWorkerSource)
        self.length: int | None = None
        self._first_item: list[int] | None = None

    @property
    def epoch(self) -> int:
        return int(self.row[Counter.EPOCH])

    def take(self, assignment: Assignment, steps: int) -> Any:
        return self.take_before(assignment.end_epoch)

    def take_before(self, end_epoch: int) -> Any:
        row = self.row
        while not self.has_ended() and row[Counter.EPOCH] < end_epoch:
            item = next(self._opened(), END)
            if item is not END:
                if self._may_be_endless and not row[Counter.INDEX]:
                    self._first_item = list(checksums(item))
                return item
            self.end_epoch()
        return END

    def open_ahead(self) -> None:
        if not self.has_ended():
            self._opened()

    def has_ended(self) -> bool:
        if self._epochs is not None and self.row[Counter.EPOCH] >= self._epochs:
            self.row[Counter.ENDED] = Ending.EXHAUSTED
        return bool(self.row[Counter.ENDED])

    def end_epoch(self) -> None:
        row = self.row
        self.length = int(row[Counter.INDEX]) - self.reopened_at
        self.reopened_at = 0
        if self._epochs is None and not row[Counter.INDEX]:  # else it would be opened again for ever
            row[Counter.ENDED] = Ending.EXHAUSTED
            return
        # In this order a kill in between repeats an epoch, rather than skipping part of the next.
        self._items = None
        row[Counter.INDEX] = 0
        row[Counter.EPOCH_SAMPLES] = 0
        row[Counter.EPOCH] = row[Counter.EPOCHS_DONE] = row[Counter.EPOCH] + 1
        self.has_ended()

    def mark_trained(self, samples: int) -> None:
        self.row[Counter.EPOCH_SAMPLES] += samples
        self.row[Counter.INDEX] += 1
        self._note_position()

    def fraction(self, steps: float) -> float | None:
        if self._epochs and self.length is None and not self.epoch:
            return None
        return self.row[Counter.EPOCHS_DONE] / self._epochs if self._epochs else 0.0

    def close(self) -> None:
        self._items = None
        self._source.close()

    def state_dict(self) -> CursorState:
        return {"length": self.length, "first_item": self._first_item}

    def load_state_dict(self, state: CursorState) -> None:
        self.length = state.get("length")
        self._first_item = state.get("first_item")

    @property
    def _may_be_endless(self) -> bool:
        return self.may_use_model and self.length is None and not self.epoch

    def _opened(self) -> Iterator:
        if self._items is None:
            self._items = self._open(int(self.row[Counter.EPOCH]), int(self.row[Counter.INDEX]))
        return self._items

    def _note_position(self) -> None:
        row = self.row
        row[Counter.EPOCHS_DONE] = row[Counter.EPOCH] + (
            min(1.0, row[Counter.INDEX] / self.length) if self.length else 0
        )

    def _open(self, epoch: int, trained: int) -> Iterator:
        worker = worker_at(self.placement, self._seed, epoch, self.reopened_at)
        before = randomness.get_state()
        randomness.seed_all(worker.seed)  # so that a resumed run finds the same order
        batches, length = self._source.open(worker, self._seed)
        items = iter(batches)
        self.length = self.length if length is None else length
        if trained and self._may_be_endless:
            items = self._replayable(items)
        if items is _NOT_REPLAYABLE:
            self.reopened_at = trained
            return self._open(epoch, 0)
        if trained:
            samples = 0
            recorded = self.row[Counter.EPOCH_SAMPLES]
            for item in itertools.islice(items, trained):
                samples += len(item) if self._source.load else count_samples(item)
                self.row[Counter.HEARTBEAT] = time.monotonic()
            if recorded > 0 and samples != recorded:  # the batches have another size now, so the position is lost
                self.row[Counter.INDEX] = self.row[Counter.EPOCH_SAMPLES] = 0
                return self._open(epoch, 0)
            self.row[Counter.EPOCH_SAMPLES] = samples
            randomness.set_state(before)
        self._note_position()
        return items

    def _replayable(self, items: Iterator) -> Iterator:
        """The same items, unless skipping the trained ones is useless: they never end, or are others each time."""
        if never_ends(items):
            return _NOT_REPLAYABLE
        if self._epochs is not None or self._first_item is None:
            return items
        first = list(itertools.islice(items, 1))
        return itertools.chain(first, items) if list(checksums(first)) == self._first_item else _NOT_REPLAYABLE


def never_ends(items: Iterator) -> bool:
    """Python compiles no return into a generator that cannot leave its `while True`."""
    if isinstance(items, GeneratorType):
        return not any(
            instruction.opname in ("RETURN_VALUE", "RETURN_CONST")
            for instruction in dis.get_instructions(items.gi_code)
        )
    return isinstance(items, itertools.cycle)


def cursor_of(source: Source, placement: Placement, seed: int, epochs: int | None, row: Doubles) -> Cursor:
    if isinstance(source, IndexedSource):
        return IndexedCursor(source, placement, seed, epochs)
    return IterableCursor(source, placement, seed, epochs, row)
