"""Sync mode: one learner in the caller, whose gradient comes from a pool of workers."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.modes.dispatcher import Dispatcher, add_up, shrinking_chunks
from hogwild.modes.learner import Learner, Rules, Task
from hogwild.parts import batches, losses
from hogwild.parts.board import Board, Seat
from hogwild.runtime.errors import WorkerError


class PartLoss:
    """Runs in a worker: loads one part of a batch, and weighs its loss by what the part counts for."""

    def __init__(self, task: Task) -> None:
        self._model, self._load, self._loss = task.model, task.source.load, task.loss

    def __call__(self, part: tuple[Any, int]) -> tuple[Tensor | None, tuple[float, float | None]]:
        item, samples = part
        batch = self._load(item) if self._load else item
        loss = losses.scalar(self._loss(self._model, batch))
        weight = losses.weight_of_part(self._loss, batch, samples)
        if weight == 0:  # all its targets are ignored, so its mean is NaN and counts for nothing
            return None, (0.0, 0)
        weighted = loss if weight is None else loss * weight
        return weighted, (weighted.item(), weight)


class SyncLearner(Learner):
    def __init__(
        self,
        dispatcher: Dispatcher,
        part_loss: PartLoss,
        may_replace: Callable[[WorkerError], bool],
        task: Task,
        rules: Rules,
        board: Board,
        seat: Seat,
    ) -> None:
        """`part_loss` must be among the dispatcher's extras, so that the data travels only once."""
        super().__init__(task, rules, board, seat)
        self._dispatcher, self._part_loss, self._may_replace = dispatcher, part_loss, may_replace

    def load(self, item: Any) -> Any:
        return item  # each worker loads its own part

    def backward(self, item: Any, batch: Any) -> tuple[float, int]:
        samples = len(item) if self.task.source.load else batches.count_samples(item)
        spans = self._spans(item, samples)
        parts = [
            (batches.cut(item, slice(s.start, s.stop), samples) if len(spans) > 1 else item, len(s)) for s in spans
        ]
        call, leaves = self._dispatcher.write(self._part_loss, parts, [range(at, at + 1) for at in range(len(parts))])
        while True:
            try:
                answers = self._dispatcher.spread("gradients", call, "the batch's samples", spans)
                break
            except WorkerError as error:
                if not self._may_replace(error):
                    raise
                self._dispatcher.make_ready()  # the same call again: same draws, same update
        notes = [note for notes, _ in answers for note in notes]
        total = 1 if notes[0][1] is None else sum(weight for _, weight in notes)
        if not total:
            return float("nan"), samples
        gradients = add_up(slips for _, slips in answers)
        torch.autograd.backward(
            [leaves[place] for place in gradients], [each.div_(total) for each in gradients.values()]
        )
        return sum(value for value, _ in notes) / total, samples

    def _spans(self, item: Any, samples: int) -> list[range]:
        """Samples that are looped over are balanced in small parts; a batched model prefers few."""
        load, workers = self.task.source.load, self._dispatcher.count
        if load is None and isinstance(item, list) and batches.may_be_columns(item):
            warnings.warn(
                "mode='sync' gave a batch to one worker whole: a short list of equally long tensors may be "
                "columns or samples. Yield columns as a tuple.",
                stacklevel=2,
            )
            return [range(samples)]
        if list in (load, getattr(load, "collate", None)) or (load is None and isinstance(item, list)):
            return shrinking_chunks(samples, workers)
        bounds = np.linspace(0, samples, min(workers, samples) + 1).astype(int).tolist()
        return list(map(range, bounds, bounds[1:]))
