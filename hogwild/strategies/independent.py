"""Independent mode: each member of an ensemble has one learner, and a worker may have several members."""

from typing import Any

from torch import nn

from hogwild.data.sources import IndexedSource, Source
from hogwild.distributed.averaging import Gatherer, Merger
from hogwild.distributed.cluster import Nodes
from hogwild.ensemble import Ensemble
from hogwild.model.losses import Loss
from hogwild.runtime.serialization import cloning
from hogwild.scheduling.placement import Placement, PlacementPlan
from hogwild.strategies import limits
from hogwild.strategies.base import Strategy
from hogwild.worker.task import Task


class Independent(Strategy):
    trains_ensemble = True

    def place(self, nodes: Nodes, saved_members: int | None) -> PlacementPlan:
        wanted = self.wanted_workers(nodes)
        counts = nodes.gather(max(1, wanted))
        members = self.config.members or saved_members or sum(counts)
        if self.config.workers is None and self.config.device.type == "cuda":
            counts = [1] * nodes.count  # processes only take turns on a GPU; a stack fills it
        # Across the nodes first, so that a small ensemble still uses all of them.
        hosts = [node for turn in range(max(counts)) for node, count in enumerate(counts) if turn < count][:members]
        workers = {
            rank: [
                Placement.alone(f"member {member}", member, -(-members // len(hosts)), members)
                for member in range(rank, members, len(hosts))
            ]
            for rank, node in enumerate(hosts)
            if node == nodes.rank
        }
        processes = len(workers) if wanted else 0
        return PlacementPlan(
            models=[range(member, member + 1) for member in range(members)],
            owners=[hosts[member % len(hosts)] for member in range(members)],
            workers=workers,
            processes=processes,
            all_processes=sum(nodes.gather(processes)),
            learners_in_caller=not processes,
        )

    def build(self, template: Any, source: Source, loss: Loss, seed: int, count: int) -> tuple[nn.Module, list[Task]]:
        if isinstance(template, nn.Module) and cloning.refers_to(self.config.evaluate, template):
            raise ValueError("`evaluate` closes over the template, which an ensemble never trains. Use its argument.")
        # Iterable data has a position and user code may have state, so each member gets its own.
        companions = [loss, self.config.optimizer, None if isinstance(source, IndexedSource) else source]
        tasks: list[Task] = []
        for member in range(count):
            # A factory's model is cloned too: it may put one layer, or one tensor, into all that it builds.
            model, (own_loss, optimizer, own_source) = cloning.clone(
                self.instantiate(template, seed, member), companions
            )
            if not tasks:
                limits.refuse_large_ensemble(model, count)
            tasks.append(Task(model, own_source or source, own_loss, optimizer))
        ensemble = Ensemble(task.model for task in tasks)
        ensemble.training = tasks[0].model.training
        return ensemble, tasks

    def merger(self, nodes: Nodes, tasks: list[Task], plan: PlacementPlan) -> Merger:
        return Gatherer(nodes, [task.model for task in tasks], plan.owners)

    def attribute_name(self, member: int, name: str) -> str:
        return f"members.{member}.{name.removeprefix('.')}"
