"""The batches of a stack's members, and the one batch that the stack makes of them."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.data import batches
from hogwild.data.columns import Columns
from hogwild.data.cursors import END
from hogwild.runtime import nested
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.learner import Learner

NOT_TENSORS = "more than dense tensors"
Load = Callable[[np.ndarray], Any]


@dataclass
class Batches:
    items: list[Any] = field(default_factory=list)
    """Each member's rows if the data is `columns`, and else its batch. END for one whose stream has ended."""
    samples: list[int] = field(default_factory=list)
    columns: Load | None = None
    kind: Hashable = None
    """None if they cannot be stacked."""
    stacked: Any = None
    odd: list[int] = field(default_factory=list)
    """Members whose batch has another shape. The stack has another's in its place, and they step alone."""

    def batch_of(self, index: int) -> Any:
        return self.columns(self.items[index]) if self.columns else self.items[index]


def loader_of(columns: Columns | None, device: torch.device) -> Load | None:
    """Only the batch goes to a GPU, since the data may not fit there."""
    if columns is None or device.type == "cpu":
        return columns
    return lambda rows: batches.move(columns(rows), device)


def take_batches(work: Mapping[Learner, Assignment], columns: Load | None) -> Batches:
    given = Batches(columns=columns)
    for learner, assignment in work.items():
        if columns:
            item = learner.cursor.take(assignment, learner.step.steps)
            samples = len(item)
        else:
            with learner.random.active(), learner.context.active():
                item = learner.cursor.take(assignment, learner.step.steps)
                item, samples = (END, 0) if item is END else learner.step.load(item)
        given.items.append(item)
        given.samples.append(samples)
    kinds: list[Hashable] = list(given.samples) if columns else list(map(_kind_of, given.items))
    kind, count = Counter(kinds).most_common(1)[0]
    if 2 * count <= len(kinds) or any(item is END for item in given.items):
        return given
    given.kind = kind
    if kind == NOT_TENSORS:
        return given
    usual = given.items[kinds.index(kind)]
    given.odd = [index for index, item_kind in enumerate(kinds) if item_kind != kind]
    filled = [item if item_kind == kind else usual for item, item_kind in zip(given.items, kinds, strict=True)]
    given.stacked = _stack(filled, columns)
    return given


def _stack(items: list[Any], columns: Load | None) -> Any:
    if columns:
        return batches.map_tensors(columns(np.concatenate(items)), lambda whole: whole.unflatten(0, (len(items), -1)))
    parts = zip(*map(batches.leaves, items), strict=True)
    return batches.map_tensors(items[0], lambda _: torch.stack(next(parts)))


def _kind_of(batch: Any) -> Hashable:
    for part in nested.leaves(batch):
        if type(part) is not Tensor or part.layout != torch.strided or part.requires_grad:
            return NOT_TENSORS
    return batches.signature(batch), tuple(batch) if isinstance(batch, dict) else None
