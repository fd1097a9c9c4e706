"""Independent mode: each member of an ensemble has one learner, and a worker may have several members."""

import zlib
from typing import Any

import numpy as np
from torch import nn

from hogwild.config import TrainConfig
from hogwild.data.sources import IndexedSource, Source
from hogwild.distributed.cluster import Nodes
from hogwild.ensemble import Ensemble
from hogwild.model.losses import Loss, Supervised
from hogwild.runtime.internals import has_values
from hogwild.runtime.serialization import cloning
from hogwild.scheduling.placement import Placement, PlacementPlan
from hogwild.strategies import limits, member_options
from hogwild.strategies.base import Strategy
from hogwild.worker.task import Task


class Independent(Strategy):
    trains_ensemble = True

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self._subsets: list[np.ndarray] = []
        if config.subsets is not None:
            self._subsets = [_indices(index, subset) for index, subset in enumerate(config.subsets)]
            self._expect(len(self._subsets), "subsets")

    def check_model(self, model: Any) -> None:
        if not isinstance(model, list | tuple):
            return super().check_model(model)
        owners: dict[int, int] = {}
        for index, member in enumerate(model):
            if not isinstance(member, nn.Module):
                raise TypeError(f"`model[{index}]` must be an nn.Module, not {type(member).__name__}.")
            for name, tensor in [*member.named_parameters(), *member.named_buffers()]:
                address = tensor.untyped_storage().data_ptr() if has_values(tensor) else 0
                owner = owners.setdefault(address, index)
                if address and owner != index:
                    raise ValueError(f"`model[{index}]` shares `{name}` with `model[{owner}]`. Give each its own copy.")
        self._expect(len(model), "model")

    def describe(self, source: Source) -> str:
        description = self._describe_subsets(source)
        batching = [member_options.batching_of(self.config, member) for member in range(len(self.config.settings))]
        if isinstance(source, IndexedSource) and any(source.batching() | one != source.batching() for one in batching):
            return f"{description}, batched by each member's settings"
        return description

    def _describe_subsets(self, source: Source) -> str:
        if not self._subsets:
            return source.describe()
        if not isinstance(source, IndexedSource):
            raise TypeError(
                "`subsets` needs `data` whose samples have indices: columns, a map-style dataset or a list."
            )
        checksum = 0
        for index, indices in enumerate(self._subsets):
            if indices.max() >= source.size:
                raise ValueError(f"`subsets[{index}]` names sample {indices.max()}, but `data` has {source.size}.")
            checksum = zlib.crc32(indices.data, zlib.crc32(b"|", checksum))
        return f"{source.describe()}, in `subsets` {checksum:08x}"

    def models_in(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, Ensemble)
        return list(model)

    def count_models(self, nodes: Nodes, saved_members: int | None) -> int:
        workers = nodes.gather(max(1, self.wanted_workers(nodes)))
        return self.config.members or saved_members or sum(workers)

    def place(self, nodes: Nodes, tasks: list[Task]) -> PlacementPlan:
        wanted = self.wanted_workers(nodes)
        counts = nodes.gather(max(1, wanted))
        cpus = sum(counts)
        members = len(tasks)
        reason = "each member trains in one worker, by itself"
        if self.config.workers is None and self.config.device.type == "cuda":
            counts = [1] * nodes.count
            reason = "processes only take turns on a GPU"
        # Across the nodes first, so that a small ensemble still uses all of them.
        hosts = [node for turn in range(max(counts)) for node, count in enumerate(counts) if turn < count][:members]
        workers = {
            rank: [
                Placement.alone(
                    f"member {member}", member, -(-members // len(hosts)), members, self.config.settings_of(member)
                )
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
            choice=self.describe_choice(len(hosts), cpus, reason),
        )

    def build(self, template: Any, source: Source, loss: Loss, seed: int, count: int) -> tuple[nn.Module, list[Task]]:
        if isinstance(template, nn.Module) and cloning.refers_to(self.config.evaluate, template):
            raise ValueError("`evaluate` closes over the template, which an ensemble never trains. Use its argument.")
        # Iterable data has a position and user code may have state, so each member gets its own.
        config = self.config
        companions = [loss, config.optimizer, config.scheduler, None if isinstance(source, IndexedSource) else source]
        kept = cloning.ids_in(template) if isinstance(template, list | tuple) else set()
        size = limits.EnsembleSize([config.settings_of(member) for member in range(count)])
        tasks: list[Task] = []
        for member in range(count):
            if isinstance(template, list | tuple):
                model = self.instantiate(template[member], seed, member)
                copies = cloning.copy_around(kept, companions)
            else:
                # A factory's model is cloned too: it may put one layer, or one tensor, into all that it builds.
                model, copies = cloning.clone(self.instantiate(template, seed, member), companions)
                size.add(member, model)
            own_loss, optimizer, scheduler, own_source = copies
            if self._subsets and isinstance(source, IndexedSource):
                own_source = source.subset(self._subsets[member])
            if isinstance(source, IndexedSource) and (batching := member_options.batching_of(config, member)):
                own_source = (own_source or source).rebatched(batching)
            tasks.append(Task(model, own_source or source, own_loss, optimizer, scheduler))
        source.use_type_of(tasks[0].model, isinstance(loss, Supervised))
        ensemble = Ensemble(task.model for task in tasks)
        ensemble.training = tasks[0].model.training
        return ensemble, tasks

    def _expect(self, count: int, name: str) -> None:
        if not count:
            raise ValueError(f"`{name}` is empty, so the ensemble would have no member.")
        if self.config.members not in (None, count):
            raise ValueError(f"`{name}` has {count} entries, but the ensemble has {self.config.members} `members`.")
        self.config.members = count


def _indices(index: int, subset: Any) -> np.ndarray:
    indices = (
        np.asarray(subset) if not isinstance(subset, tuple) or np.isscalar(next(iter(subset), 0)) else np.empty((0, 0))
    )
    if indices.dtype == bool:
        raise TypeError(f"`subsets[{index}]` is a mask. Pass its indices: np.flatnonzero(mask).")
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu" or indices.min() < 0:
        raise ValueError(f"`subsets[{index}]` must be one array of sample indices from 0 up, not {subset!r:.80}.")
    return np.ascontiguousarray(indices, np.int64)
