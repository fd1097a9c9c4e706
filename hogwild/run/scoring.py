"""Takes snapshots, and has the evaluator score them."""

from typing import Any

from torch import nn

from hogwild.modes.evaluator import EvaluatorService
from hogwild.records import Evaluation
from hogwild.run.options import Options
from hogwild.runtime import cloning, memory
from hogwild.runtime.crew import Child, Crew, recipe
from hogwild.runtime.pickling import Heap
from hogwild.runtime.randomness import derive_seed

_FIRST_SECONDS = 1.0
_SHORTEST_PAUSE = 0.5
_SHARE_OF_CPU = 0.05


class Scorer:
    """The snapshot stays as it was scored until the next is taken, so `best.pt` can be written from it."""

    def __init__(self, model: nn.Module, options: Options, seed: int, cpus: int) -> None:
        self._options, self._cpus = options, cpus
        self._live = cloning.storages_of(model)
        self.snapshot, (evaluate, self._copies) = cloning.clone(model, [options.evaluate, self._live])
        self._arguments = (
            self.snapshot,
            evaluate,
            options.mode == "independent",
            derive_seed(seed, "evaluate"),
            options.device,
        )
        self._taken: tuple[int, int, float] | None = None
        self._due: float | None = None
        self._last_step = -1
        self._on_credit = True

    def start(self, crew: Crew, heap: Heap, inline: bool) -> None:
        if inline:
            self._evaluator: Child = crew.start_inline("the evaluator", None, EvaluatorService(*self._arguments))
        else:
            memory.share(self._copies)
            parcel = recipe(EvaluatorService, *self._arguments, model=self.snapshot, heap=heap)
            self._evaluator = crew.start("the evaluator", None, parcel)

    @property
    def busy(self) -> bool:
        return self._evaluator.busy

    def seconds_until_due(self, step: int, seconds: float) -> float:
        every = self._options.eval_every
        if self._due is None:
            self._due, self._last_step = seconds + (_FIRST_SECONDS if every is None else every), step
        return float("inf") if self.busy or self._taken or step == self._last_step else max(0.0, self._due - seconds)

    def take(self, step: int, samples: int, seconds: float, attributes: dict[str, Any], channels_last: bool) -> None:
        for live, copy in zip(self._live, self._copies, strict=True):
            if live.nbytes() == copy.nbytes():
                memory.copy(live, copy)
        self._taken, self._last_step = (step, samples, seconds), step
        self._evaluator.call("score", attributes, channels_last)

    def collect(self) -> Evaluation | None:
        """The evaluation that has just ended, once."""
        if self._taken is None or self.busy:
            return None
        (step, samples, seconds), self._taken = self._taken, None
        metrics, cost = self._evaluator.reply
        pause = cost / (_SHARE_OF_CPU * self._cpus)
        # The first evaluation came early, on credit, so the second waits for both.
        paced, self._on_credit = max(_SHORTEST_PAUSE, 2 * pause - _FIRST_SECONDS if self._on_credit else pause), False
        self._due = seconds + (paced if self._options.eval_every is None else self._options.eval_every)
        return Evaluation(step, samples, seconds, metrics)
