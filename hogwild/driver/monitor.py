"""Hears from the children, keeps the first failure, and turns what this node knows into its vote."""

import math
from contextlib import AbstractContextManager, nullcontext
from time import monotonic

import numpy as np

from hogwild.driver.evaluating import Evaluating
from hogwild.driver.merging import Merging
from hogwild.driver.run import Run
from hogwild.driver.saving import Saver
from hogwild.driver.votes import Vote, exchange
from hogwild.driver.watchdog import watchdog
from hogwild.errors import WorkerError
from hogwild.runtime.console import tell
from hogwild.runtime.process.handles import TICK
from hogwild.runtime.process.interrupts import Interrupted, Interrupts
from hogwild.scheduling.counters import Counter

GRACE_SECONDS = 15.0
INTERRUPT_GRACE_SECONDS = 3.0
_WORTH_REASSIGNING_SECONDS = 0.02


class _StepOverdue(Exception):
    pass


class Monitor:
    def __init__(
        self, run: Run, interrupts: Interrupts, evaluating: Evaluating, saver: Saver, merging: Merging
    ) -> None:
        self._run = run
        self._interrupts = interrupts
        self._evaluating = evaluating
        self._saver = saver
        self._merging = merging
        self._clock = run.clock
        self._workers = run.workers
        self._counters = run.progress.counters
        self._schedulers = run.progress.schedulers
        self._overdue_since = 0.0
        self._awaits_steps = False
        self.own_rows = np.array(run.plan.owners) == run.nodes.rank
        """Which rows of the counters this node's learners write."""
        self.failure: BaseException | None = None
        """One after which the run can still be saved."""
        self.no_pause_until = 0.0

    def watching_own_steps(self) -> AbstractContextManager:
        """In sync mode the caller takes the steps itself, so another thread must end one that hangs."""
        plan = self._run.plan
        is_sync = plan.learners_in_caller and plan.processes > 0
        return watchdog(self._should_stop, self._check_own_step) if is_sync else nullcontext()

    def poll(self, seconds: float, awaits_steps: bool = False) -> None:
        """Wait for news. A failure that leaves the model whole stops the run as a signal does."""
        if self._interrupts.received:
            self._workers.restarts = 0
        try:
            with self._interrupts.breakable():
                try:
                    self._awaits_steps = awaits_steps
                    self._workers.poll(seconds)
                finally:
                    self._awaits_steps = False
        except Interrupted:
            pass
        except _StepOverdue:
            tell("\nhogwild: the last step did not end in time, so it is given up.")
        except Exception as error:
            killed = isinstance(error, WorkerError) and error.exitcode is not None and error.exitcode < 0
            in_evaluator = isinstance(error, WorkerError) and error.rank is None
            if in_evaluator or (self._evaluating.scheduler and self._evaluating.scheduler.has_failed):
                self._evaluating.scheduler = None
            elif not (killed and (self._run.outlives_a_worker or self._interrupts.received)):
                raise  # after an exception the weights may have diverged, and must not replace a good checkpoint
            if not (self._interrupts.received and killed):  # a scheduler signals every process of a job
                self.failure = self.failure or error
        self._workers.read_notices()

    def take_failure(self) -> BaseException:
        """Its traceback leads back here, so keeping it would keep the run's shared memory."""
        failure = self.failure
        assert failure
        self.failure = None
        return failure

    def collect(self) -> None:
        try:
            self._evaluating.collect(is_interrupted=bool(self._interrupts.received))
        except (Exception, KeyboardInterrupt) as error:  # from the user's callback, mostly
            self.failure = self.failure or error
            self._evaluating.scheduler = None

    def vote(self, elapsed: float = 0.0, busy: bool = False) -> Vote:
        """`elapsed` is the time since the work was assigned."""
        run = self._run
        opinions = {
            Vote.BUSY: busy or self._workers.busy,
            Vote.INTERRUPTED: bool(self._interrupts.received or self.failure),
            Vote.FAILED: bool(self.failure) or len(self._interrupts.received) > 1,
            Vote.CALLBACK: self._evaluating.callback_stopped,
            Vote.PATIENCE: self._evaluating.all_out_of_patience,
            Vote.NEWS: bool(self._workers.news),
            Vote.SECONDS: self._clock.is_out_of_time,
        }
        if run.nodes.rank == 0:
            may_pause = monotonic() >= self.no_pause_until
            opinions[Vote.SAVE] = may_pause and self._saver.is_due
            # However long a slow worker makes that pause, the others must not go on racing.
            has_too_many = run.active is not None and run.active.has_too_many
            opinions[Vote.REST] = has_too_many or (may_pause and self._needs_rest(elapsed))
            opinions[Vote.MERGE] = self._merging.is_due
        votes = exchange(opinions, run.nodes, self._counters, self.own_rows)
        if Vote.NEWS in votes:
            run.take_news(self._workers.take_news(run.nodes))
        return votes

    def grace(self, interrupted: bool) -> float:
        """How long a worker may take to end its step."""
        if self.failure:
            return 1.0
        if len(self._interrupts.received) > 1:
            return 0.0
        table = self._counters.table[self.own_rows]
        step = table[:, Counter.DATA_SECONDS : Counter.UPDATE_SECONDS + 1].sum() / max(1, table[:, Counter.STEPS].sum())
        return max(INTERRUPT_GRACE_SECONDS if interrupted else GRACE_SECONDS, 3 * step)

    def wait_for_evaluation(self) -> bool:
        """False if the run has failed, or was interrupted and the evaluation did not end in time."""
        has_ended = self.wait_for_evaluator()
        self.collect()
        return Vote.FAILED not in self.vote() and has_ended

    def wait_for_evaluator(self) -> bool:
        """The other nodes keep voting, or a long wait would count as silence."""
        deadline = math.inf
        while True:
            votes = self.vote(busy=self._evaluating.busy and monotonic() < deadline)
            if Vote.BUSY not in votes:
                return self._run.nodes.from_leader(not self._evaluating.busy)
            if Vote.INTERRUPTED in votes:
                deadline = min(deadline, monotonic() + self._evaluation_grace(votes))
            self.poll(TICK)

    def check_step(self) -> None:
        """For a step that the caller itself waits for: raises once the run should have stopped too long ago."""
        is_interrupted = bool(self._interrupts.received)
        if not self._should_stop():
            return
        self._overdue_since = self._overdue_since or monotonic()
        if monotonic() - self._overdue_since > self.grace(is_interrupted):
            raise Interrupted if is_interrupted else _StepOverdue

    def _should_stop(self) -> bool:
        return bool(self._interrupts.received) or self._clock.is_out_of_time

    def _check_own_step(self) -> None:
        if self._awaits_steps:
            self.check_step()

    def _needs_rest(self, elapsed: float) -> bool:
        if self._evaluating.has_news or self._run.callers_copy.unsent:
            return True
        active = self._run.active
        if active and active.wants_change(self._workers.is_starting):
            return True
        if self._run.scores_at_rest and self._evaluating.is_due:
            return True
        return max(scheduler.spare_seconds(elapsed) for scheduler in self._schedulers) > _WORTH_REASSIGNING_SECONDS

    def _evaluation_grace(self, votes: Vote) -> float:
        """One at a fixed point would make the checkpoint hold its snapshot, and another may find the best weights."""
        scheduler = self._evaluating.scheduler
        if Vote.FAILED in votes:
            return self.grace(interrupted=True) if self._evaluating.points else 0.0
        if scheduler is None or not (self._evaluating.points or self._run.config.metric):
            return 0.0
        return max(INTERRUPT_GRACE_SECONDS, min(GRACE_SECONDS, 3 * scheduler.last_cost))
