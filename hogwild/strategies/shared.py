"""Shared mode, which is Hogwild: all workers of a node update one model, without locks."""

from hogwild.distributed.averaging import Averager, Merger
from hogwild.distributed.cluster import Nodes
from hogwild.distributed.touched import TouchedRows
from hogwild.model.sharing import sparse_tables
from hogwild.scheduling.placement import Placement, PlacementPlan
from hogwild.strategies import worker_count
from hogwild.strategies.base import Strategy, Supervision
from hogwild.worker.learner import StepFactory
from hogwild.worker.task import Task


class Shared(Strategy):
    shares_updates = True

    def place(self, nodes: Nodes, tasks: list[Task]) -> PlacementPlan:
        processes = nodes.gather(self.wanted_workers(nodes))
        counts = [max(1, count) for count in processes]
        choice = None
        if all(nodes.gather(self.config.workers is None)):
            chosen = worker_count.choose(self.config, tasks[0].model, tasks[0].source, counts)
            counts = nodes.from_leader(chosen.workers)
            reason = chosen.reason
            if 0 in counts:
                reason += f", so only {len(counts) - counts.count(0)} of {len(counts)} nodes trained"
            choice = self.describe_choice(sum(counts), sum(processes), reason)
            processes = counts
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
            choice=choice,
        )

    def merger(self, nodes: Nodes, tasks: list[Task], plan: PlacementPlan) -> Merger:
        if len(set(plan.owners)) == 1:
            return super().merger(nodes, tasks, plan)
        return Averager(nodes, tasks[0].model, tasks[0].touched, len(set(plan.owners)))

    def start(self, tasks: list[Task], plan: PlacementPlan, supervision: Supervision) -> StepFactory:
        if len(set(plan.owners)) > 1 and sparse_tables(tasks[0].model):
            tasks[0].touched = TouchedRows(tasks[0].model)
        return super().start(tasks, plan, supervision)
