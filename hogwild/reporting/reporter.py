"""What a run reports: its history, `best.pt`, `metrics.jsonl`, the bar and the summary."""

import bisect
import math
import warnings
from dataclasses import asdict

from hogwild.checkpoint.folder import RunFolder
from hogwild.checkpoint.format import Checkpoint
from hogwild.config import TrainConfig
from hogwild.reporting.logged import Logged, Means
from hogwild.reporting.metrics import MetricsLog
from hogwild.reporting.progress import Display, Status
from hogwild.reporting.summary import Summary
from hogwild.results import Evaluation
from hogwild.scheduling.counters import Counter
from hogwild.scheduling.scheduler import RunProgress

_MOST_CURVES = 100


class Reporter:
    def __init__(
        self,
        config: TrainConfig,
        progress: RunProgress,
        folder: RunFolder | None,
        display: Display,
        saved: Checkpoint | None,
        is_ensemble: bool,
    ) -> None:
        """Build it once nothing can refuse the run any more, since it cuts `metrics.jsonl` back to the checkpoint."""
        self._config = config
        self._progress = progress
        self._folder = folder
        self._display = display
        self._metric = config.metric
        self.history = [Evaluation(**fields) for fields in saved["history"]] if saved else []
        self._log: MetricsLog | None = None
        self._loss: float | None = None
        self._rate = 0.0
        self._logged: dict[str, float] = {}
        self._since_line = Means(progress, is_ensemble and len(progress.schedulers) <= _MOST_CURVES)
        self.since_evaluation = Means(progress, is_ensemble, saved.get("logged") if saved else None)
        self._start_seconds = self._line_seconds = saved["seconds"] if saved else 0.0
        self._start_totals = self._line_totals = progress.counters.table.sum(0)
        self._start_fraction = self.fraction(self._start_seconds)
        if folder is None:
            return
        best = folder.read_best_evaluation()
        events_from = progress.steps if config.tensorboard else None
        self._log = MetricsLog(folder, saved["metrics_bytes"] if saved else 0, events_from)
        # It was scored after the last checkpoint of a killed run. One at a fixed point will be made again.
        if best and not config.eval_span and all(evaluation.step != best.step for evaluation in self.history):
            self.record(best)

    @property
    def log_size(self) -> int:
        return self._log.size if self._log else 0

    def add(self, logged: Logged) -> None:
        self._since_line.add(logged)
        self.since_evaluation.add(logged)

    def tick(self, seconds: float, last: bool = False) -> None:
        totals = self._progress.counters.table.sum(0)
        new = totals - self._line_totals
        elapsed = seconds - self._line_seconds
        if new[Counter.STEPS] and (last or elapsed >= min(30, max(0.25, seconds / 200))):
            self._line_totals = totals
            self._line_seconds = seconds
            means = self._since_line.take().means()
            staleness = float(new[Counter.STALENESS] / new[Counter.STEPS])
            loss = means.pop("loss", None)
            self._loss = self._loss if loss is None else loss
            self._logged = self._logged | means
            rate = new[Counter.SAMPLES] / len(self._progress.schedulers) / max(elapsed, 1e-9)
            self._rate = 0.7 * self._rate + 0.3 * rate if self._rate else rate
            if self._log:
                counts = {"step": self._progress.steps, "samples": self._progress.samples, "seconds": seconds}
                self._log.write(
                    {**counts, "train_loss": loss, "staleness": staleness} | ({"train": means} if means else {})
                )
        fraction = self.fraction(seconds)
        gained = fraction - self._start_fraction
        left = (1 - fraction) * (seconds - self._start_seconds) / gained if gained > 0 else None
        metrics = self.history[-1].metrics if self.history else {}
        status = Status(fraction, self._progress.steps, seconds, left, self._loss, self._rate, metrics, self._logged)
        self._display.show(status, last)

    def record(self, evaluation: Evaluation) -> None:
        bisect.insort(self.history, evaluation, key=lambda earlier: earlier.step)
        if self._log:
            self._log.write({key: value for key, value in asdict(evaluation).items() if key != "train"})

    def summarize(self, summary: Summary) -> None:
        totals = self._progress.counters.table.sum(0) - self._start_totals
        lines = summary.lines(totals, summary.result.seconds - self._start_seconds)
        if self._folder:
            best = summary.result.best
            score = best.metrics.get(self._metric or "") if best else None
            remark = "" if score is None else f"; best.pt has {self._metric} {score:.4g}"
            lines.append(f"Saved in {self._folder.name}{remark}.")
        self._display.summarize(lines)
        if summary.worsening and not self._config.progress:
            warnings.warn(summary.worsening, stacklevel=2)

    def close(self) -> None:
        self._display.close()
        if self._log:
            self._log.close()

    def fraction(self, seconds: float) -> float:
        work = sum(scheduler.fraction() for scheduler in self._progress.schedulers) / len(self._progress.schedulers)
        return min(1.0, max(work, seconds / (self._config.seconds or math.inf)))
