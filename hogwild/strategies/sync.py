"""Sync mode: one learner in the caller, whose gradient comes from a pool of workers."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.batching.decorator import uses_batched
from hogwild.config import TrainConfig
from hogwild.context import Context, Worker
from hogwild.data import batches
from hogwild.data.generators import generators_in
from hogwild.distributed import cluster
from hogwild.errors import WorkerError
from hogwild.model import losses
from hogwild.model.fingerprint import PrivateWrites
from hogwild.pool.dispatcher import Dispatcher, add_up, shrinking_chunks
from hogwild.pool.service import PoolService
from hogwild.reporting.logged import Sums
from hogwild.runtime import randomness
from hogwild.scheduling.placement import Placement, PlacementPlan
from hogwild.strategies.base import Strategy, Supervision
from hogwild.worker.learner import StepFactory
from hogwild.worker.step import EagerStep, StepParts
from hogwild.worker.task import Task


class Sync(Strategy):
    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self._dispatcher: Dispatcher | None = None
        if config.device.type != "cpu":
            raise ValueError("mode='sync' works on the CPU only. On a GPU use a plain loop, or another mode.")
        if config.has_own_step:
            raise ValueError(
                "mode='sync' computes the gradient itself, so it needs `loss`. For `step`, use another mode."
            )
        if config.compile:
            raise ValueError("mode='sync' has no compiled step. Leave `compile` out, or use another mode.")
        if cluster.is_launched():
            raise ValueError(
                "mode='sync' works on one node only. Under torchrun use mode='shared', or DistributedDataParallel."
            )

    def place(self, nodes: cluster.Nodes, saved_members: int | None) -> PlacementPlan:
        workers = self.wanted_workers(nodes)
        return PlacementPlan([range(1)], [0], {0: [Placement.alone()]}, workers, workers, learners_in_caller=True)

    def start(self, tasks: list[Task], plan: PlacementPlan, supervision: Supervision) -> StepFactory:
        if not plan.processes:
            return super().start(tasks, plan, supervision)
        model, part_loss = tasks[0].model, PartLoss(tasks[0], reseeds=plan.processes > 1)
        self._dispatcher = Dispatcher(model, plan.processes, self.config.threads, [part_loss], supervision.check)
        self._dispatcher.make_ready()
        return partial(SyncStep, self._dispatcher, part_loss, supervision.may_replace)

    def pids(self) -> list[int]:
        return self._dispatcher.manager.pids() if self._dispatcher else []

    def close(self, gently: bool) -> None:
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher:
            dispatcher.close(gently)


class PartContext(Context):
    """The learner's, as a part of its batch sees it."""

    def __init__(self, worker: Worker, step: int, progress: float) -> None:
        super().__init__(worker, step, progress)
        self.logged: list[tuple[str, float]] = []

    def log(self, values: Mapping[str, Any]) -> None:
        self.logged += losses.as_floats(values)


@dataclass
class PartNote:
    loss: float | None
    weight: float | None
    """What the part counts for. None if the loss is a sum."""
    logged: list[tuple[str, float]]


class PartLoss:
    """Runs in a worker: loads one part of a batch, and weighs its loss by what the part counts for."""

    def __init__(self, task: Task, reseeds: bool) -> None:
        self._model, self._load, self._loss, self._reseeds = task.model, task.source.load, task.loss, reseeds
        self._calls = 0

    @cached_property
    def _generators(self) -> list[randomness.Generator]:
        return generators_in([self._load, self._model, self._loss]) if self._reseeds else []

    @cached_property
    def _private_writes(self) -> PrivateWrites:
        return PrivateWrites({"loss": self._loss})

    def __call__(self, part: tuple[Any, int, tuple[Worker, int, float]]) -> tuple[Tensor | None, PartNote]:
        item, samples, position = part
        for generator in self._generators:  # each worker has a copy of it, and all would draw alike
            randomness.reseed(generator, randomness.draw_seed())
        private_writes, self._calls = self._private_writes, self._calls + 1
        with (context := PartContext(*position)).active():
            batch = self._load(item) if self._load else item
            loss, extras = losses.split(self._loss(self._model, batch))
        context.log(extras)
        if self._calls.bit_count() == 1:  # ever more rarely
            private_writes.check()
        weight = losses.weight_of_part(self._loss, batch, samples)
        if loss is None or weight == 0:  # if all its targets are ignored, its mean is NaN and counts for nothing
            return None, PartNote(loss if loss is None else 0.0, 0, context.logged)
        weighted = loss if weight is None else loss * weight
        return weighted, PartNote(weighted.item(), weight, context.logged)


