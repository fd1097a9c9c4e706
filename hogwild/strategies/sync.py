"""Sync mode: one learner in the caller, whose gradient comes from a pool of workers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hogwild.config import TrainConfig
from hogwild.data import batches
from hogwild.distributed import cluster
from hogwild.errors import WorkerError
from hogwild.pool.dispatcher import Dispatcher
from hogwild.scheduling.placement import Placement, PlacementPlan
from hogwild.speedups.splitting.parts import PartLoss
from hogwild.speedups.splitting.splitter import Splitter
from hogwild.strategies.base import Strategy, Supervision
from hogwild.tuning.chooser import Choice, Refusal
from hogwild.tuning.observation import Observation
from hogwild.tuning.trial import Sandbox
from hogwild.worker.learner import StepFactory
from hogwild.worker.step import EagerStep, StepParts, load_batch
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


class SyncStep(EagerStep):
    def __init__(
        self, dispatcher: Dispatcher, part_loss: PartLoss, may_replace: Callable[[WorkerError], bool], parts: StepParts
    ) -> None:
        super().__init__(parts)
        self._splitter = Splitter(dispatcher, part_loss, may_replace, parts.task, parts.context)
        self._record = parts.chooser["split batches"]

    def load(self, item: Any) -> tuple[Any, int]:
        samples = len(item) if self.task.source.load else batches.count_samples(item)
        return (item, samples), samples  # each worker loads its own part

    def why_not_compiled(self) -> str:
        return "sync mode splits each batch over the workers"

    def backward(self, batch: tuple[Any, int]) -> float | None:
        item, samples = batch
        choice = self._record.choose(self.steps)
        if choice is Choice.CHECK:
            buffers = {name: buffer.clone() for name, buffer in self.task.model.named_buffers()}
            seen = Observation(self, load_batch(self.task, batches.deep_copy(item))[0])

            def check() -> None:
                seen.refuse_side_effects()
                for name, buffer in self.task.model.named_buffers():
                    if not buffer.equal(buffers[name]):
                        raise Refusal(f"a step changes `{name}`", final=False)
                self._splitter.check(item, samples, Sandbox({"": self.task.model}, leaves=seen.leaves))

            if seen.loss is None or not (self._record.check(self.steps, None, check) and seen.undo()):
                return seen.loss
            self.updater.clear()
        loss = None if choice is Choice.EAGER else self._splitter.backward(item, samples)
        return super().backward(load_batch(self.task, item)[0]) if loss is None else loss
