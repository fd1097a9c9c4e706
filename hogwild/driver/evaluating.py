"""The supervisor's part in evaluations: it takes snapshots, and acts on their scores."""

import math
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace

from hogwild.checkpoint.format import UnscoredState
from hogwild.checkpoint.weights import weights_of
from hogwild.driver.run import Run
from hogwild.evaluation.evaluator import Moment
from hogwild.evaluation.points import EvalPoints
from hogwild.reporting.logged import Sums
from hogwild.results import Evaluation
from hogwild.runtime.process.interrupts import Interrupts
from hogwild.scheduling.counters import Counter, Ending


@dataclass(frozen=True)
class _Pending:
    """An evaluation from its snapshot until it is in the history."""

    evaluation: Evaluation
    moment: Moment
    steps: list[int]
    """For each model."""
    sums: Sums
    """What its means of training were made from."""
    counts: bool = True
    """False for one that ends the run between two points."""


class Evaluating:
    """Every node has one, but only the leader's has an `EvalScheduler`."""

    def __init__(self, run: Run, interrupts: Interrupts) -> None:
        self._run = run
        self._interrupts = interrupts
        self._config = run.config
        self._progress = run.progress
        self.scheduler = run.evaluations
        """None too once an evaluation has failed."""
        self.has_news = False
        """Whether the workers must hear of the last evaluation."""
        self.callback_stopped = False
        self._follows_scores = bool(run.config.patience) or run.config.scheduler_every == "evaluation"
        self.steers = run.nodes.from_leader(self._follows_scores or run.config.callback is not None)
        """Whether a score may change what is trained next."""
        self.share_scores()  # first, since a member that is out of patience has no part in the points
        history = run.reporter.history
        is_scored = run.nodes.from_leader(bool(history) and history[-1].step == run.progress.steps)
        span = run.config.eval_span
        self.points = EvalPoints(span, run.progress.schedulers, is_scored) if span else None
        self._scored_steps = self._all_steps if is_scored else -1
        self._first_steps = run.progress.counters.table[:, Counter.STEPS].copy()
        self._pending: _Pending | None = None

    @property
    def busy(self) -> bool:
        return self.scheduler is not None and self.scheduler.busy

    @property
    def is_scored(self) -> bool:
        """Whether the last snapshot was taken of the weights as they are now."""
        return self._scored_steps == self._all_steps

    @property
    def all_out_of_patience(self) -> bool:
        return all(map(self._run.best.is_out_of_patience, range(len(self._progress.schedulers))))

    @property
    def workers_have_told_of_state(self) -> bool:
        """A learner whose steps change more than shared memory says so before its second step."""
        return bool((self._progress.counters.table[:, Counter.STEPS] >= self._first_steps + 2).any())

    @property
    def is_due(self) -> bool:
        return self.seconds_until_due() == 0

    def seconds_until_due(self) -> float:
        if self.scheduler is None or self.points is not None:
            return math.inf
        return self.scheduler.seconds_until_due(self._all_steps, self._run.clock.seconds)

    def start(self, at_rest: bool, counts: bool = True) -> None:
        self._scored_steps = self._all_steps if at_rest else -1
        if self.scheduler is None:
            return
        sums = self._run.reporter.since_evaluation.take()
        unscored = Evaluation(self._progress.steps, self._progress.samples, self._run.clock.seconds, {}, sums.means())
        moment = self._current_moment()
        self.scheduler.start(unscored, moment, self._all_steps)
        self._pending = _Pending(unscored, moment, self._steps_of_models(), sums, counts)

    def start_unscored(self) -> None:
        """The evaluation that a failure or a signal had cut short, before the run goes on."""
        saved = self._run.unscored
        if saved is None or self.scheduler is None:
            return
        unscored = Evaluation(**saved["evaluation"])
        fields = {name: value for name, value in saved["moment"].items() if name != "channels_last"}  # up to 0.3.0
        moment = Moment(**fields, settings=self._config.settings)
        self.scheduler.start(unscored, moment, sum(saved["steps"]), saved["weights"])
        self._pending = _Pending(unscored, moment, saved["steps"], Sums())

    def start_on_restored_weights(self) -> None:
        """Its result is for `take`, and is no part of the history."""
        if self.scheduler:
            moment = self._current_moment()
            moment = replace(moment, attributes=self._run.best.attributes_at_best(moment.attributes))
            self.scheduler.start(Evaluation(0, 0, 0.0, {}), moment, self._all_steps)

    def take(self) -> Evaluation | None:
        """The evaluation that has just ended, once."""
        return self.scheduler.collect() if self.scheduler else None

    def collect(self, is_interrupted: bool) -> None:
        evaluation = self.take()
        pending = self._pending
        if evaluation is None or pending is None or self.scheduler is None:
            return
        is_recorded = pending.counts or not is_interrupted  # an unbroken run would have none at this step
        if is_recorded:
            self._run.reporter.record(evaluation)
            self._pending = None
        snapshot = self.scheduler.snapshot.model if self.scheduler.snapshot else None
        self._run.best.add(evaluation, snapshot, pending.steps, pending.moment.attributes, pending.counts)
        self.has_news = self._follows_scores
        if self._config.callback and not self.callback_stopped and is_recorded:
            self._call_back(evaluation)

    def unscored_state(self) -> UnscoredState | None:
        """For a checkpoint. Once training has passed a point, only the snapshot has that point's weights."""
        pending = self._pending
        snapshot = self._run.evaluations.snapshot if self._run.evaluations else None
        if pending is None or snapshot is None or self.points is None or pending.steps == self._steps_of_models():
            return None
        return UnscoredState(
            weights=weights_of(snapshot.model),
            evaluation=asdict(pending.evaluation),
            moment=pending.moment.state_dict(),
            steps=pending.steps,
        )

    def unrecorded_sums(self) -> Sums:
        """If a checkpoint lacks the snapshot, the losses since the last recorded evaluation go to the next one."""
        return self._pending.sums if self._pending else Sums()

    def share_scores(self) -> None:
        """While the workers rest: tell all nodes the scores, and stop the models that are out of patience."""
        self.has_news = False
        if not self._follows_scores:
            return
        best = self._run.best
        best.since_best = self._run.nodes.from_leader(best.since_best)
        if self._config.scheduler_every == "evaluation":
            best.values = self._run.nodes.from_leader(best.values)
        for member, scheduler in enumerate(self._progress.schedulers):
            if best.is_out_of_patience(member) and not scheduler.is_done:
                scheduler.end(Ending.PATIENCE)

    def _call_back(self, evaluation: Evaluation) -> None:
        assert self._config.callback is not None
        is_training = not self._progress.is_done
        watch = self._run.callers_copy.forwarding_changes() if is_training else nullcontext()
        with watch, self._interrupts.breakable():
            self.callback_stopped = bool(self._config.callback(evaluation))

    def _current_moment(self) -> Moment:
        states = self._run.workers.states
        endings = [scheduler.ending for scheduler in self._progress.schedulers]
        return Moment(
            step=self._progress.steps,
            progress=self._run.reporter.fraction(self._run.clock.seconds),
            attributes=self._run.attributes(),
            outside=self._run.callers_copy.outside(states),
            diverged=[member for member, ending in enumerate(endings) if ending is Ending.DIVERGED],
            settings=self._config.settings,
        )

    def _steps_of_models(self) -> list[int]:
        return [scheduler.total(Counter.STEPS) for scheduler in self._progress.schedulers]

    @property
    def _all_steps(self) -> int:
        return int(self._progress.counters.table[:, Counter.STEPS].sum())
