"""The evaluator, which scores snapshots in a process of its own."""

import numbers
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hogwild.ensemble import Ensemble
from hogwild.evaluation.accuracy import Accuracy
from hogwild.model.attributes import set_attributes
from hogwild.model.bindings import Bindings
from hogwild.runtime.process.service import Service
from hogwild.runtime.randomness import PrivateRNG
from hogwild.tuning.layout import ChannelsLast

Evaluate = Callable[[Any], Mapping[str, Any]]


class EvaluatorService(Service):
    """The caller fills the snapshot's shared memory between calls."""

    def __init__(
        self, snapshot: nn.Module, evaluate: Evaluate, with_members: bool, seed: int, device: torch.device
    ) -> None:
        self._snapshot, self._evaluate, self._with_members = snapshot, evaluate, with_members
        self._seed, self._device = seed, device
        self._bindings = Bindings(snapshot)

    def score(self, attributes: dict[str, Any], channels_last: bool) -> tuple[dict[str, float], float]:
        """The metrics, and the CPU seconds that they took."""
        started = time.process_time()
        self._bindings.reset()  # the last call may have converted the snapshot, say with .double()
        set_attributes(self._snapshot, attributes, self._device)
        faster = channels_last and isinstance(self._evaluate, Accuracy)
        with PrivateRNG(self._seed).active(), ChannelsLast() if faster else nullcontext():
            metrics = score(self._snapshot, self._evaluate, self._with_members)
        return metrics, time.process_time() - started


def score(model: nn.Module, evaluate: Evaluate, with_members: bool) -> dict[str, float]:
    with torch.no_grad():
        metrics = _numbers(evaluate(model.eval()))
        for place, member in enumerate(model if with_members and isinstance(model, Ensemble) else []):
            metrics |= {f"member{place}/{name}": value for name, value in _numbers(evaluate(member.eval())).items()}
    return metrics


def _numbers(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"`evaluate` must return a dict of numbers, as in {{'loss': 0.3}}, not {type(metrics).__name__}."
        )
    for name, value in metrics.items():
        single = isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1
        if not (single or isinstance(value, numbers.Real)):
            raise TypeError(f"`evaluate` must return a dict of numbers, but {name!r} is {value!r:.80}.")
    return {str(name): float(value.item() if hasattr(value, "item") else value) for name, value in metrics.items()}
