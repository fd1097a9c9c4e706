"""The evaluator, which scores snapshots in a process of its own."""

import numbers
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hogwild.context import Context, Worker
from hogwild.ensemble import Ensemble
from hogwild.evaluation.accuracy import Accuracy
from hogwild.evaluation.autograd import without_autograd_if_possible
from hogwild.model.attributes import Changes, set_attributes, without_extra_state
from hogwild.model.bindings import Bindings
from hogwild.model.encoding import storable
from hogwild.model.outside import OutsideChanges, set_outside_tensors
from hogwild.results import is_members
from hogwild.runtime.process.service import Service
from hogwild.runtime.randomness import PrivateRNG
from hogwild.speedups.convolution.layout import has_convolutions
from hogwild.sweeps import Settings

Evaluate = Callable[[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Moment:
    """Where the run stood when a snapshot was taken."""

    step: int = 0
    progress: float = 0.0
    attributes: list[Changes] = field(default_factory=list)
    """For each model."""
    outside: OutsideChanges = field(default_factory=dict)
    diverged: list[int] = field(default_factory=list)
    """Members that are left out."""
    settings: Sequence[Settings] = ()

    def state_dict(self) -> dict[str, Any]:
        """Without the settings, which a run that resumes has itself, and the extra state, which the weights have."""
        return {
            "step": self.step,
            "progress": self.progress,
            "attributes": storable([without_extra_state(changes, changes) for changes in self.attributes]),
            "outside": storable(self.outside),
            "diverged": self.diverged,
        }


class EvaluatorService(Service):
    """The caller fills the snapshot's shared memory between calls."""

    def __init__(
        self,
        snapshot: nn.Module,
        evaluate: Evaluate,
        functions: Mapping[str, object],
        with_members: bool,
        seed: int,
        device: torch.device,
        may_replay: bool,
    ) -> None:
        """`functions` are those that train. `evaluate` may read a tensor that they keep beside the model."""
        self._snapshot = snapshot
        self._evaluate = evaluate
        if may_replay and isinstance(evaluate, Accuracy) and has_convolutions(snapshot):
            self._evaluate = _with_replay(evaluate)
        self._functions = functions
        self._with_members = with_members
        self._seed = seed
        self._bindings = Bindings(snapshot)
        if device.type == "cuda":
            torch.cuda.set_device(device)

    def score(self, moment: Moment) -> tuple[dict[str, float], float]:
        """The metrics, and the CPU seconds that they took."""
        started = time.process_time()
        self._bindings.reset()  # the last call may have converted the snapshot, say with .double()
        members = list(self._snapshot) if self._with_members and isinstance(self._snapshot, Ensemble) else None
        for member, changes in zip(members or [self._snapshot], moment.attributes, strict=False):
            set_attributes(member, changes)
        set_outside_tensors(self._functions, self._snapshot, moment.outside)
        with PrivateRNG(self._seed).active():
            metrics = score(self._snapshot, self._evaluate, self._with_members, moment)
        return metrics, time.process_time() - started


def _with_replay(accuracy: Accuracy) -> Evaluate:
    from hogwild.evaluation.replayed import ReplayedForward  # the caller imports this file, and needs no compiler

    return partial(accuracy.score, forward=ReplayedForward())


def score(model: nn.Module, evaluate: Evaluate, with_members: bool, moment: Moment) -> dict[str, float]:
    def scores(module: nn.Module, member: int | None) -> dict[str, float]:
        settings = moment.settings[member] if moment.settings and member is not None else {}
        with Context(Worker(0, 1, member, 0, 0, settings), moment.step, moment.progress).active():
            return _numbers(without_autograd_if_possible(lambda: evaluate(module.eval())))

    if not (with_members and isinstance(model, Ensemble)):
        return scores(model, 0)
    members = {index: member for index, member in enumerate(model) if index not in moment.diverged}
    metrics = scores(Ensemble(members.values()) if moment.diverged and members else model, None)
    for name in filter(is_members, metrics):
        raise ValueError(f"`evaluate` returned {name!r}, but such names are kept for the members' scores. Rename it.")
    for index, member in members.items():
        metrics |= {f"member{index}/{name}": value for name, value in scores(member, index).items()}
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
