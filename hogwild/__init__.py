"""Train any PyTorch model on all the cores of a machine."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hogwild import compat

if TYPE_CHECKING:
    from hogwild import jit, optim
    from hogwild.batching.decorator import batched
    from hogwild.context import Worker, current_worker
    from hogwild.ensemble import Ensemble
    from hogwild.errors import WorkerError
    from hogwild.evaluation.accuracy import accuracy
    from hogwild.evaluation.validation_loss import validation_loss
    from hogwild.jit.refusal import SlowStepWarning
    from hogwild.pool.pool import Pool
    from hogwild.results import Evaluation, Result
    from hogwild.trainer import train

__version__ = "0.4.0"
__all__ = [
    "Ensemble",
    "Evaluation",
    "Pool",
    "Result",
    "SlowStepWarning",
    "Worker",
    "WorkerError",
    "accuracy",
    "batched",
    "current_worker",
    "jit",
    "optim",
    "train",
    "validation_loss",
]

# Names load on first use, so that the command line can answer before torch is imported.
_HOMES = {
    "Ensemble": "ensemble",
    "SlowStepWarning": "jit.refusal",
    "Evaluation": "results",
    "Pool": "pool.pool",
    "Result": "results",
    "Worker": "context",
    "current_worker": "context",
    "WorkerError": "errors",
    "accuracy": "evaluation.accuracy",
    "batched": "batching.decorator",
    "train": "trainer",
    "validation_loss": "evaluation.validation_loss",
}
sys.meta_path.append(compat.OldModuleFinder())


def __getattr__(name: str) -> Any:
    if sys.platform == "win32" and name in ("train", "Pool"):
        raise ImportError("hogwild needs fork and Unix sockets, which Windows lacks. Use WSL, on the CPU.")
    if name in ("jit", "optim", "sklearn"):
        return import_module(f"hogwild.{name}")
    if name in _HOMES:
        return getattr(import_module(f"hogwild.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'hogwild' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
