"""Each model's metric at each evaluation, for `patience` and for schedulers, and the weights of its best."""

import copy
import math
from collections.abc import Sequence

from torch import nn

from hogwild.checkpoint.format import BestState, ScoresState
from hogwild.checkpoint.weights import weights_of
from hogwild.config import TrainConfig
from hogwild.results import Evaluation


class Scores:
    def __init__(self, config: TrainConfig, prefixes: Sequence[str], saved: ScoresState | None) -> None:
        """`prefixes` stand before the names of each model's metrics."""
        self._config, self._prefixes, self._sign = config, prefixes, 1 if config.minimize is None else -1
        self._goal = f"{config.maximize} {config.minimize}"
        saved = saved if saved and saved["goal"] == self._goal else None
        self.values: list[list[float]] = saved["values"] if saved else [[] for _ in prefixes]
        self._best: dict[int, BestState] = copy.deepcopy(saved["best"]) if saved else {}
        self._best_at_end: dict[int, BestState] = {}
        self.has_news = False
        """Whether the workers must hear of the last evaluation."""

    def add(self, evaluation: Evaluation, models: Sequence[nn.Module], steps: Sequence[int], counts: bool) -> None:
        """One that ends the run between two points does not count, so a resumed run goes on as an unbroken one."""
        for member, values in enumerate(self.values):
            if self.is_out_of_patience(member):
                continue
            score = evaluation.metrics.get(f"{self._prefixes[member]}{self._config.metric}", math.nan)
            best = self._sign * self._best[member]["score"] if member in self._best else -math.inf
            if self._config.patience and self._sign * score > best:
                weights = copy.deepcopy(weights_of(models[member]))
                (self._best if counts else self._best_at_end)[member] = BestState(
                    step=steps[member], score=score, weights=weights
                )
            if counts:
                values.append(score)
                self.has_news |= self._config.scheduler_every == "evaluation" or self.is_out_of_patience(member)

    def is_out_of_patience(self, member: int) -> bool:
        merits = [-math.inf, *(-math.inf if math.isnan(each) else self._sign * each for each in self.values[member])]
        return len(merits) - 1 - merits.index(max(merits)) >= (self._config.patience or math.inf)

    @property
    def best(self) -> dict[int, BestState]:
        return self._best | self._best_at_end if self._config.patience else {}

    def state_dict(self) -> ScoresState:
        return {"goal": self._goal, "values": self.values, "best": self._best}
