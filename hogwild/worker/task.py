"""What the caller sends to a worker."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
from torch import nn

from hogwild.config import TrainConfig
from hogwild.data.sources import Source
from hogwild.distributed.touched import TouchedRows
from hogwild.model.losses import Loss


@dataclass
class Task:
    """One model and the user's code that trains it."""

    model: nn.Module
    source: Source
    loss: Loss
    """Or the user's own `step`."""
    optimizer: Callable | None
    scheduler: Callable | None = None
    touched: TouchedRows | None = None
    """Only with several nodes."""

    def functions(self) -> dict[str, object]:
        """Those that may keep tensors beside the model."""
        return {"loss": self.loss, "optimizer": self.optimizer, "scheduler": self.scheduler}


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """The arguments of `train` that a worker needs."""

    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None
    schedule: Callable[[float], float] | None = None
    clip_grad_norm: float | None = None
    stabilize: bool = False
    tune: bool = False
    compile: bool | None = False
    saves: bool = False
    has_own_step: bool = False
    may_stop_early: bool = False
    scheduler_every: str | None = None
    metric: str | None = None
    minimize: str | None = None
    seed: int = 0
    device: torch.device = torch.device("cpu")
    threads: int = 1
    spare_cpus: int = 0
    """With `threads` left out: those that the node's workers share among them."""
    processes: int = 1

    @classmethod
    def of(cls, config: TrainConfig, seed: int, cpus: int, processes: int) -> "WorkerConfig":
        names = [field.name for field in fields(cls) if hasattr(config, field.name)]
        given = cls(**{name: getattr(config, name) for name in names})
        return replace(given, seed=seed, spare_cpus=min(cpus, config.most_cpus), processes=max(1, processes))

    def threads_for(self, writers: int | None) -> int:
        """`writers` are the workers that train now, if some of them may rest."""
        return max(self.threads, self.spare_cpus // (writers or self.processes))
