"""Shared mode, which is Hogwild: all workers of a node update one model, without locks."""

from hogwild.distributed.cluster import Nodes
from hogwild.distributed.touched import TouchedRows
from hogwild.model.sharing import sparse_tables
from hogwild.scheduling.placement import Placement, PlacementPlan
from hogwild.strategies.base import Strategy, Supervision
from hogwild.worker.learner import StepFactory
from hogwild.worker.task import Task


class Shared(Strategy):
    shares_updates = True

    def place(self, nodes: Nodes, saved_members: int | None) -> PlacementPlan:
        processes = nodes.gather(self.wanted_workers(nodes))
        counts = [max(1, count) for count in processes]
        first = sum(counts[: nodes.rank])
        slots = range(sum(counts))
        local = range(first, first + counts[nodes.rank])
        return PlacementPlan(
            models=[slots],
            owners=[node for node, count in enumerate(counts) for _ in range(count)],
            workers={slot: [Placement(f"worker {slot}", slot, 0, slots, local)] for slot in local},
            processes=processes[nodes.rank],
            all_processes=sum(processes),
            learners_in_caller=not processes[nodes.rank],
        )

    def start(self, tasks: list[Task], plan: PlacementPlan, supervision: Supervision) -> StepFactory:
        if len(set(plan.owners)) > 1 and sparse_tables(tasks[0].model):
            tasks[0].touched = TouchedRows(tasks[0].model)
        return super().start(tasks, plan, supervision)
