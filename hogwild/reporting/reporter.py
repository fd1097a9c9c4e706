"""What a run reports: its history, `best.pt`, `metrics.jsonl`, the bar and the summary."""

import bisect
import math
from dataclasses import asdict

import numpy as np
from torch import nn

from hogwild.checkpoint.folder import RunFolder
from hogwild.checkpoint.format import Checkpoint, SpeedUpState
from hogwild.config import TrainConfig
from hogwild.reporting.metrics import MetricsLog, is_members
from hogwild.reporting.progress import Display, Status
from hogwild.results import Evaluation, Result
from hogwild.scheduling.counters import Counter
from hogwild.scheduling.scheduler import RunProgress


class Reporter:
    def __init__(
        self,
        config: TrainConfig,
        progress: RunProgress,
        folder: RunFolder | None,
        display: Display,
        saved: Checkpoint | None,
    ) -> None:
        """Build it once nothing can refuse the run any more, since it cuts `metrics.jsonl` back to the checkpoint."""
        self._config, self._progress, self._folder, self._display = config, progress, folder, display
        self._metric = config.maximize if config.minimize is None else config.minimize
        self.history = [Evaluation(**fields) for fields in saved["history"]] if saved else []
        self._best: Evaluation | None = None
        self._log: MetricsLog | None = None
        self._loss: float | None = None
        self._rate = 0.0
        self._told_of_damping = False
        self._start_seconds = self._line_seconds = saved["seconds"] if saved else 0.0
        self._start_totals = self._line_totals = progress.counters.table.sum(0)
        self._start_fraction = self._fraction(self._start_seconds)
        if folder is None:
            return
        best = folder.read_best_evaluation()
        events_from = progress.steps if config.tensorboard else None
        self._log = MetricsLog(folder.path, saved["metrics_bytes"] if saved else 0, events_from)
        if best and self._metric in best.metrics:
            self._best = best
        if best and not any((each.step, each.seconds) == (best.step, best.seconds) for each in self.history):
            self._note(best)  # it was scored after the last checkpoint of a killed run

    @property
    def log_size(self) -> int:
        return self._log.size if self._log else 0

    def tick(self, seconds: float, last: bool = False) -> None:
        totals = self._progress.counters.table.sum(0)
        new, elapsed = totals - self._line_totals, seconds - self._line_seconds
        if new[Counter.STEPS] and (last or elapsed >= min(30, max(0.25, seconds / 200))):
            self._line_totals, self._line_seconds = totals, seconds
            self._loss, staleness = (
                float(new[counter] / new[Counter.STEPS]) for counter in (Counter.LOSS, Counter.STALENESS)
            )
            rate = new[Counter.SAMPLES] / len(self._progress.schedulers) / max(elapsed, 1e-9)
            self._rate = 0.7 * self._rate + 0.3 * rate if self._rate else rate
            if self._log:
                counts = {"step": self._progress.steps, "samples": self._progress.samples, "seconds": seconds}
                self._log.write({**counts, "train_loss": self._loss, "staleness": staleness})
            self._tell_of_damping(staleness)
        fraction = self._fraction(seconds)
        gained = fraction - self._start_fraction
        left = (1 - fraction) * (seconds - self._start_seconds) / gained if gained > 0 else None
        metrics = self.history[-1].metrics if self.history else {}
        self._display.show(Status(fraction, self._progress.steps, seconds, left, self._loss, self._rate, metrics), last)

    def record(self, evaluation: Evaluation, snapshot: nn.Module) -> None:
        self._note(evaluation)
        if self._metric is None:
            return
        if self._metric not in evaluation.metrics:
            name = "maximize" if self._config.minimize is None else "minimize"
            raise ValueError(f"`{name}` is {self._metric!r}, but `evaluate` returned {', '.join(evaluation.metrics)}.")
        if self._merit(evaluation) > (self._merit(self._best) if self._best else -math.inf):
            self._best = evaluation
            if self._folder:
                self._folder.write_best(snapshot, evaluation)

    def summarize(
        self,
        result: Result,
        processes: int,
        ensemble: bool,
        staleness: bool,
        speed_ups: list[tuple[int, dict[str, SpeedUpState]]],
        avoidable_start_up: float | None,
    ) -> None:
        new, seconds = self._progress.counters.table.sum(0) - self._start_totals, result.seconds - self._start_seconds
        members = f"{len(self._progress.schedulers)} members, " if ensemble else ""
        lines = [
            f"Trained {members}{result.steps:,} steps and {result.samples:,} samples{' each' * bool(members)} in "
            f"{result.seconds:.1f} s; stopped by {result.stopped}."
        ]
        if new[Counter.STEPS] and seconds > 0:
            facts = [
                f"{processes} worker{'s' * (processes != 1)}" if processes else "no workers",
                f"{new[Counter.SAMPLES] / len(self._progress.schedulers) / seconds:,.0f} samples/s",
                f"loss {self._loss:.4g}",
                *[f"mean staleness {new[Counter.STALENESS] / new[Counter.STEPS]:.2f}"] * staleness,
                *_speed_ups_in_use(speed_ups),
            ]
            lines.append(", ".join(facts).capitalize() + ".")
            refused = {name: each["reason"] for _, own in speed_ups for name, each in own.items() if each["reason"]}
            lines += [f"No {name}: {reason}." for name, reason in refused.items()]
        if avoidable_start_up:
            lines.append(f"Starting took {avoidable_start_up:.1f} s. keep_warm=True spares that in the next call.")
        if result.history:
            lines += describe_metrics(result.history[-1].metrics)
        if self._folder:
            best = (
                f"; best.pt has {self._metric} {self._best.metrics[self._metric]:.4g}"
                if self._best and self._metric
                else ""
            )
            lines.append(f"Saved in {self._config.run_dir}{best}.")
        self._display.summarize(lines)

    def close(self) -> None:
        self._display.close()
        if self._log:
            self._log.close()

    def _note(self, evaluation: Evaluation) -> None:
        bisect.insort(self.history, evaluation, key=lambda each: each.step)
        if self._log:
            self._log.write(asdict(evaluation))

    def _merit(self, evaluation: Evaluation) -> float:
        return evaluation.metrics[self._metric or ""] * (1 if self._config.minimize is None else -1)

    def _fraction(self, seconds: float) -> float:
        work = sum(scheduler.fraction() for scheduler in self._progress.schedulers) / len(self._progress.schedulers)
        return min(1.0, max(work, seconds / (self._config.seconds or math.inf)))

    def _tell_of_damping(self, staleness: float) -> None:
        dampings = self._progress.counters.table[:, Counter.DAMPING]
        if (
            not self._told_of_damping
            and (damping := np.mean(dampings, where=dampings > 0) if dampings.any() else 1) < 1
        ):
            self._told_of_damping = True
            self._display.note(
                f"Stabilizing: {staleness:.1f} other updates land between a worker's read and its write, so dense "
                f"steps are scaled by {damping:.2f}. stabilize=False turns this off."
            )


def _speed_ups_in_use(speed_ups: list[tuple[int, dict[str, SpeedUpState]]]) -> list[str]:
    learners: dict[str, int] = {}
    for count, own in speed_ups:
        for name in (name for name, each in own.items() if not each["reason"] and name != "convolution kernels"):
            learners[name] = learners.get(name, 0) + count
    return [f"{count} members stacked" if name == "stacking" else name for name, count in learners.items()]


def describe_metrics(metrics: dict[str, float]) -> list[str]:
    """A line for each member of an ensemble, then one for the whole."""
    by_owner: dict[str, list[str]] = {}
    for name, value in sorted(metrics.items(), key=lambda item: not is_members(item[0])):
        owner, _, short = name.partition("/") if is_members(name) else ("", "", name)
        by_owner.setdefault(owner, []).append(
            f"{short} {value:.4f}" if 0.1 <= abs(value) < 1000 else f"{short} {value:.4g}"
        )
    whole = "ensemble: " if len(by_owner) > 1 else ""
    return [(f"member {owner[6:]}: " if owner else whole) + ", ".join(scores) for owner, scores in by_owner.items()]
