"""The caller's loop while workers train: assign, watch, pause, save, stop.

A run is a series of rounds. Between two the workers rest, so that a checkpoint is exact and the work can
be assigned again. With several nodes every node runs this loop, and they take each decision together.
"""

import math
import time
from dataclasses import replace
from enum import IntEnum

import numpy as np
import torch

from hogwild.distributed.averaging import copy_from
from hogwild.driver.evaluating import Evaluating
from hogwild.driver.run import Run
from hogwild.errors import WorkerError
from hogwild.runtime.console import tell
from hogwild.runtime.process.handles import TICK
from hogwild.runtime.process.interrupts import Interrupted, Interrupts
from hogwild.scheduling.counters import PAUSE, RUN, STOP, Counter
from hogwild.scheduling.scheduler import Assignment

FIRST_CHECKPOINT_SECONDS = 5.0
CHECKPOINT_SECONDS = 30.0
GRACE_SECONDS = 15.0
INTERRUPT_GRACE_SECONDS = 3.0
PAUSE_PATIENCE_SECONDS = 5.0
SAVING_SHARE = 0.02
_AVERAGING_SHARE = 0.04
_EARLY_INTERVAL_SHARE = 0.3
_WORTH_REASSIGNING_SECONDS = 0.02

clock = time.monotonic


class Vote(IntEnum):
    """Each holds if any node says so."""

    BUSY = 0
    INTERRUPTED = 1
    CALLBACK = 2
    SECONDS = 3
    SAVE = 4
    REASSIGN = 5
    """Also for whatever else needs the workers to rest."""
    MERGE = 6
    PATIENCE = 7
    NEWS = 8


class _StepOverdue(Exception):
    pass


