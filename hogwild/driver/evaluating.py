"""The supervisor's part in evaluations: it takes snapshots, and acts on their scores."""

from hogwild.driver.run import Run
from hogwild.evaluation.evaluator import Moment
from hogwild.evaluation.points import EvalPoints
from hogwild.results import Evaluation
from hogwild.runtime.process.interrupts import Interrupts
from hogwild.scheduling.counters import Counter, Ending


class Evaluating:
    """Every node has one, but only the leader's has an `EvalScheduler`."""

    def __init__(self, run: Run, interrupts: Interrupts) -> None:
        self._run, self._interrupts, self._config, self._progress = run, interrupts, run.config, run.progress
        self.scheduler = run.evaluations
        """None too once an evaluation has failed."""
        history, span = run.reporter.history, run.config.eval_span
        is_scored = run.nodes.from_leader(bool(history) and history[-1].step == run.progress.steps)
        self.points = EvalPoints(span, run.progress.schedulers, is_scored) if span else None
        self._scored_steps = self._all_steps if is_scored else -1
        self._steps: list[int] = []
        self._counts = True
        self.callback_stopped = False
        self.steers = run.nodes.from_leader(run.scores is not None or run.config.callback is not None)
        """Whether a score may change what is trained next."""

    @property
    def busy(self) -> bool:
        return self.scheduler is not None and self.scheduler.busy

    @property
    def is_scored(self) -> bool:
        """Whether the last snapshot was taken of the weights as they are now."""
        return self._scored_steps == self._all_steps

    @property
    def all_out_of_patience(self) -> bool:
        scores = self._run.scores
        return scores is not None and all(map(scores.is_out_of_patience, range(len(scores.values))))

    def seconds_until_due(self, seconds: float) -> float:
        timed = self.scheduler is not None and self.points is None
        return self.scheduler.seconds_until_due(self._all_steps, seconds) if self.scheduler and timed else float("inf")

    def start(self, seconds: float, at_rest: bool, counts: bool = True) -> None:
        self._scored_steps, self._counts = self._all_steps if at_rest else -1, counts
        self._steps = [each.total(Counter.STEPS) for each in self._progress.schedulers]
        if self.scheduler:
            means = self._run.reporter.since_evaluation.take()
            unscored = Evaluation(self._progress.steps, self._progress.samples, seconds, {}, means)
            self.scheduler.start(unscored, self._moment(seconds), self._all_steps)

    def collect(self) -> None:
        if not (self.scheduler and (evaluation := self.scheduler.collect())):
            return
        snapshot = self.scheduler.snapshot.model if self.scheduler.snapshot else None
        self._run.reporter.record(evaluation, snapshot)
        if self._run.scores:
            models = [] if snapshot is None else self._run.strategy.models_in(snapshot)
            self._run.scores.add(evaluation, models, self._steps, self._counts)
        if self._config.callback and not self.callback_stopped:
            with self._interrupts.breakable():
                self.callback_stopped = bool(self._config.callback(evaluation))

    def share_scores(self) -> None:
        """While the workers rest: tell all nodes the scores, and stop the models that are out of patience."""
        if scores := self._run.scores:
            scores.values, scores.has_news = self._run.nodes.from_leader(scores.values), False
            for member, scheduler in enumerate(self._progress.schedulers):
                if scores.is_out_of_patience(member) and not scheduler.is_done:
                    scheduler.end(Ending.PATIENCE)

    def _moment(self, seconds: float) -> Moment:
        return Moment(
            self._progress.steps,
            self._run.reporter.fraction(seconds),
            self._run.attributes(),
            bool(self._progress.counters.table[:, Counter.CHANNELS_LAST].any()),
            frozenset(at for at, each in enumerate(self._progress.schedulers) if each.ending is Ending.DIVERGED),
        )

    @property
    def _all_steps(self) -> int:
        return int(self._progress.counters.table[:, Counter.STEPS].sum())
