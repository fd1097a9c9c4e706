"""Decides when to evaluate, takes the snapshot, and has the evaluator score it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import nn

from hogwild.config import TrainConfig
from hogwild.ensemble import Ensemble
from hogwild.evaluation.evaluator import EvaluatorService, Moment
from hogwild.model.attributes import EXTRA_STATE, Changes, parts_of, set_attributes
from hogwild.results import Evaluation
from hogwild.runtime import memory, shared_storages
from hogwild.runtime.process.handles import Child
from hogwild.runtime.process.manager import ProcessManager
from hogwild.runtime.process.service import Constructor, Future, Request
from hogwild.runtime.randomness import derive_seed
from hogwild.runtime.serialization import cloning, reachable, usercode
from hogwild.runtime.serialization.payload import CopyOnWriteArena

_LONGEST = 1000
_FIRST_SECONDS = 1.0
_SHORTEST_PAUSE = 0.5
_SHARE_OF_CPU = 0.05
_MOST_SHARE_OF_CPU = 0.25
_CURVE_SECONDS = 6.0
_CURVE_SHARE = 0.15


class Snapshot:
    """A copy of the model. It stays as it was scored until the next update, so `best.pt` can be written from it."""

    def __init__(
        self, model: nn.Module, config: TrainConfig, functions: Mapping[str, object], seed: int, with_members: bool
    ) -> None:
        self._device = config.device
        self._live = cloning.storages_of(model)
        needed = functions if _have_state_in_common(config.evaluate, functions, model) else {}
        self.model, (evaluate, needed, self._copies) = cloning.clone(model, [config.evaluate, needed, self._live])
        self._members = list(self.model) if with_members and isinstance(self.model, Ensemble) else [self.model]
        seed = derive_seed(seed, "evaluate")
        may_replay = config.device.type == "cpu" and config.tune and config.compile is not False
        self._constructor = Constructor(
            EvaluatorService, self.model, evaluate, needed, with_members, seed, config.device, may_replay
        )

    def start_evaluator(
        self, manager: ProcessManager, arena: CopyOnWriteArena, inline: bool
    ) -> Child[EvaluatorService]:
        if inline:
            return manager.start_inline("the evaluator", None, self._constructor.build())
        shared_storages.share(self._copies)
        return manager.start("the evaluator", None, self._constructor.pack(arena))

    def update(self, attributes: Sequence[Changes], weights: dict[str, Any] | None) -> None:
        """From the model that trains, but for the `weights` that are given."""
        for live, copy in zip(self._live, self._copies, strict=True):
            if live.nbytes() == copy.nbytes():
                memory.copy(live, copy)
        if weights is not None:
            self.model.load_state_dict(weights)
        # Extra state is part of the weights that are saved from this copy, but is not in shared memory.
        for member, changes in zip(self._members, attributes, strict=True):
            set_attributes(member, {name: value for name, value in changes.items() if name.endswith(EXTRA_STATE)})
        # The copies are only queued, and the evaluator's stream would not wait for them.
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


class EvalScheduler:
    """Without `evaluate` there is no snapshot or evaluator, and an evaluation holds only the means of training."""

    def __init__(
        self, snapshot: Snapshot | None, evaluator: Child[EvaluatorService] | None, every: float | None, cpus: int
    ) -> None:
        self.snapshot = snapshot
        self.evaluator = evaluator
        self._every = every
        self._cpus = cpus
        self._running: tuple[Evaluation, Future[tuple[dict[str, float], float]]] | None = None
        self._due: float | None = None
        self._last_steps = -1
        self.last_cost = 0.0
        """The CPU seconds that the last evaluation took."""

    @property
    def busy(self) -> bool:
        return self.evaluator is not None and self.evaluator.busy

    @property
    def has_failed(self) -> bool:
        return self._running is not None and not self.busy and not self._running[-1].done

    def seconds_until_due(self, all_steps: int, seconds: float) -> float:
        """`all_steps` are those of all models together."""
        if self._due is None:
            self._due = seconds + (_FIRST_SECONDS if self._every is None else self._every)
            self._last_steps = all_steps
        waits = self.busy or self._running or all_steps == self._last_steps
        return float("inf") if waits else max(0.0, self._due - seconds)

    def start(
        self, unscored: Evaluation, moment: Moment, all_steps: int, weights: dict[str, Any] | None = None
    ) -> None:
        future: Future[tuple[dict[str, float], float]] = Future()
        if self.snapshot and self.evaluator:
            self.snapshot.update(moment.attributes, weights)
            self.evaluator.call(Request(EvaluatorService.score, moment), future)
        else:
            future.set(({}, 0.0))
        self._running = (unscored, future)
        self._last_steps = all_steps

    def collect(self) -> Evaluation | None:
        """The evaluation that has just ended, once."""
        if self._running is None or not self._running[-1].done:
            return None
        (unscored, future) = self._running
        self._running = None
        metrics, self.last_cost = future.value
        self._due = unscored.seconds + (self._paced(unscored.seconds) if self._every is None else self._every)
        return replace(unscored, metrics=metrics)

    def _paced(self, seconds: float) -> float:
        """The pause that keeps evaluations cheap, unless the run's curve would then have too few points."""
        cheap = self.last_cost / (_SHARE_OF_CPU * self._cpus)
        bearable = self.last_cost / (_MOST_SHARE_OF_CPU * self._cpus)
        for_a_curve = max(_CURVE_SECONDS, _CURVE_SHARE * seconds, bearable)
        return max(_SHORTEST_PAUSE, min(2 * cheap if seconds < _CURVE_SECONDS else cheap, for_a_curve))


def _have_state_in_common(evaluate: object, functions: Mapping[str, object], model: nn.Module) -> bool:
    parts = parts_of(model)

    def state_of(roots: Mapping[str, object]) -> set[object]:
        state: set[object] = set()
        for node in reachable.walk(roots, _LONGEST, skip=lambda value: id(value) in parts or isinstance(value, type)):
            if isinstance(node.value, FunctionType):
                state.update(usercode.named_globals(node.value))  # a global may hold None until the first step
            elif not isinstance(node.value, tuple):
                state.add(id(node.value))
        return state

    return not state_of({"evaluate": evaluate}).isdisjoint(state_of(functions))