class Supervisor:
    def __init__(self, run: Run, interrupts: Interrupts, seconds: float) -> None:
        self._run, self._interrupts = run, interrupts
        self.seconds = self._first_seconds = seconds
        """The run's clock. It stands still before the first step and after the last."""
        self._config, self._nodes, self._workers, self._reporter = run.config, run.nodes, run.workers, run.reporter
        self._progress, self._counters, self._schedulers = run.progress, run.progress.counters, run.progress.schedulers
        self._evaluating, self._merger = Evaluating(run, interrupts), run.merger
        self._mine = np.array(run.plan.owners) == run.nodes.rank
        self.final_metrics: dict[str, float] | None = None
        """Those of an ensemble whose members have gone back to their best weights."""
        self._warming_up = bool(run.config.compile)
        """With compile=True the clock starts once the step is compiled."""
        self._overdue_since = 0.0
        self._failure: BaseException | None = None
        self._no_pause_until, self._patience = 0.0, PAUSE_PATIENCE_SECONDS
        self._started = self._merge_due = clock()
        self._origin, self._save_due = self._started - seconds, self._started + FIRST_CHECKPOINT_SECONDS

    def run(self) -> str:
        """Train until a limit is reached, and return its name. Saves before it raises, where that is safe."""
        evaluating, points = self._evaluating, self._evaluating.points
        evaluating.share_scores()
        votes = self._vote()
        while not (stopped := self._reason_to_stop(votes)):
            if points and points.is_reached:
                self._evaluate_at_point()
                points.advance()
                votes = self._vote()
                continue
            if votes[Vote.SAVE]:
                self._checkpoint()
            if self._run.scores_at_rest and not evaluating.seconds_until_due(self.seconds):
                evaluating.start(self.seconds, at_rest=True)
            votes, self._warming_up = self._round(), False
            evaluating.share_scores()
        self.seconds = max(self._nodes.gather(self._seconds_at_last_step(stopped)))
        self._synchronize()
        self._finish(stopped)
        return stopped

    def check_step(self) -> None:
        """For a step that the caller itself waits for: raises once the run should have stopped too long ago."""
        if not (self._interrupts.received or self._out_of_time()):
            return
        self._overdue_since = self._overdue_since or clock()
        if clock() - self._overdue_since > self._grace(bool(self._interrupts.received)):
            raise Interrupted if self._interrupts.received else _StepOverdue

    def _reason_to_stop(self, votes: list[bool]) -> str | None:
        if votes[Vote.INTERRUPTED]:
            return "interrupted"
        limits = [scheduler.finished() for scheduler in self._schedulers]
        if votes[Vote.CALLBACK]:
            return "callback"
        if all(limits):  # a limit that some member has reached counts before what stopped others early
            return min(map(str, limits), key=lambda each: (each == "diverged", each == "patience"))
        return "patience" if votes[Vote.PATIENCE] else "seconds" if votes[Vote.SECONDS] else None

    def _round(self) -> list[bool]:
        points, scores = self._evaluating.points, self._run.scores
        assignments: dict[int, Assignment] = {}
        for member, scheduler in enumerate(self._schedulers):
            assignments |= scheduler.assign(points.next if points else None, scores.values[member] if scores else ())
        if self._warming_up:  # the first step is eager, and the second waits for the compiler
            assignments = {slot: replace(each, end=min(each.end, each.start + 2)) for slot, each in assignments.items()}
        assigned_at, halted_at, stopped_at = clock(), 0.0, 0.0
        self._counters.halt(RUN)
        self._workers.train(assignments, self._workers_origin())
        while True:
            self._watch(0.002 if self._counters.halted and self._merger else self._tick())
            if not self._counters.halted and not self._out_of_time():
                # A replacement, or after a pause was called off.
                self._workers.train(assignments, self._workers_origin())
            votes = self._vote(clock() - assigned_at)
            if not votes[Vote.BUSY]:
                return votes
            if votes[Vote.MERGE]:
                self._merge()
            stop = votes[Vote.INTERRUPTED] or votes[Vote.CALLBACK] or votes[Vote.SECONDS] or votes[Vote.PATIENCE]
            halted_at = halted_at if self._counters.halted else clock()
            self._counters.halt(STOP if stop else PAUSE if votes[Vote.SAVE] or votes[Vote.REASSIGN] else RUN)
            if stop:
                stopped_at = stopped_at or clock()
                if clock() - stopped_at > self._grace(votes[Vote.INTERRUPTED]):
                    self._workers.kill_busy()
            elif self._counters.halted and clock() - halted_at > self._patience:
                # One worker is stuck, or in a very long step. The others must not wait for it for ever.
                self._no_pause_until, self._patience = clock() + 4 * self._patience, 2 * self._patience

    def _workers_origin(self) -> float:
        return math.inf if self._warming_up else self._origin

    def _poll(self, seconds: float) -> None:
        """Wait for news. A failure that leaves the model whole stops the run as a signal does."""
        if self._interrupts.received:
            self._workers.restarts = 0
        try:
            with self._interrupts.breakable():
                self._workers.poll(seconds)
        except Interrupted:
            pass
        except _StepOverdue:
            tell("\nhogwild: the last step did not end in time, so its workers are killed.")
        except Exception as error:
            killed = isinstance(error, WorkerError) and error.exitcode is not None and error.exitcode < 0
            in_evaluator = error.rank is None if isinstance(error, WorkerError) else False
            if in_evaluator or (self._evaluating.scheduler and self._evaluating.scheduler.has_failed):
                self._evaluating.scheduler = None
            elif not (killed and (self._run.plan.outlives_a_worker or self._interrupts.received)):
                raise  # after an exception the weights may have diverged, and must not replace a good checkpoint
            if not (self._interrupts.received and killed):  # a scheduler signals every process of a job
                self._failure = self._failure or error
        self._workers.read_notices()

    def _watch(self, seconds: float) -> None:
        self._poll(seconds)
        if self._warming_up:
            self._origin, self._save_due = clock() - self.seconds, clock() + FIRST_CHECKPOINT_SECONDS
        self.seconds = clock() - self._origin
        self._collect()
        going = not self._counters.halted and (self._workers.busy or self._merger is not None)
        if going and not (self._run.scores_at_rest or self._evaluating.seconds_until_due(self.seconds)):
            self._evaluating.start(self.seconds, at_rest=False)
        self._reporter.tick(self.seconds)

    def _collect(self) -> None:
        try:
            self._evaluating.collect()
        except (Exception, KeyboardInterrupt) as error:  # from the user's callback, mostly
            self._failure, self._evaluating.scheduler = self._failure or error, None

    def _evaluate_at_point(self) -> None:
        """Training goes on beside the evaluation, unless it depends on the score."""
        if self._wait_for_evaluation():
            self._synchronize()
            self._evaluating.start(self.seconds, at_rest=True)
        if self._evaluating.steers:
            self._wait_for_evaluation()
            self._evaluating.share_scores()

    def _vote(self, elapsed: float = 0.0, busy: bool = False) -> list[bool]:
        """Also brings the other nodes' rows of the counters up to date."""
        now, votes = clock(), np.zeros(len(Vote))
        votes[Vote.BUSY] = busy or self._workers.busy
        votes[Vote.INTERRUPTED] = bool(self._interrupts.received or self._failure)
        votes[Vote.CALLBACK] = self._evaluating.callback_stopped
        votes[Vote.PATIENCE] = self._evaluating.all_out_of_patience
        votes[Vote.NEWS] = bool(self._workers.news)
        votes[Vote.SECONDS] = self._out_of_time()
        if self._nodes.rank == 0:
            if now >= self._no_pause_until:
                votes[Vote.SAVE] = self._config.run_dir is not None and now >= self._save_due
                votes[Vote.REASSIGN] = (
                    max(each.spare_seconds(elapsed) for each in self._schedulers) > _WORTH_REASSIGNING_SECONDS
                )
                votes[Vote.REASSIGN] += self._run.scores_at_rest and not self._evaluating.seconds_until_due(
                    self.seconds
                )
                votes[Vote.REASSIGN] += self._run.scores is not None and self._run.scores.has_news
            votes[Vote.MERGE] = self._merger is not None and now >= self._merge_due
        if self._nodes.count > 1:
            table = self._counters.table
            message = np.concatenate([votes, np.where(self._mine[:, None], table, 0).ravel()])
            self._nodes.add(torch.from_numpy(message))
            votes = message[: len(Vote)]
            table[~self._mine] = message[len(Vote) :].reshape(table.shape)[~self._mine]
        for news in self._nodes.gather(self._workers.take_news()) if votes[Vote.NEWS] else []:
            self._run.take_news(news)
        return (votes > 0).tolist()

    def _tick(self) -> float:
        waits = [TICK]
        if not self._counters.halted:
            waits.append(self._evaluating.seconds_until_due(self.seconds))
        if self._merger:
            waits.append(self._config.average_every or TICK)
        return max(0.005, min(waits))

    def _out_of_time(self) -> bool:
        return (self.seconds if self._warming_up else clock() - self._origin) >= (self._config.seconds or math.inf)

    def _grace(self, interrupted: bool) -> float:
        """How long a worker may take to end its step."""
        if self._failure or len(self._interrupts.received) > 1:
            return 1.0 if self._failure else 0.0
        table = self._counters.table[self._mine]
        step = table[:, Counter.DATA_SECONDS : Counter.UPDATE_SECONDS + 1].sum() / max(1, table[:, Counter.STEPS].sum())
        return max(INTERRUPT_GRACE_SECONDS if interrupted else GRACE_SECONDS, 3 * step)

    def _seconds_at_last_step(self, stopped: str) -> float:
        last = self._counters.table[self._mine, Counter.HEARTBEAT].max(initial=self._started) - self._origin
        return float(max(last, (self._config.seconds or 0) if stopped == "seconds" else self._first_seconds))

    def _merge(self) -> None:
        assert self._merger is not None
        started = clock()
        self._merger.merge(resting=False)
        # A young model moves fastest, and nodes that drift apart then learn features that do not match.
        default = min((clock() - started) / _AVERAGING_SHARE, _EARLY_INTERVAL_SHARE * self.seconds)
        self._merge_due = started + (default if self._config.average_every is None else self._config.average_every)

    def _synchronize(self) -> None:
        """With all workers at rest: one model on all nodes, and every learner's state."""
        self._workers.collect_states(self._poll)
        if self._merger:
            self._merger.merge(resting=True)
            own = {slot: state for slot, state in self._workers.states.items() if self._mine[slot]}
            for states in self._nodes.gather(own):
                self._workers.states |= states
            for samples in self._nodes.gather(list(self._workers.order.samples.values())):
                for sample in samples:
                    self._workers.order.add(sample)

    def _checkpoint(self) -> None:
        if self._evaluating.points:  # a resumed run could not make up for an evaluation of earlier weights
            self._wait_for_evaluation()
        started = clock()
        self._synchronize()
        self._reporter.tick(self.seconds)
        self._run.save(self.seconds, last=False)
        self._save_due = clock() + max(CHECKPOINT_SECONDS, (clock() - started) / SAVING_SHARE)

    def _finish(self, stopped: str) -> None:
        evaluating, points = self._evaluating, self._evaluating.points
        try:
            self._reporter.tick(self.seconds, last=True)
            if stopped != "interrupted" and not evaluating.is_scored:
                if self._config.evaluate:  # an evaluation may be slow, or never end
                    self._run.save(self.seconds, last=True)
                if self._wait_for_evaluation():
                    evaluating.start(self.seconds, at_rest=True, counts=points is None or points.is_reached)
            if stopped != "interrupted" or points:
                self._wait_for_evaluation()
                self._reporter.tick(self.seconds, last=True)
        finally:
            self._run.save(self.seconds, last=True)
            restored = self._run.restore_best()
        if restored:
            copy_from(self._nodes, 0, self._run.model)  # only the leader has kept the best weights
        shown = self._nodes.from_leader(self._config.progress)
        if restored and self._run.strategy.trains_ensemble and shown and stopped != "interrupted":
            evaluating.start(self.seconds, at_rest=True)
            if self._wait_for_evaluation(collect=False) and evaluating.scheduler:
                evaluation = evaluating.scheduler.collect()
                self.final_metrics = evaluation.metrics if evaluation else None
        if self._failure:
            raise self._failure
        self._interrupts.check()
        if stopped == "interrupted":
            raise ConnectionError("another node was interrupted or failed, so this one has stopped too.")

    def _wait_for_evaluation(self, collect: bool = True) -> bool:
        """False if the run was interrupted. The other nodes keep voting, or a long wait would count as silence."""
        deadline = math.inf
        while (votes := self._vote(busy=self._evaluating.busy and clock() < deadline))[Vote.BUSY]:
            if votes[Vote.INTERRUPTED]:  # one at a fixed point cannot be made up for, so it gets a moment to end
                deadline = min(deadline, clock() + (self._grace(True) if self._evaluating.points else 0))
            self._poll(TICK)
        if collect:
            self._collect()
        return not (votes[Vote.INTERRUPTED] or self._vote()[Vote.INTERRUPTED])
