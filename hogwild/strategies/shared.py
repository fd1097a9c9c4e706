"""Shared mode, which is Hogwild: all workers of a node update one model, without locks."""

from hogwild.distributed.cluster import Nodes
from hogwild.scheduling.placement import Placement, PlacementPlan
from hogwild.strategies.base import Strategy


class Shared(Strategy):
    shares_updates = True

    def place(self, nodes: Nodes, saved_members: int | None) -> PlacementPlan:
        processes = nodes.gather(self.wanted_workers(nodes))
        counts = [max(1, count) for count in processes]
        first, slots = sum(counts[: nodes.rank]), range(sum(counts))
        local = range(first, first + counts[nodes.rank])
        return PlacementPlan(
            models=[slots],
            owners=[node for node, count in enumerate(counts) for _ in range(count)],
            workers={slot: [Placement(f"worker {slot}", slot, 0, slots, local)] for slot in local},
            processes=processes[nodes.rank],
            all_processes=sum(processes),
            learners_in_caller=not processes[nodes.rank],
        )
