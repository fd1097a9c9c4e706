"""The lines that a run prints as it ends."""

from dataclasses import dataclass

import numpy as np

from hogwild.checkpoint.format import BestState
from hogwild.config import TrainConfig
from hogwild.jit.schedule import SpeedUpState
from hogwild.results import Result, is_members
from hogwild.runtime.console import printable
from hogwild.scheduling.counters import Counter, Ending
from hogwild.scheduling.scheduler import RunProgress
from hogwild.sweeps import shown

_MOST_ROWS = 40
_NAMES = {"stacking": "stacked"}


@dataclass(frozen=True, kw_only=True)
class Summary:
    result: Result
    config: TrainConfig
    progress: RunProgress
    choice: str | None
    worsening: str | None
    loss: float | None
    """Of the last steps."""
    is_ensemble: bool
    has_staleness: bool
    speed_ups: list[dict[str, SpeedUpState]]
    """For each learner, those that it has tried."""
    restored: dict[int, BestState]
    """The members that went back to their best weights."""
    metrics: dict[str, float]
    avoidable_start_up: float | None

    def lines(self, totals: np.ndarray, seconds: float) -> list[str]:
        """`totals` and `seconds` are those of this call, without what was resumed."""
        result = self.result
        count = len(self.progress.schedulers)
        equal = len({scheduler.total(Counter.STEPS) for scheduler in self.progress.schedulers}) == 1
        lines = [
            f"Trained {f'{count} members, ' * self.is_ensemble}{result.steps:,} steps and {result.samples:,} samples"
            f"{' each' * (self.is_ensemble and equal)} in {result.seconds:.1f} s; stopped by {result.stopped}."
        ]
        if totals[Counter.STEPS] and seconds > 0:
            lines += self._how_it_ran(totals, seconds)
        lines += filter(None, (self.choice, self.worsening))
        if self.avoidable_start_up:
            lines.append(f"Starting took {self.avoidable_start_up:.1f} s. keep_warm=True spares that in the next call.")
        if self.is_ensemble:
            return lines + self._members()
        lines += describe_metrics(self.metrics)
        return lines + [
            f"The model has its best weights: {self.config.metric} {_number(best['score'])} at step {best['step']:,}."
            for best in self.restored.values()
        ]

    def _how_it_ran(self, totals: np.ndarray, seconds: float) -> list[str]:
        used = [name for states in self.speed_ups for name in _in_use(states)]
        staleness, shortened = (
            totals[counter] / totals[Counter.STEPS] for counter in (Counter.STALENESS, Counter.DAMPING)
        )
        workers = round(self.result.workers or 0, 1)
        facts = [
            *[f"{workers:g} worker{'s' * (workers != 1)}"] * bool(workers),
            f"{totals[Counter.SAMPLES] / len(self.progress.schedulers) / seconds:,.0f} samples/s",
            *([] if self.loss is None else [f"loss {self.loss:.4g}"]),
            *[f"mean staleness {staleness:.2f}"] * self.has_staleness,
            *(f"{used.count(name)} members stacked" if name == "stacked" else name for name in dict.fromkeys(used)),
        ]
        refused = {
            name: state["reason"]
            for states in self.speed_ups[::-1]
            for name, state in states.items()
            if state["reason"]
        }
        lines = [", ".join(facts).capitalize() + "."]
        lines += [f"No {name}{' for some' * (_NAMES.get(name, name) in used)}: {why}." for name, why in refused.items()]
        if shortened >= 0.005:
            lines.append(
                f"Stabilizing made dense steps {shortened:.0%} shorter on average, since other updates landed between "
                "a worker's read and its write. stabilize=False turns this off."
            )
        return lines

    def _members(self) -> list[str]:
        """A table, best first. Without a goal, by the first metric, where less is better only of a loss or error."""
        whole = {name: value for name, value in self.metrics.items() if not is_members(name)}
        names = list(dict.fromkeys(name.partition("/")[2] if is_members(name) else name for name in self.metrics))
        key = self.config.metric or next(iter(names), "")
        less_is_better = (
            bool(self.config.minimize)
            if self.config.metric
            else any(word in key.lower() for word in ("loss", "error", "mse", "mae", "perplexity"))
        )

        def rank(member: int) -> float:
            score = self.metrics.get(f"member{member}/{key}", np.nan)
            return np.inf if np.isnan(score) else score if less_is_better else -score

        settings = list(dict.fromkeys(name for member_settings in self.config.settings for name in member_settings))
        rows = [["member", *map(printable, settings), *map(printable, names), "steps", "ran"]]
        members = sorted(range(len(self.speed_ups)), key=rank)
        for member in members[:_MOST_ROWS]:
            scheduler = self.progress.schedulers[member]
            scores = [f"member{member}/{name}" for name in names]
            how = [name for name in _in_use(self.speed_ups[member]) if name in ("stacked", "replayed step")] or [
                "in turn"
            ]
            how += {Ending.PATIENCE: ["stopped by patience"], Ending.DIVERGED: ["diverged"]}.get(scheduler.ending, [])  # type: ignore[arg-type]
            how += [f"best at step {self.restored[member]['step']:,}"] if member in self.restored else []
            cells = [_number(self.metrics[name]) if name in self.metrics else "-" for name in scores]
            member_settings = self.config.settings_of(member)
            values = [printable(shown(member_settings[name])) if name in member_settings else "-" for name in settings]
            rows.append([str(member), *values, *cells, f"{scheduler.total(Counter.STEPS):,}", ", ".join(how)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]
        lines += [f"and {len(members) - _MOST_ROWS:,} more"] * (len(members) > _MOST_ROWS)
        return lines + [f"ensemble: {line}" for line in describe_metrics(whole)]


def _in_use(speed_ups: dict[str, SpeedUpState]) -> list[str]:
    def is_used(state: SpeedUpState) -> bool:
        if "replayed" in state:  # each recording serves the call that it was made from
            return state["replayed"] > (state["recordings"] + 2 if state["reason"] else 0)
        return bool(state["next_check"]) and not state["reason"]

    used = [name for name, state in speed_ups.items() if is_used(state)]
    return list(dict.fromkeys(_NAMES.get(name, name) for name in used))


def _number(value: float) -> str:
    return f"{value:.4f}" if 0.1 <= abs(value) < 1000 else f"{value:.4g}"


def describe_metrics(metrics: dict[str, float]) -> list[str]:
    """A line for each member of an ensemble, then one for the whole."""
    by_owner: dict[str, list[str]] = {}
    for name, value in sorted(metrics.items(), key=lambda item: not is_members(item[0])):
        owner, _, short = name.partition("/") if is_members(name) else ("", "", name)
        by_owner.setdefault(owner, []).append(f"{printable(short)} {_number(value)}")
    whole = "ensemble: " if len(by_owner) > 1 else ""
    return [(f"member {owner[6:]}: " if owner else whole) + ", ".join(scores) for owner, scores in by_owner.items()]
