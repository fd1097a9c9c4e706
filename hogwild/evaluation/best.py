"""Which weights score best: for `best.pt`, for `patience`, and for schedulers that follow the metric."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from torch import nn

from hogwild.checkpoint.folder import RunFolder
from hogwild.checkpoint.format import BestState, ScoresState
from hogwild.checkpoint.weights import weights_of
from hogwild.config import TrainConfig
from hogwild.ensemble import Ensemble
from hogwild.model import attributes
from hogwild.model.attributes import Changes
from hogwild.results import Evaluation
from hogwild.runtime.console import printable


class BestWeights:
    """With `patience`, or where an ensemble has no score as a whole, each member has a best of its own."""

    def __init__(
        self,
        config: TrainConfig,
        members: int | None,
        folder: RunFolder | None,
        saved: ScoresState | None,
        history: Sequence[Evaluation],
    ) -> None:
        """`members` is None unless the run trains an ensemble."""
        self._config = config
        self._folder = folder
        self._sign = 1 if config.minimize is None else -1
        self._goal = f"{config.maximize} {config.minimize}"
        self._prefixes = [""] if members is None else [f"member{member}/" for member in range(members)]
        self._is_ensemble = members is not None
        if saved and saved["goal"] != self._goal:
            saved = None
        self.values: list[list[float]] = saved["values"] if saved else [[] for _ in self._prefixes]
        """Each model's metric at each evaluation."""
        self.since_best = [self._count_since_best(values) for values in self.values]
        self._kept: dict[int, BestState] = copy.deepcopy(saved["best"]) if saved else {}
        self._kept_at_end: dict[int, BestState] = {}
        for member, best in self._kept.items():
            for evaluation in history if "evaluation" not in best else ():  # release 0.2.0 stored only the score
                if self._score(evaluation, member) == best["score"]:
                    best.setdefault("evaluation", asdict(evaluation))
        self.evaluation: Evaluation | None = None
        """That of `best.pt`."""
        in_file = folder.read_best_evaluation() if folder else None
        if self._kept:
            self.evaluation = self._joined_evaluation()
        elif in_file and config.metric in in_file.metrics and not config.patience:
            self.evaluation = in_file

    @property
    def by_member(self) -> dict[int, BestState]:
        return self._kept | self._kept_at_end

    def is_out_of_patience(self, member: int) -> bool:
        return self.since_best[member] >= (self._config.patience or math.inf)

    def add(
        self,
        evaluation: Evaluation,
        snapshot: nn.Module | None,
        steps: Sequence[int],
        changes: Sequence[Changes],
        counts: bool,
    ) -> None:
        """One that ends the run between two points does not count, so a resumed run goes on as an unbroken one."""
        metric = self._config.metric
        self._refuse_missing_metric(evaluation)
        keeps_members = metric is not None and bool(self._config.patience or metric not in evaluation.metrics)
        has_improved = False
        for member, values in enumerate(self.values):
            if self.is_out_of_patience(member):
                continue
            score = self._score(evaluation, member)
            is_better = self._is_better(score, self._kept[member]["score"] if member in self._kept else None)
            if is_better and keeps_members and snapshot is not None:
                kept = self._kept if counts else self._kept_at_end
                kept[member] = self._keep(member, evaluation, snapshot, steps[member], changes[member])
                has_improved = True
            if counts:
                values.append(score)
                self.since_best[member] = 0 if is_better else self.since_best[member] + 1
        if snapshot is None or metric is None:
            return
        if has_improved:
            self._write(self._joined_weights(snapshot), self.attributes_at_best(changes), self._joined_evaluation())
        elif not keeps_members and self._beats_best(evaluation, metric):
            self._write(weights_of(snapshot), changes, evaluation)

    def attributes_at_best(self, changes: Sequence[Changes]) -> list[Changes]:
        """The attributes that training has changed, with the values that they had at each model's best."""
        earlier = [attributes.learned(own) for own in changes]
        for member, best in self.by_member.items():
            own = earlier[member]
            own.update({name: value for name, value in best.get("attributes", {}).items() if name in own})
        return earlier

    def restore(self, model: nn.Module, members: Sequence[nn.Module], changes: Sequence[Changes]) -> None:
        """Take each model back to its best, in memory and in both files of weights."""
        earlier = self.attributes_at_best(changes)
        for member, best in self.by_member.items():
            attributes.set_attributes(members[member], earlier[member], overwrite_shared=True)
            members[member].load_state_dict(best["weights"])
        self._write(weights_of(model), earlier, self._joined_evaluation())
        if self._folder:
            self._folder.write_model(model, earlier)

    def note_scores(self, model: nn.Module, changes: Sequence[Changes], metrics: dict[str, float]) -> None:
        """Those of a restored ensemble."""
        evaluation = replace(self._joined_evaluation(), metrics=metrics)
        self._write(weights_of(model), self.attributes_at_best(changes), evaluation)

    def state_dict(self) -> ScoresState:
        return {"goal": self._goal, "values": self.values, "best": self._kept}

    def _keep(self, member: int, evaluation: Evaluation, snapshot: nn.Module, step: int, changes: Changes) -> BestState:
        model = snapshot[member] if isinstance(snapshot, Ensemble) and self._is_ensemble else snapshot
        prefix = self._prefixes[member]
        own = evaluation
        if self._is_ensemble:
            metrics = {name: value for name, value in evaluation.metrics.items() if name.startswith(prefix)}
            own = replace(evaluation, metrics=metrics, train={})
        return BestState(
            step=step,
            score=self._score(evaluation, member),
            weights=copy.deepcopy(weights_of(model)),
            evaluation=asdict(own),
            attributes=attributes.learned(attributes.scalar_attributes(model) | changes),
        )

    def _joined_evaluation(self) -> Evaluation:
        metrics: dict[str, float] = {}
        latest = Evaluation(0, 0, 0.0, {})
        for member, best in sorted(self.by_member.items()):
            own = Evaluation(**best["evaluation"]) if "evaluation" in best else latest
            metrics |= {name: value for name, value in own.metrics.items() if name.startswith(self._prefixes[member])}
            if own.step >= latest.step:
                latest = own
        return replace(latest, metrics=metrics)

    def _joined_weights(self, snapshot: nn.Module) -> dict:
        weights = weights_of(snapshot)
        for member, best in self.by_member.items():
            prefix = f"members.{member}." if self._is_ensemble else ""
            weights.update({prefix + name: value for name, value in best["weights"].items()})
        return weights

    def _write(self, weights: dict, changes: Sequence[Changes], evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        if self._folder:
            self._folder.write_best(weights, list(map(attributes.learned, changes)), evaluation)

    def _beats_best(self, evaluation: Evaluation, metric: str) -> bool:
        best = self.evaluation.metrics.get(metric) if self.evaluation else None
        score = evaluation.metrics[metric]
        # A resumed run repeats the evaluations that a kill has cost it, and the history has the new one.
        is_repeat = self.evaluation is not None and self.evaluation.step == evaluation.step and score == best
        return is_repeat or self._is_better(score, best)

    def _is_better(self, score: float, best: float | None) -> bool:
        return self._sign * score > (-math.inf if best is None else self._sign * best)

    def _score(self, evaluation: Evaluation, member: int) -> float:
        return evaluation.metrics.get(f"{self._prefixes[member]}{self._config.metric}", math.nan)

    def _count_since_best(self, values: Sequence[float]) -> int:
        best: float | None = None
        count = 0
        for score in values:
            count += 1
            if self._is_better(score, best):
                best = score
                count = 0
        return count

    def _refuse_missing_metric(self, evaluation: Evaluation) -> None:
        metric = self._config.metric
        if metric is None or any(f"{prefix}{metric}" in evaluation.metrics for prefix in ["", *self._prefixes]):
            return
        name = "maximize" if self._config.minimize is None else "minimize"
        raise ValueError(f"`{name}` is {metric!r}, but `evaluate` returned {printable(', '.join(evaluation.metrics))}.")
