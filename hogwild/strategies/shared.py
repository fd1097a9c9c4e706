"""Shared mode, which is Hogwild: all workers of a node update one model, without locks."""

from hogwild.data.streams import PerWorkerSource
from hogwild.distributed.averaging import Averager, Merger
from hogwild.distributed.cluster import Nodes
from hogwild.distributed.touched import TouchedRows
from hogwild.jit.codegen.llvm.engine import can_run_code
from hogwild.model.sharing import sparse_tables
from hogwild.scheduling.placement import Placement, PlacementPlan
from hogwild.strategies.base import Strategy, Supervision
from hogwild.worker.learner import StepFactory
from hogwild.worker.task import Task

_MOST_OWN_STREAMS = 8
"""For a dense model. Each stream of `data(worker)` takes a process, however few of them may train at once."""


class Shared(Strategy):
    shares_updates = True
    _averages_by_rows = False

    def place(self, nodes: Nodes, tasks: list[Task]) -> PlacementPlan:
        is_open = all(nodes.gather(self.config.workers is None))
        wanted = self.wanted_workers(nodes)
        processes = nodes.gather(self._most_workers(wanted, tasks[0]) if is_open else wanted)
        if nodes.count > 1 and sparse_tables(tasks[0].model):
            self._averages_by_rows = all(nodes.gather(can_run_code()))
        counts = [max(1, count) for count in processes]
        first = sum(counts[: nodes.rank])
        slots = range(sum(counts))
        local = range(first, first + counts[nodes.rank])
        is_measured = is_open and len(slots) > 1
        reason = "processes only take turns on a GPU" if wanted > 1 else "there is no CPU for another"
        return PlacementPlan(
            models=[slots],
            owners=[node for node, count in enumerate(counts) for _ in range(count)],
            workers={
                slot: [Placement(f"worker {slot}", slot, 0, slots, local, is_measured=is_measured)] for slot in local
            },
            processes=processes[nodes.rank],
            all_processes=sum(processes),
            learners_in_caller=not processes[nodes.rank],
            choice=self.describe_choice(1, wanted, reason) if is_open and not is_measured else None,
            is_measured=is_measured,
        )

    def _most_workers(self, cpus: int, task: Task) -> int:
        if self.config.device.type != "cpu":
            return 1
        if isinstance(task.source, PerWorkerSource) and not sparse_tables(task.model):
            return min(cpus, _MOST_OWN_STREAMS)
        return cpus

    def merger(self, nodes: Nodes, tasks: list[Task], plan: PlacementPlan) -> Merger:
        return Averager(nodes, tasks[0].model, tasks[0].touched)

    def start(self, tasks: list[Task], plan: PlacementPlan, supervision: Supervision) -> StepFactory:
        if self._averages_by_rows:
            tasks[0].touched = TouchedRows(tasks[0].model)
        return super().start(tasks, plan, supervision)
