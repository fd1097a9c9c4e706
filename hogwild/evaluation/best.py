"""Which weights score best: for `best.pt`, for `patience`, and for schedulers that follow the metric."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from torch import nn

from hogwild.checkpoint.folder import BEST, RunFolder, read
from hogwild.checkpoint.format import BestState, ScoresState
from hogwild.checkpoint.weights import by_member, weights_of
from hogwild.config import TrainConfig
from hogwild.ensemble import Ensemble
from hogwild.model import attributes
from hogwild.model.attributes import Changes
from hogwild.model.encoding import storable
from hogwild.results import WHOLE, Evaluation, split_name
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
        initial: Sequence[Changes],
    ) -> None:
        """`members` is None unless the run trains an ensemble. `initial` has each model's plain attributes."""
        self._config = config
        self._initial = initial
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
        self._in_file = saved.get("in_best_file") if saved else None
        if folder and in_file and config.patience and history and not self._kept:  # the run had no patience so far
            self._keep_from_file(read(folder.file(BEST)), in_file)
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
        evaluations = self._split(evaluation) if keeps_members else []
        for member, values in enumerate(self.values):
            if self.is_out_of_patience(member):
                continue
            score = self._score(evaluation, member)
            is_better = self._is_better(score, self._kept[member]["score"] if member in self._kept else None)
            if is_better and keeps_members and snapshot is not None:
                kept = self._kept if counts else self._kept_at_end
                model = snapshot[member] if isinstance(snapshot, Ensemble) and self._is_ensemble else snapshot
                kept[member] = self._keep(
                    member, evaluations[member], weights_of(model), steps[member], changes[member]
                )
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
        earlier = [attributes.learned(member_changes) for member_changes in changes]
        for member, best in self.by_member.items():
            member_attributes = earlier[member]
            at_best = self._initial[member] | best.get("attributes", {})
            member_attributes.update({name: at_best[name] for name in member_attributes.keys() & at_best.keys()})
        return earlier

    def restore(self, model: nn.Module, members: Sequence[nn.Module], changes: Sequence[Changes]) -> None:
        """Take each model back to its best, in memory and in both files of weights."""
        earlier = self.attributes_at_best(changes)
        for member, best in self.by_member.items():
            attributes.set_attributes(members[member], earlier[member], overwrite_shared=True)
            members[member].load_state_dict(best["weights"])
        self._write(weights_of(model), earlier, self._joined_evaluation())
        if self._folder:
            self._folder.write_model(model)

    def note_scores(self, model: nn.Module, changes: Sequence[Changes], metrics: dict[str, float]) -> None:
        """Those of a restored ensemble."""
        evaluation = replace(self._joined_evaluation(), metrics=metrics)
        self._write(weights_of(model), self.attributes_at_best(changes), evaluation)

    def state_dict(self) -> ScoresState:
        state: ScoresState = {"goal": self._goal, "values": self.values, "best": storable(self._kept)}
        if self._in_file:
            state["in_best_file"] = storable(self._in_file)
        return state

    def _keep(self, member: int, evaluation: Evaluation, weights: dict, step: int, changes: Changes) -> BestState:
        return BestState(
            step=step,
            score=self._score(evaluation, member),
            weights=copy.deepcopy(weights),
            evaluation=asdict(evaluation),
            attributes=attributes.learned(changes),
        )

    def _keep_from_file(self, weights: dict, evaluation: Evaluation) -> None:
        count = len(self._prefixes)
        step, changes = self._in_file or (None, [])
        parts = by_member(weights, count) if self._is_ensemble else [weights]
        for member, member_evaluation in enumerate(self._split(evaluation)):
            if not math.isnan(self._score(member_evaluation, member)):
                own_changes = changes[member] if step == evaluation.step else {}
                self._kept[member] = self._keep(member, member_evaluation, parts[member], evaluation.step, own_changes)

    def _split(self, evaluation: Evaluation) -> list[Evaluation]:
        """One for each model, with only its own metrics."""
        if not self._is_ensemble:
            return [evaluation]
        metrics: dict[int, dict[str, float]] = {member: {} for member in range(WHOLE, len(self._prefixes))}
        for name, value in evaluation.metrics.items():
            metrics[split_name(name)[0]][name] = value
        return [replace(evaluation, metrics=metrics[member], train={}) for member in range(len(self._prefixes))]

    def _joined_evaluation(self) -> Evaluation:
        metrics: dict[str, float] = {}
        latest = Evaluation(0, 0, 0.0, {})
        for member, best in sorted(self.by_member.items()):
            best_evaluation = Evaluation(**best["evaluation"]) if "evaluation" in best else latest
            metrics |= {
                name: value
                for name, value in best_evaluation.metrics.items()
                if name.startswith(self._prefixes[member])
            }
            if best_evaluation.step >= latest.step:
                latest = best_evaluation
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
            self._folder.write_best(weights, evaluation)
            self._in_file = evaluation.step, list(map(attributes.learned, changes))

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