class SyncStep(EagerStep):
    def __init__(
        self, dispatcher: Dispatcher, part_loss: PartLoss, may_replace: Callable[[WorkerError], bool], parts: StepParts
    ) -> None:
        """`part_loss` must be among the dispatcher's extras, so that the data travels only once."""
        super().__init__(parts)
        self._dispatcher, self._part_loss, self._may_replace = dispatcher, part_loss, may_replace
        self._batches_calls = uses_batched(self.task.model, self.task.loss)

    def load(self, item: Any) -> tuple[Any, int]:
        samples = len(item) if self.task.source.load else batches.count_samples(item)
        return (item, samples), samples  # each worker loads its own part

    def why_not_compiled(self) -> str:
        return "sync mode splits each batch over the workers"

    def backward(self, batch: tuple[Any, int]) -> float | None:
        item, samples = batch
        position = self.context.worker, self.context.step, self.context.fraction() or 0.0
        spans = self._spans(item, samples)
        parts = [
            (batches.cut(item, slice(s.start, s.stop), samples) if len(spans) > 1 else item, len(s), position)
            for s in spans
        ]
        call, leaves = self._dispatcher.write(self._part_loss, parts, [range(at, at + 1) for at in range(len(parts))])
        while True:
            try:
                answers = self._dispatcher.spread(PoolService.gradients, call, "the batch's samples", spans)
                break
            except WorkerError as error:
                if not self._may_replace(error):
                    raise
                self._dispatcher.make_ready()  # the same call again: same draws, same update
        notes = [note for notes, _ in answers for note in notes]
        self._log(notes, spans)
        if all(note.loss is None for note in notes):
            return None
        total = 1 if any(note.weight is None for note in notes) else sum(note.weight for note in notes)
        if not total:
            return float("nan")
        gradients = add_up(handles for _, handles in answers)
        torch.autograd.backward(
            [leaves[place] for place in gradients], [each.div_(total) for each in gradients.values()]
        )
        return sum(note.loss or 0.0 for note in notes) / total

    def _log(self, notes: list[PartNote], spans: list[range]) -> None:
        """One value a step for each name, in which a part counts by its samples."""
        sums = Sums()
        for note, span in zip(notes, spans, strict=True):
            for name, value in note.logged:
                sums.add(name, value * len(span), len(span))
        self.context.log(sums.means())

    def _spans(self, item: Any, samples: int) -> list[range]:
        """Samples that are looped over are balanced in small parts; a batched model prefers few."""
        load, workers = self.task.source.load, self._dispatcher.count
        is_list = load is None and isinstance(item, list) and not isinstance(item, batches.ColumnList)
        if is_list and batches.may_be_columns(item):
            warnings.warn(
                "mode='sync' gave a batch to one worker whole: a short list of equally long tensors may be "
                "columns or samples. Yield columns as a tuple.",
                stacklevel=2,
            )
            return [range(samples)]
        if (list in (load, getattr(load, "collate", None)) or is_list) and not self._batches_calls:
            return shrinking_chunks(samples, workers)
        bounds = np.linspace(0, samples, min(workers, samples) + 1).astype(int).tolist()
        return list(map(range, bounds, bounds[1:]))
