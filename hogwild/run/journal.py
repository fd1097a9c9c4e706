"""The story of a run: its history, `best.pt`, `metrics.jsonl`, the bar and the summary."""

import bisect
import math
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import nn

from hogwild.parts.board import Board, Cell
from hogwild.parts.checkpoint import RunFolder
from hogwild.parts.ledger import Ledger
from hogwild.parts.metrics import MetricsLog, is_members
from hogwild.parts.progress import Display, Status
from hogwild.records import Evaluation, Result
from hogwild.run.options import Options


class Journal:
    def __init__(
        self,
        options: Options,
        board: Board,
        ledgers: list[Ledger],
        folder: RunFolder | None,
        display: Display,
    ) -> None:
        self._options, self._board, self._ledgers, self._folder, self._display = (
            options,
            board,
            ledgers,
            folder,
            display,
        )
        self._metric = options.maximize if options.minimize is None else options.minimize
        self.history: list[Evaluation] = []
        self._best: Evaluation | None = None
        self._log: MetricsLog | None = None
        self._loss: float | None = None
        self._rate = 0.0
        self._told_of_damping = False

    def open(self, saved: dict[str, Any] | None) -> None:
        """Call it once the ledgers are restored and nothing can refuse the run any more."""
        self.history = [Evaluation(**fields) for fields in saved["history"]] if saved else []
        self._start_seconds = self._line_seconds = saved["seconds"] if saved else 0.0
        self._start_totals = self._line_totals = self._board.table.sum(0)
        self._start_fraction = self._fraction(self._start_seconds)
        if self._folder is None:
            return
        best = self._folder.read_best_evaluation()
        events_from = self.steps if self._options.tensorboard else None
        self._log = MetricsLog(self._folder.path, saved["metrics_bytes"] if saved else 0, events_from)
        if best and self._metric in best.metrics:
            self._best = best
        if best and not any((each.step, each.seconds) == (best.step, best.seconds) for each in self.history):
            self._note(best)  # it was scored after the last checkpoint of a killed run

    @property
    def steps(self) -> int:
        """Of one model; in an ensemble, of the member that has come least far."""
        return min(ledger.total(Cell.STEPS) for ledger in self._ledgers)

    @property
    def samples(self) -> int:
        return min(ledger.total(Cell.SAMPLES) for ledger in self._ledgers)

    @property
    def log_size(self) -> int:
        return self._log.size if self._log else 0

    def tick(self, seconds: float, last: bool = False) -> None:
        totals = self._board.table.sum(0)
        new, elapsed = totals - self._line_totals, seconds - self._line_seconds
        if new[Cell.STEPS] and (last or elapsed >= min(30, max(0.25, seconds / 200))):
            self._line_totals, self._line_seconds = totals, seconds
            self._loss, staleness = (float(new[cell] / new[Cell.STEPS]) for cell in (Cell.LOSS, Cell.STALENESS))
            rate = new[Cell.SAMPLES] / len(self._ledgers) / max(elapsed, 1e-9)
            self._rate = 0.7 * self._rate + 0.3 * rate if self._rate else rate
            if self._log:
                counts = {"step": self.steps, "samples": self.samples, "seconds": seconds}
                self._log.write({**counts, "train_loss": self._loss, "staleness": staleness})
            self._tell_of_damping(staleness)
        fraction = self._fraction(seconds)
        gained = fraction - self._start_fraction
        left = (1 - fraction) * (seconds - self._start_seconds) / gained if gained > 0 else None
        metrics = self.history[-1].metrics if self.history else {}
        self._display.show(Status(fraction, self.steps, seconds, left, self._loss, self._rate, metrics), last)

    def record(self, evaluation: Evaluation, snapshot: nn.Module) -> None:
        self._note(evaluation)
        if self._metric is None:
            return
        if self._metric not in evaluation.metrics:
            name = "maximize" if self._options.minimize is None else "minimize"
            raise ValueError(f"`{name}` is {self._metric!r}, but `evaluate` returned {', '.join(evaluation.metrics)}.")
        if self._merit(evaluation) > (self._merit(self._best) if self._best else -math.inf):
            self._best = evaluation
            if self._folder:
                self._folder.write_best(snapshot, evaluation)

    def summarize(self, result: Result, processes: int) -> None:
        new, seconds = self._board.table.sum(0) - self._start_totals, result.seconds - self._start_seconds
        members = f"{len(self._ledgers)} members, " if self._options.mode == "independent" else ""
        lines = [
            f"Trained {members}{result.steps:,} steps and {result.samples:,} samples{' each' * bool(members)} in "
            f"{result.seconds:.1f} s; stopped by {result.stopped}."
        ]
        if new[Cell.STEPS] and seconds > 0:
            facts = [
                f"{processes} worker{'s' * (processes != 1)}" if processes else "no workers",
                f"{new[Cell.SAMPLES] / len(self._ledgers) / seconds:,.0f} samples/s",
                f"loss {self._loss:.4g}",
                *[f"mean staleness {new[Cell.STALENESS] / new[Cell.STEPS]:.2f}"] * (self._options.mode == "shared"),
                *["channels-last"] * bool(new[Cell.CHANNELS_LAST]),
                *[f"{new[Cell.STACKED]:.0f} members stacked"] * bool(new[Cell.STACKED]),
            ]
            lines.append(", ".join(facts).capitalize() + ".")
        if result.history:
            lines += describe_metrics(result.history[-1].metrics)
        if self._folder:
            best = (
                f"; best.pt has {self._metric} {self._best.metrics[self._metric]:.4g}"
                if self._best and self._metric
                else ""
            )
            lines.append(f"Saved in {self._options.run_dir}{best}.")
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
        return evaluation.metrics[self._metric or ""] * (1 if self._options.minimize is None else -1)

    def _fraction(self, seconds: float) -> float:
        work = sum(ledger.fraction() for ledger in self._ledgers) / len(self._ledgers)
        return min(1.0, max(work, seconds / (self._options.seconds or math.inf)))

    def _tell_of_damping(self, staleness: float) -> None:
        dampings = self._board.table[:, Cell.DAMPING]
        if (
            not self._told_of_damping
            and (damping := np.mean(dampings, where=dampings > 0) if dampings.any() else 1) < 1
        ):
            self._told_of_damping = True
            self._display.note(
                f"Stabilizing: {staleness:.1f} other updates land between a worker's read and its write, so dense "
                f"steps are scaled by {damping:.2f}. stabilize=False turns this off."
            )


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
