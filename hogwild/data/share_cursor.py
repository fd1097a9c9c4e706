"""A worker's way through several shares of a stream, which it reads for the workers that rest."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hogwild.checkpoint.format import CursorState
from hogwild.data.batches import count_samples
from hogwild.data.cursors import END, Cursor, IterableCursor, worker_at
from hogwild.data.streams import IterableSource, Pass, PerWorkerSource
from hogwild.scheduling.counters import Counter, SharedCounters
from hogwild.scheduling.placement import Placement
from hogwild.scheduling.scheduler import Assignment

_EPOCH, _INDEX, _ENDED = map(int, (Counter.EPOCH, Counter.INDEX, Counter.ENDED))  # faster to look up


class ShareCursor(Cursor):
    """Each item comes from the share that is furthest behind, so one sequence is trained in its own order."""

    def __init__(
        self,
        source: IterableSource,
        placement: Placement,
        seed: int,
        epochs: int | None,
        counters: SharedCounters,
        on_split: Callable[[], None],
    ) -> None:
        """`on_split` is called if a dataset that was to be read in one pass turns out to split itself."""
        self._source = source
        self._seed = seed
        self._on_split = on_split
        self._cursors = {
            slot: IterableCursor(source, replace(placement, slot=slot), seed, epochs, counters.row(slot))
            for slot in placement.local_slots
        }
        self._own = self._current = self._cursors[placement.slot]
        self._pass: Pass | None = None
        self._skipped_samples: dict[int, int] = {}
        self._unchecked: set[int] = set()
        """The shares of a resumed run whose batches may have other sizes now. The first reader checks them."""
        if placement.slot == placement.local_slots.start:
            self._unchecked = {slot for slot, cursor in self._cursors.items() if cursor.row[Counter.EPOCH_SAMPLES]}
        self.may_use_model = isinstance(source, PerWorkerSource)
        self.placement = placement

    @property
    def epoch(self) -> int:
        return self._current.epoch

    def take(self, assignment: Assignment, steps: int) -> Any:
        if self._unchecked:
            self._unchecked.intersection_update(assignment.shares)
        while True:
            rows = [(self._cursors[share].row, share) for share in assignment.shares]
            positions = [(row[_EPOCH], row[_INDEX], share) for row, share in rows if not row[_ENDED]]
            if not positions or min(positions)[0] >= assignment.end_epoch:
                return END
            cursor = self._current = self._cursors[min(positions)[2]]
            if cursor.has_ended():
                continue
            if not assignment.one_pass:
                item = cursor.take_before(cursor.epoch + 1)
            elif self._pass_for(cursor).is_split:
                self._on_split()
                return END
            else:
                item = self._take_from_pass(cursor)
            if item is not END:
                self.placement = cursor.placement
                self.reopened_at = cursor.reopened_at
                return item

    def open_ahead(self) -> None:
        self._own.open_ahead()

    def mark_trained(self, samples: int) -> None:
        self._current.mark_trained(samples)

    def fraction(self, steps: float) -> float | None:
        return self._current.fraction(steps)

    def close(self) -> None:
        self._pass = None
        for cursor in self._cursors.values():
            cursor.close()

    def state_dict(self) -> CursorState:
        return self._own.state_dict()

    def load_state_dict(self, state: CursorState) -> None:
        self._own.load_state_dict(state)

    def _pass_for(self, cursor: IterableCursor) -> Pass:
        current = self._pass
        index = int(cursor.row[_INDEX])
        if current and current.epoch == cursor.epoch:
            if current.is_split or current.position <= current.number_of(cursor.placement.rank, index):
                return current
        self._skipped_samples = {}
        worker = worker_at(self._own.placement, self._seed, cursor.epoch, 0)
        self._pass = self._source.begin_pass(worker, self._seed)
        return self._pass

    def _take_from_pass(self, cursor: IterableCursor) -> Any:
        current = self._pass
        assert current is not None
        row = cursor.row
        rank = cursor.placement.rank
        number = current.number_of(rank, int(row[_INDEX]))
        with current.active():
            for skipped in itertools.islice(current, number - current.position):
                self._own.row[Counter.HEARTBEAT] = time.monotonic()
                if self._unchecked:
                    self._count_skipped(current, skipped)
            item = next(current, END)
        is_unchecked = cursor.placement.slot in self._unchecked
        self._unchecked.discard(cursor.placement.slot)
        if is_unchecked and row[Counter.EPOCH_SAMPLES] != self._skipped_samples.get(number % current.count):
            for other in self._cursors.values():  # the position is lost, so the epoch starts again
                other.row[_INDEX] = other.row[Counter.EPOCH_SAMPLES] = 0
            self._unchecked.clear()
            return END
        if item is END:
            cursor.end_epoch()
            return END
        cursor.length = current.length_of(rank) or cursor.length
        return current.finish(item)

    def _count_skipped(self, current: Pass, item: Any) -> None:
        share = (current.position - 1) % current.count
        samples = len(item) if self._source.load else count_samples(current.finish(item))
        self._skipped_samples[share] = self._skipped_samples.get(share, 0) + samples
