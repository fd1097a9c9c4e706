"""The batches of a stack's members, and the one batch that the stack makes of them."""

from collections import Counter as Tally
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.data import batches
from hogwild.data.columns import Columns
from hogwild.data.cursors import END, Cursor
from hogwild.scheduling.counters import Counter
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.learner import Learner


@dataclass
class Batches:
    items: list[Any]
    """Each member's item if the data is columns, and else its batch. END for one whose stream has ended."""
    samples: list[int]
    shape: Hashable
    stacked: Any
    """None if they cannot be stacked. A member that is `odd` has another's batch in it, and steps alone."""
    odd: list[int]


class StackedCursor(Cursor):
    def __init__(self, learners: Sequence[Learner]) -> None:
        self._learners, first = learners, learners[0]
        self.assignments: dict[Learner, Assignment] = {}
        load, device = first.task.source.load, first.config.device
        self._columns = load.on(device) if isinstance(load, Columns) and load.is_dense else None

    @property
    def epoch(self) -> int:
        return self._learners[0].cursor.epoch

    def take(self, assignment: Assignment, steps: int) -> Any:
        rows = [each.context.counters.row for each in self._learners]
        if not all(self.assignments[each].is_open(row) for each, row in zip(self._learners, rows, strict=True)):
            return END
        taken = [self._take(each, int(row[Counter.STEPS])) for each, row in zip(self._learners, rows, strict=True)]
        items, samples = [item for item, _ in taken], [count for _, count in taken]
        shapes: list = samples if self._columns else [_shape_of(each) for each in items]
        shape, count = Tally(shapes).most_common(1)[0]
        if shape is None or 2 * count <= len(items) or any(each is END for each in items):
            return Batches(items, samples, shape, None, [])
        odd = [place for place, each in enumerate(shapes) if each != shape]
        filled = [items[shapes.index(shape)] if place in odd else item for place, item in enumerate(items)]
        return Batches(items, samples, shape, self._stack(filled), odd)

    def batch_of(self, item: Any) -> Any:
        """One member's."""
        return self._columns(item) if self._columns else item

    def mark_trained(self, samples: int) -> None:
        """The stack marks each member's."""

    def fraction(self, steps: float) -> float | None:
        return None

    def close(self) -> None:
        """The members close their own."""

    def _take(self, learner: Learner, steps: int) -> tuple[Any, int]:
        if self._columns:
            return (rows := learner.cursor.take(self.assignments[learner], steps)), len(rows)
        with learner.random.active(), learner.context.active():
            item = learner.cursor.take(self.assignments[learner], steps)
            return (END, 0) if item is END else learner.step.load(item)

    def _stack(self, items: list[Any]) -> Any:
        if self._columns:
            whole = self._columns(np.concatenate(items))
            return batches.map_tensors(whole, lambda each: each.unflatten(0, (len(items), -1)))
        columns = zip(*map(batches.leaves, items), strict=True)
        return batches.map_tensors(items[0], lambda _: torch.stack(next(columns)))


def _shape_of(batch: Any) -> Hashable:
    """None unless it is plain tensors, in tuples, lists and dicts."""
    if not all(type(each) is Tensor and each.layout == torch.strided for each in batches.leaves(batch)):
        return None
    return batches.signature(batch), tuple(batch) if isinstance(batch, dict) else None
