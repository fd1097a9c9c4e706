"""What differs between the modes. The defaults suit a mode that trains one model."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from hogwild.checkpoint.format import Setup
from hogwild.config import TrainConfig
from hogwild.context import Context, Worker
from hogwild.data.sources import IndexedSource, Source
from hogwild.distributed.averaging import Gatherer, Merger
from hogwild.distributed.cluster import Nodes
from hogwild.errors import WorkerError
from hogwild.model.losses import Loss, Supervised
from hogwild.model.sharing import refuse_unshareable
from hogwild.runtime.randomness import PrivateRNG, derive_seed
from hogwild.scheduling.placement import PlacementPlan
from hogwild.speedups.build import build_step
from hogwild.worker.learner import StepFactory
from hogwild.worker.task import Task

_LARGEST_STORED_ORDER = 1 << 17


@dataclass(frozen=True)
class Supervision:
    """For a strategy that starts processes of its own."""

    check: Callable[[], None]
    """Call it while waiting for them. It raises if the wait must end."""
    may_replace: Callable[[WorkerError], bool]


class Strategy(ABC):
    trains_ensemble = False
    shares_updates = False
    """Whether workers write one model side by side, so that they have staleness and can share optimizer state."""

    def __init__(self, config: TrainConfig) -> None:
        """Raises ValueError for options that have no meaning in this mode."""
        self.config = config
        if config.members is not None and not self.trains_ensemble:
            raise ValueError("`members` are those of an ensemble, so it needs mode='independent' (--ensemble).")
        if config.subsets is not None and not self.trains_ensemble:
            raise ValueError("`subsets` has the samples of each member of an ensemble, so it needs mode='independent'.")

    def check_model(self, model: Any) -> None:
        if isinstance(model, list | tuple):
            raise TypeError("`model` is a list of members, so it needs mode='independent'.")
        if not callable(model):
            raise TypeError(f"`model` must be an nn.Module or a function that builds one, not {type(model).__name__}.")

    def describe(self, source: Source) -> str:
        """What a run that resumes must have in common with this one."""
        return source.describe()

    def models_in(self, model: nn.Module) -> list[nn.Module]:
        """Those of the tasks, in the model that `train` returns or in a copy of it."""
        return [model]

    def count_models(self, nodes: Nodes, saved_members: int | None) -> int:
        return 1

    @abstractmethod
    def place(self, nodes: Nodes, tasks: list[Task]) -> PlacementPlan:
        """Decide which learners there are, and where each runs."""

    def build(self, template: Any, source: Source, loss: Loss, seed: int, count: int) -> tuple[nn.Module, list[Task]]:
        """The model that `train` returns, and a task for each of `count` models."""
        model = self.instantiate(template, seed, 0)
        source.use_type_of(model, isinstance(loss, Supervised))
        return model, [Task(model, source, loss, self.config.optimizer, self.config.scheduler)]

    def start(self, tasks: list[Task], plan: PlacementPlan, supervision: Supervision) -> StepFactory:
        """What builds each learner's step."""
        return build_step

    def merger(self, nodes: Nodes, tasks: list[Task], plan: PlacementPlan) -> Merger:
        """What brings the models of several nodes together. By default each is trained on one node."""
        return Gatherer(nodes, [task.model for task in tasks], [plan.owners[slots.start] for slots in plan.models])

    def choose_order(self, tasks: list[Task], plan: PlacementPlan, saved: Setup | None) -> bool:
        """Whether the tasks compute each place of an epoch's order by itself, which it also tells their sources.

        Otherwise each learner shuffles all samples, however few of them it trains. A resumed run keeps its order.
        """
        is_computed = saved.get("computed_order", False) if saved else self.trains_ensemble or len(plan.owners) > 1
        for task in tasks:
            if isinstance(task.source, IndexedSource):
                task.source.computes_order = is_computed and task.source.size > _LARGEST_STORED_ORDER
        return is_computed

    def pids(self) -> list[int]:
        """The processes that `start` started."""
        return []

    def close(self, gently: bool) -> None:  # noqa: B027
        """End those processes."""

    def wanted_workers(self, nodes: Nodes) -> int:
        cpus = max(1, nodes.cpus() // self.config.threads)
        return cpus if self.config.workers is None else self.config.workers

    def describe_choice(self, workers: int, cpus: int, reason: str) -> str | None:
        if self.config.workers is not None:
            return None
        room = cpus * self.config.threads
        return f"Chose {workers} worker{'s' * (workers != 1)} for {room} CPU{'s' * (room != 1)}, since {reason}."

    def instantiate(self, template: Any, seed: int, member: int) -> nn.Module:
        """The module itself, or a new one from a factory, once it is known to be trainable."""
        model = template
        if not isinstance(template, nn.Module):
            own_seed = derive_seed(seed, "weights", member)
            worker = Worker(0, 1, member, 0, own_seed, self.config.settings_of(member))
            with PrivateRNG(own_seed).active(), Context(worker).active():
                model = template()
        if not isinstance(model, nn.Module):
            raise TypeError(f"the function given as `model` must return an nn.Module, not {type(model).__name__}.")
        refuse_unshareable(model, self.config.device)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError("`model` has no parameter that needs a gradient, so there is nothing to train.")
        if not model.training:
            warnings.warn(
                "the model is in eval mode and is trained so. Call model.train() if that is not meant.", stacklevel=2
            )
        return model
