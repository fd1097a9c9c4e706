"""Sync mode: one learner in the caller, whose gradient comes from a pool of workers."""

from collections.abc import Callable
from functools import partial

from hogwild.config import TrainConfig
from hogwild.distributed import cluster
from hogwild.errors import WorkerError
from hogwild.pool.dispatcher import Dispatcher
from hogwild.scheduling.placement import Placement, PlacementPlan
from hogwild.speedups.names import SPLITTING
from hogwild.speedups.splitting.parts import PartLoss
from hogwild.speedups.step import GatedStep
from hogwild.strategies.base import Strategy, Supervision
from hogwild.verify.gate import Gate, SpeedUp
from hogwild.worker.learner import StepFactory
from hogwild.worker.step import LossStep, StepParts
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
            raise ValueError("mode='sync' has no replayed step. Leave `compile` out, or use another mode.")
        if cluster.is_launched():
            raise ValueError(
                "mode='sync' works on one node only. Under torchrun use mode='shared', or DistributedDataParallel."
            )

    def place(self, nodes: cluster.Nodes, tasks: list[Task]) -> PlacementPlan:
        workers = self.wanted_workers(nodes)
        choice = self.describe_choice(workers, workers, "their number does not change the updates")
        return PlacementPlan(
            [range(1)], [0], {0: [Placement.alone()]}, workers, workers, learners_in_caller=True, choice=choice
        )

    def start(self, tasks: list[Task], plan: PlacementPlan, supervision: Supervision) -> StepFactory:
        if not plan.processes:
            return super().start(tasks, plan, supervision)
        model = tasks[0].model
        part_loss = PartLoss(tasks[0], reseeds=plan.processes > 1)
        self._dispatcher = Dispatcher(model, plan.processes, self.config.threads, [part_loss], supervision.check)
        self._dispatcher.make_ready()
        return partial(_sync_step, self._dispatcher, part_loss, supervision.may_replace)

    def pids(self) -> list[int]:
        return self._dispatcher.manager.pids() if self._dispatcher else []

    def close(self, gently: bool) -> None:
        dispatcher = self._dispatcher
        self._dispatcher = None
        if dispatcher:
            dispatcher.close(gently)


def _sync_step(
    dispatcher: Dispatcher, part_loss: PartLoss, may_replace: Callable[[WorkerError], bool], parts: StepParts
) -> LossStep:
    step = GatedStep(parts, loads_elsewhere=True)

    def splitting() -> SpeedUp:
        from hogwild.speedups.splitting.speed_up import Splitting

        return Splitting(step, dispatcher, part_loss, may_replace)

    step.gate = Gate(SPLITTING, splitting)
    return step
