"""Decides when to evaluate, takes the snapshot, and has the evaluator score it."""

from dataclasses import replace

import torch
from torch import nn

from hogwild.config import TrainConfig
from hogwild.evaluation.evaluator import EvaluatorService, Moment
from hogwild.results import Evaluation
from hogwild.runtime import memory, shared_storages
from hogwild.runtime.process.handles import Child
from hogwild.runtime.process.manager import ProcessManager
from hogwild.runtime.process.service import Constructor, Future, Request
from hogwild.runtime.randomness import derive_seed
from hogwild.runtime.serialization import cloning
from hogwild.runtime.serialization.payload import CopyOnWriteArena

_FIRST_SECONDS = 1.0
_SHORTEST_PAUSE = 0.5
_SHARE_OF_CPU = 0.05


class Snapshot:
    """A copy of the model. It stays as it was scored until the next update, so `best.pt` can be written from it."""

    def __init__(self, model: nn.Module, config: TrainConfig, seed: int, with_members: bool) -> None:
        self._device = config.device
        self._live = cloning.storages_of(model)
        self.model, (evaluate, self._copies) = cloning.clone(model, [config.evaluate, self._live])
        seed = derive_seed(seed, "evaluate")
        self._constructor = Constructor(EvaluatorService, self.model, evaluate, with_members, seed, config.device)

    def start_evaluator(
        self, manager: ProcessManager, arena: CopyOnWriteArena, inline: bool
    ) -> Child[EvaluatorService]:
        if inline:
            return manager.start_inline("the evaluator", None, self._constructor.build())
        shared_storages.share(self._copies)
        return manager.start("the evaluator", None, self._constructor.pack(arena))

    def update(self) -> None:
        for live, copy in zip(self._live, self._copies, strict=True):
            if live.nbytes() == copy.nbytes():
                memory.copy(live, copy)
        if (
            self._device.type == "cuda"
        ):  # the copies are only queued, and the evaluator's stream would not wait for them
            torch.cuda.synchronize(self._device)


class EvalScheduler:
    """Without `evaluate` there is no snapshot or evaluator, and an evaluation holds only the means of training."""

    def __init__(
        self, snapshot: Snapshot | None, evaluator: Child[EvaluatorService] | None, every: float | None, cpus: int
    ) -> None:
        self.snapshot, self._evaluator, self._every, self._cpus = snapshot, evaluator, every, cpus
        self._running: tuple[Evaluation, Future[tuple[dict[str, float], float]]] | None = None
        self._due: float | None = None
        self._last_steps = -1
        self._is_first = True

    @property
    def busy(self) -> bool:
        return self._evaluator is not None and self._evaluator.busy

    @property
    def has_failed(self) -> bool:
        return self._running is not None and not self.busy and not self._running[-1].done

    def seconds_until_due(self, all_steps: int, seconds: float) -> float:
        """`all_steps` are those of all models together."""
        if self._due is None:
            self._due, self._last_steps = seconds + (_FIRST_SECONDS if self._every is None else self._every), all_steps
        waits = self.busy or self._running or all_steps == self._last_steps
        return float("inf") if waits else max(0.0, self._due - seconds)

    def start(self, unscored: Evaluation, moment: Moment, all_steps: int) -> None:
        future: Future[tuple[dict[str, float], float]] = Future()
        if self.snapshot and self._evaluator:
            self.snapshot.update()
            self._evaluator.call(Request(EvaluatorService.score, moment), future)
        else:
            future.set(({}, 0.0))
        self._running, self._last_steps = (unscored, future), all_steps

    def collect(self) -> Evaluation | None:
        """The evaluation that has just ended, once."""
        if self._running is None or not self._running[-1].done:
            return None
        (unscored, future), self._running = self._running, None
        metrics, cost = future.value
        pause = cost / (_SHARE_OF_CPU * self._cpus)
        # The first evaluation came earlier than its cost allows, so the second waits for both.
        paced, self._is_first = max(_SHORTEST_PAUSE, 2 * pause - _FIRST_SECONDS if self._is_first else pause), False
        self._due = unscored.seconds + (paced if self._every is None else self._every)
        return replace(unscored, metrics=metrics)
