"""The caller's loop while workers train: assign, watch, pause, stop.

A run is a series of rounds. Between two the workers rest, so that a checkpoint is exact and the work can
be assigned again. With several nodes every node runs this loop, and they take each decision together.
"""

from contextlib import suppress
from time import monotonic

from hogwild.distributed.averaging import copy_from
from hogwild.driver.evaluating import Evaluating
from hogwild.driver.merging import Merging
from hogwild.driver.monitor import Monitor
from hogwild.driver.run import Run
from hogwild.driver.saving import Saver
from hogwild.driver.votes import PAUSING, STOPPING, Vote
from hogwild.runtime.process.handles import TICK
from hogwild.runtime.process.interrupts import Interrupts
from hogwild.scheduling.counters import PAUSE, RUN, STOP, Counter
from hogwild.scheduling.scheduler import Assignment, BatchScheduler

PAUSE_PATIENCE_SECONDS = 5.0


class Supervisor:
    def __init__(self, run: Run, interrupts: Interrupts) -> None:
        self._run = run
        self._interrupts = interrupts
        self._clock = run.clock
        self._workers = run.workers
        self._counters = run.progress.counters
        self._schedulers = run.progress.schedulers
        self._evaluating = Evaluating(run, interrupts)
        self._saver = Saver(run, self._evaluating)
        self._merging = Merging(run.merger, run.config.average_every)
        self.monitor = Monitor(run, interrupts, self._evaluating, self._saver, self._merging)
        self._pause_patience = PAUSE_PATIENCE_SECONDS

    def run(self) -> str:
        """Train until a limit is reached, and return its name. Saves before it raises, where that is safe."""
        try:
            with self.monitor.watching_own_steps():
                stopped = self._train()
            self._score_and_save(stopped)
        except BaseException:
            self._workers.kill()  # or they would go on writing over the best weights
            self._run.callers_copy.update(self._workers.states)
            with suppress(OSError):  # the first error says more
                self._restore_best()
            raise
        self._end_with_best_weights()
        if self.monitor.failure:
            raise self.monitor.take_failure()
        self._interrupts.check()
        if stopped == "interrupted":
            raise ConnectionError("another node was interrupted or failed, so this one has stopped too.")
        return stopped

    def _train(self) -> str:
        evaluating = self._evaluating
        evaluating.start_unscored()
        votes = self.monitor.vote()
        while True:
            stopped = self._reason_to_stop(votes)
            if stopped:
                break
            if evaluating.points and evaluating.points.is_reached:
                self._evaluate_at_point()
                evaluating.points.advance()
                votes = self.monitor.vote()
                continue
            self._forward_callers_changes()
            if Vote.SAVE in votes:
                self._checkpoint()
            if self._run.scores_at_rest and self._run.nodes.from_leader(evaluating.is_due):
                self._synchronize()
                evaluating.start(at_rest=True)
            votes = self._round()
            if self._run.active:
                self._run.active.end_round()
            evaluating.share_scores()
        self._clock.stop_at(max(self._run.nodes.gather(self._seconds_at_last_step(stopped))))
        self._synchronize()
        return stopped

    def _reason_to_stop(self, votes: Vote) -> str | None:
        if Vote.INTERRUPTED in votes:
            return "interrupted"
        limits = [scheduler.finished() for scheduler in self._schedulers]
        if Vote.CALLBACK in votes:
            return "callback"
        if all(limits):  # a limit that some member has reached counts before what stopped others early
            return min(map(str, limits), key=lambda limit: (limit == "diverged", limit == "patience"))
        if Vote.PATIENCE in votes:
            return "patience"
        return "seconds" if Vote.SECONDS in votes else None

    def _assign(self) -> dict[int, Assignment]:
        points = self._evaluating.points
        follows_scores = self._run.config.scheduler_every == "evaluation"
        assignments: dict[int, Assignment] = {}
        assign = self._run.active.assign if self._run.active else BatchScheduler.assign
        for scheduler, scores in zip(self._schedulers, self._run.best.values, strict=True):
            assignments |= assign(scheduler, points.next if points else None, scores if follows_scores else ())
        return assignments

    def _wake(self, assignments: dict[int, Assignment]) -> None:
        """A worker that joins goes on from the state of those that have trained so far."""
        slots = {slot for slot, assignment in assignments.items() if assignment.end > assignment.start}
        if self._run.active and not slots.issubset(self._run.active.last_writers) and self._run.active.last_writers:
            self._synchronize()
        self._workers.wake(slots)

    def _round(self) -> Vote:
        assignments = self._assign()
        self._wake(assignments)
        assigned_at = monotonic()
        halted_at = stopped_at = 0.0
        self._counters.halt(RUN)
        self._workers.train(assignments, self._clock.origin)
        if self._run.active and self._run.active.needs_all_workers:
            self._workers.open_streams()
        while True:
            self._watch()
            if not self._counters.halted and not self._clock.is_out_of_time:
                self._workers.train(assignments, self._clock.origin)  # a replacement, or after a pause was called off
            votes = self.monitor.vote(monotonic() - assigned_at)
            if Vote.BUSY not in votes:
                return votes
            if Vote.MERGE in votes:
                self._merging.merge(self._clock.seconds)
                if self._run.active:
                    self._run.active.note_merge()
            if not self._counters.halted:
                halted_at = monotonic()
            if votes & STOPPING:
                self._counters.halt(STOP)
                stopped_at = stopped_at or monotonic()
                if monotonic() - stopped_at > self.monitor.grace(Vote.INTERRUPTED in votes):
                    self._workers.kill_busy()
                continue
            self._counters.halt(PAUSE if votes & PAUSING else RUN)
            if self._counters.halted and monotonic() - halted_at > self._pause_patience:
                # One worker is stuck, or in a very long step. The others must not wait for it for ever.
                self.monitor.no_pause_until = monotonic() + 4 * self._pause_patience
                self._pause_patience *= 2

    def _watch(self) -> None:
        has_told = self._evaluating.workers_have_told_of_state  # read first, so that the poll brings their notice
        self.monitor.poll(self._seconds_to_wait(), awaits_steps=True)
        self.monitor.collect()
        is_training = not self._counters.halted and (self._workers.busy or self._run.merger is not None)
        if is_training and has_told and not self._run.scores_at_rest and self._evaluating.is_due:
            self._evaluating.start(at_rest=False)
        self._run.reporter.tick(self._clock.seconds)

    def _seconds_to_wait(self) -> float:
        if self._workers.has_unsent_requests:
            return 0.0
        if self._counters.halted:
            return 0.002 if self._run.merger else TICK
        waits = [TICK, self._evaluating.seconds_until_due()]
        if self._run.merger:
            waits.append(self._run.config.average_every or TICK)
        return max(0.005, min(waits))

    def _seconds_at_last_step(self, stopped: str) -> float:
        last_step = self._counters.table[self.monitor.own_rows, Counter.HEARTBEAT].max(initial=self._clock.started)
        least = (self._run.config.seconds or 0) if stopped == "seconds" else self._clock.at_start
        return float(max(last_step - self._clock.origin, least))

    def _synchronize(self) -> None:
        """With all workers at rest: one model on all nodes, and every learner's state."""
        self._forward_callers_changes()
        self._workers.collect_states(self.monitor.poll)
        if self._run.merger:
            self._run.merger.merge(resting=True)
            self._workers.share_states(self._run.nodes)
        if self._run.active:
            self._workers.spread_state(self._run.active.last_writers)
        self._run.callers_copy.update(self._workers.states)

    def _forward_callers_changes(self) -> None:
        if self._evaluating.steers:
            self._workers.apply(self._run.callers_copy.take_unsent(self._run.nodes), self.monitor.poll)

    def _checkpoint(self) -> None:
        if self._evaluating.points:  # or the checkpoint would have to hold the snapshot too
            self.monitor.wait_for_evaluation()
        rested_at = monotonic()
        self._synchronize()
        self._run.reporter.tick(self._clock.seconds)
        self._saver.save_and_go_on(rested_at)

    def _evaluate_at_point(self) -> None:
        """Training goes on beside the evaluation, unless it depends on the score."""
        if self.monitor.wait_for_evaluation():
            self._synchronize()
            self._evaluating.start(at_rest=True)
        if self._evaluating.steers:
            self.monitor.wait_for_evaluation()
            self._evaluating.share_scores()

    def _score_and_save(self, stopped: str) -> None:
        run = self._run
        evaluating = self._evaluating
        # After a signal the last weights are scored only so that they get their chance to be the best.
        wants_score = stopped != "interrupted" or (run.config.metric is not None and run.progress.steps > 0)
        try:
            run.reporter.tick(self._clock.seconds, last=True)
            if run.nodes.from_leader(wants_score) and not evaluating.is_scored:
                if run.config.evaluate:  # an evaluation may be slow, or never end
                    self._saver.save_last()
                if self.monitor.wait_for_evaluation():
                    evaluating.start(at_rest=True, counts=evaluating.points is None or evaluating.points.is_reached)
            self.monitor.wait_for_evaluation()
            run.reporter.tick(self._clock.seconds, last=True)
        finally:
            self._saver.save_last()

    def _restore_best(self) -> None:
        """With `patience`. The checkpoint keeps the last weights, from which a resumed run goes on."""
        run = self._run
        if run.config.patience and run.best.by_member:
            run.best.restore(run.model, run.strategy.models_in(run.model), run.attributes())

    def _end_with_best_weights(self) -> None:
        run = self._run
        if not run.config.patience:
            return
        self._restore_best()
        copy_from(run.nodes, 0, run.model)  # only the leader has kept the best weights
        if run.strategy.trains_ensemble and self.monitor.wait_for_evaluation():  # no evaluation has seen them together
            self._evaluating.start_on_restored_weights()
            self.monitor.wait_for_evaluator()
            evaluation = self._evaluating.take()
            if evaluation and run.best.by_member:
                run.best.note_scores(run.model, run.attributes(), evaluation.metrics)
