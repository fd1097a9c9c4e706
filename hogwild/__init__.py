"""Train any PyTorch model on all the cores of a machine."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hogwild import optim
    from hogwild.modes.ensemble import Ensemble
    from hogwild.modes.evaluator import accuracy
    from hogwild.modes.pool import Pool
    from hogwild.records import Evaluation, Result, Worker
    from hogwild.runtime.errors import WorkerError
    from hogwild.trainer import train

__all__ = ["Ensemble", "Evaluation", "Pool", "Result", "Worker", "WorkerError", "accuracy", "optim", "train"]

# Names load on first use, so that the command line can answer before torch is imported.
_HOMES = {
    "Ensemble": "modes.ensemble",
    "Evaluation": "records",
    "Pool": "modes.pool",
    "Result": "records",
    "Worker": "records",
    "WorkerError": "runtime.errors",
    "accuracy": "modes.evaluator",
    "train": "trainer",
}


def __getattr__(name: str) -> Any:
    if sys.platform == "win32" and name in ("train", "Pool"):
        raise ImportError("hogwild needs fork and Unix sockets, which Windows lacks. Use WSL, on the CPU.")
    if name == "optim":
        return import_module("hogwild.optim")
    if name in _HOMES:
        return getattr(import_module(f"hogwild.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'hogwild' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
