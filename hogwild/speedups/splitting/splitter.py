"""Splits a batch over a pool of workers, and checks that against the whole batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.batching.decorator import uses_batched
from hogwild.data import batches
from hogwild.data.generators import generators_in
from hogwild.errors import WorkerError
from hogwild.jit.check.comparison import compare
from hogwild.jit.refusal import Refusal
from hogwild.pool.dispatcher import Dispatcher, add_up, shrinking_chunks
from hogwild.pool.service import PoolService
from hogwild.runtime import randomness
from hogwild.speedups.splitting.draws import ConstantDraws
from hogwild.speedups.splitting.parts import Part, PartLoss
from hogwild.speedups.splitting.weighting import PartNote, Weighting, weighting_for
from hogwild.verify.copies import ModelCopies
from hogwild.worker.context import LearnerContext
from hogwild.worker.task import Task


class Splitter:
    def __init__(
        self,
        dispatcher: Dispatcher,
        part_loss: PartLoss,
        may_replace: Callable[[WorkerError], bool],
        task: Task,
        context: LearnerContext,
    ) -> None:
        """`part_loss` must be among the dispatcher's extras, so that the data travels only once."""
        self._dispatcher = dispatcher
        self._part_loss = part_loss
        self._may_replace = may_replace
        self._task = task
        self._context = context
        self._batches_calls = uses_batched(task.model, task.loss)
        self._weighting = Weighting()

    def check(self, item: Any, samples: int, sandbox: ModelCopies) -> None:
        """Raises Refusal unless the parts add up to the whole batch's gradient."""
        [whole] = self._parts(item, samples, [range(samples)])
        parts = self._parts(item, samples, self._spans(item, samples))
        generators = generators_in([self._task.source.load])
        states = list(map(randomness.state_of, generators))
        notes: list[PartNote] = []

        def backward(split: Sequence[Part], weighting: Weighting) -> Mapping[str, Tensor]:
            notes.clear()
            try:
                with ConstantDraws():
                    weighted = [self._part_loss.weighted(_copy_of(part, weighting)) for part in split]
            finally:
                for generator, state in zip(generators, states, strict=True):
                    randomness.load_state(generator, state)
            notes.extend(note for _, note in weighted)
            total = weighting.total(notes)
            if total is None:
                raise Refusal("the terms of the loss weigh the samples differently", final=False)
            torch.autograd.backward([loss / total for loss, _ in weighted if loss is not None and loss.requires_grad])
            return {"the loss": torch.tensor(weighting.loss(notes, total), device="cpu")}

        def experiment(split: Sequence[Part], weighting: Weighting) -> Callable:
            return sandbox.experiment(lambda: backward(split, weighting))

        as_it_is = Weighting(is_sum=True)
        experiment([whole], as_it_is)(0)
        [whole_note] = notes
        experiment(parts, as_it_is)(0)
        weighting = weighting_for(whole_note, notes)
        try:
            compare(experiment([whole], as_it_is), experiment(parts, weighting))
        except Refusal as refusal:
            reason = f"the loss is neither a sum nor a mean over samples that leave each other alone ({refusal})"
            raise Refusal(reason, final=False) from None
        self._weighting = weighting

    def backward(self, item: Any, samples: int) -> float | None:
        """Leaves the gradient in `.grad`. None if this batch has to be computed whole."""
        try:
            spans = self._spans(item, samples)
            parts = self._parts(item, samples, spans)
        except Refusal:
            return None
        call, leaves = self._dispatcher.write(self._part_loss, parts, [range(at, at + 1) for at in range(len(parts))])
        while True:
            try:
                answers = self._dispatcher.spread(PoolService.gradients, call, "the batch's samples", spans)
                break
            except WorkerError as error:
                if not self._may_replace(error):
                    raise
                self._dispatcher.make_ready()  # the same call again: same draws, same update
        notes = [note for part_notes, _ in answers for note in part_notes]
        total = self._weighting.total(notes)
        if total is None:
            return None
        self._context.log(self._weighting.logged(notes))
        gradients = add_up(handles for _, handles in answers)
        scaled = [gradient.div_(total) for gradient in gradients.values()]
        torch.autograd.backward([leaves[index] for index in gradients], scaled)
        return self._weighting.loss(notes, total)

    def _parts(self, item: Any, samples: int, spans: list[range]) -> list[Part]:
        position = self._context.worker, self._context.step, self._context.fraction() or 0.0
        if len(spans) == 1:
            return [Part(item, samples, position, self._weighting)]
        try:
            items = [batches.cut(item, slice(span.start, span.stop), samples) for span in spans]
        except ValueError as error:
            raise Refusal(str(error), final=False) from None
        return [
            Part(part_items, len(span), position, self._weighting)
            for part_items, span in zip(items, spans, strict=True)
        ]

    def _spans(self, item: Any, samples: int) -> list[range]:
        """Samples that are looped over are balanced in small parts; a batched model prefers few."""
        load = self._task.source.load
        workers = self._dispatcher.count
        is_list = load is None and isinstance(item, list) and not isinstance(item, batches.ColumnList)
        if is_list and batches.may_be_columns(item):
            reason = "a short list of equally long tensors may be columns or samples. Yield columns as a tuple"
            raise Refusal(reason, final=False)
        if (list in (load, getattr(load, "collate", None)) or is_list) and not self._batches_calls:
            return shrinking_chunks(samples, workers)
        bounds = np.linspace(0, samples, min(workers, samples) + 1).astype(int).tolist()
        return list(map(range, bounds, bounds[1:]))


def _copy_of(part: Part, weighting: Weighting) -> Part:
    """A loss may change its batch."""
    return replace(part, item=batches.deep_copy(part.item), weighting=weighting)
