"""Which workers train and which rest, if `workers` is left out.

There is a slot for each CPU, and a stream has a share for each slot. Every node keeps one of these objects. All get
the same findings and counters, so they choose alike.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hogwild.config import Span, TrainConfig
from hogwild.scheduling.counters import Counter, SharedCounters
from hogwild.scheduling.findings import Finding, Harm, OneWriter, RateRose, SplitsItself, Unmeasured
from hogwild.scheduling.scheduler import Assignment, BatchScheduler, Selection
from hogwild.scheduling.shares import Shares
from hogwild.scheduling.worker_count import WorkerCount

_TURN_SECONDS = 0.25
_SHORTEST_TURN_STEPS = 16
_SETTLING_SHARE = 0.05
_MOST_SETTLING_STEPS = 64


class ActiveWorkers:
    def __init__(self, owners: list[int], counters: SharedCounters, shares: Shares | None, config: TrainConfig) -> None:
        """`owners` has the node of each slot. `shares` is None for data whose batches have numbers."""
        self._owners = owners
        self._table = counters.table
        self._shares = shares
        self._config = config
        self._count = WorkerCount(len(owners))
        self._first_steps = self._table[:, Counter.STEPS].copy()
        self._counted_steps = self._first_steps.copy()
        self._worker_steps = 0.0
        self._merges = 0
        self._uses_all_nodes = False
        self._is_settling = False
        self._unmeasured: str | None = None
        self._chosen_for: tuple = (1,)
        self.one_writer: OneWriter | None = None
        self.last_writers: list[int] = []
        """The slots that took steps in the last round that had any."""

    @property
    def needs_all_workers(self) -> bool:
        """Whether each has a stream of its own, so that all must train sooner or later."""
        return self._shares is not None and not self._shares.one_pass and self.one_writer is None

    @property
    def has_too_many(self) -> bool:
        return self._wanted() < self._chosen_for[0]

    def wants_change(self, are_starting: bool) -> bool:
        """While workers start, a pause would wait for them. That is worth it only to take fewer."""
        if are_starting and self._wanted() > self._chosen_for[0]:
            return False
        return self._chosen_for != self._circumstances()

    def note(self, finding: Finding) -> None:
        if isinstance(finding, Harm):
            self._count.add(finding)
            self._choose_nodes()
        elif isinstance(finding, RateRose):
            self._count.note_rate(finding.rate)
        elif isinstance(finding, Unmeasured):
            self._unmeasured = finding.reason
        elif isinstance(finding, SplitsItself) and self._shares:
            self._shares.one_pass = False
        elif isinstance(finding, OneWriter) and self.one_writer is None:
            self._keep_to(finding)

    def note_merge(self) -> None:
        self._merges += 1

    def assign(self, scheduler: BatchScheduler, until: Span | None, scores: Sequence[float]) -> dict[int, Assignment]:
        """As `BatchScheduler.assign`, to some of the workers."""
        self._chosen_for = self._circumstances()
        assignments = scheduler.assign(until, scores, self._select(scheduler))
        active = [slot for slot, assignment in assignments.items() if assignment.end > assignment.start]
        nodes = [self._owners[slot] for slot in active]
        for slot in active:
            assignments[slot] = replace(
                assignments[slot],
                one_pass=bool(self._shares and self._shares.one_pass),
                writers=nodes.count(self._owners[slot]),
                measures=slot == active[0] and self.one_writer is None and not self._is_settling,
                highest_rate=self._count.highest_rate,
            )
        return assignments

    def end_round(self) -> None:
        steps = self._table[:, Counter.STEPS].copy()
        taken = steps - self._counted_steps
        self._counted_steps = steps
        self._worker_steps += taken.sum() * np.count_nonzero(taken)
        self.last_writers = np.flatnonzero(taken).tolist() or self.last_writers
        if self.one_writer and self.one_writer.slot in self.last_writers:
            self.last_writers = [self.one_writer.slot]  # its private state is the one that goes on

    @property
    def mean(self) -> float:
        """How many trained at once, over the steps of this call."""
        steps = (self._counted_steps - self._first_steps).sum()
        return float(self._worker_steps / steps) if steps else 1.0

    def describe(self) -> str:
        most = len(self._owners)
        if self.mean == 1:
            return f"One of {most} possible workers trained at a time, since {self._reason()}."
        return f"On average {self.mean:.1f} of {most} possible workers trained at once, since {self._reason()}."

    def _reason(self) -> str:
        if self.one_writer:
            return self.one_writer.reason
        if not self._count.has_measured:
            unmeasured = self._unmeasured and f"the harm of stale updates could not be measured: {self._unmeasured}"
            return unmeasured or "the run was too short to measure whether more would do harm"
        if self._wanted() == len(self._owners):
            return "the run began with one and took all when stale updates proved harmless"
        if self._wanted() < self._count.count:
            return "the dense weights of several nodes would have drifted too far apart"
        return "more would have made the updates too stale for this model and learning rate"

    def _keep_to(self, finding: OneWriter) -> None:
        steps = self._table[:, Counter.STEPS] - self._first_steps
        if finding.carried and np.count_nonzero(steps) > 1 and self._wanted() > 1:
            warnings.warn(
                f"the steps began to carry `{finding.carried}` over when several workers were training. One trains "
                f"from step {self._table[:, Counter.STEPS].sum():,.0f} on, and what the others had added to it is "
                "dropped. Pass workers=1 to have all of it.",
                stacklevel=2,
            )
        self.one_writer = finding

    def _circumstances(self) -> tuple:
        return self._wanted(), self.one_writer, self._shares and self._shares.one_pass, self._count.highest_rate

    def _wanted(self) -> int:
        if self.one_writer:
            return 1
        return self._count.count if self._uses_all_nodes else min(self._count.count, self._owners.count(0))

    def _choose_nodes(self) -> None:
        """A node sees the others' updates only when the models are merged."""
        steps = (self._table[:, Counter.STEPS] - self._first_steps).sum()
        lag = max(self._count.count, steps / max(1, self._merges))
        self._uses_all_nodes = self._count.dense_weights_bear(lag)

    def _select(self, scheduler: BatchScheduler) -> Selection:
        wanted = self._wanted()
        sole = self.one_writer.slot if self.one_writer else None
        if self._shares is None:
            return self._select_for_numbered_batches(scheduler) if sole is None else Selection({sole: (sole,)})
        waiting = self._shares.readers(wanted, sole)
        first = next(iter(waiting))
        allowed = [slot for slot in waiting if self._uses_all_nodes or self._owners[slot] == self._owners[first]]
        chosen = {slot: waiting[slot] for slot in sorted(allowed[:wanted])}
        self._shares.note_begun(chosen)
        if len(chosen) == len(waiting):
            return Selection(chosen)
        # They take turns. None begins a new epoch while another has not ended the old one.
        epoch = min(self._table[share, Counter.EPOCH] for share in waiting[first])
        return Selection(chosen, self._steps_of_a_turn(len(waiting)), int(epoch) + 1)

    def _select_for_numbered_batches(self, scheduler: BatchScheduler) -> Selection:
        """Racing makes dense weights swing now and then. One worker takes the last steps, so that they settle."""
        left = scheduler.steps_left()
        all_steps = scheduler.total(Counter.STEPS) + left
        settling = min(_MOST_SETTLING_STEPS, int(_SETTLING_SHARE * all_steps)) if self._count.harm_is_dense else 0
        wanted = self._wanted()
        self._is_settling = left <= settling
        if wanted == 1 or self._is_settling:
            return Selection({0: (0,)})
        return Selection({slot: (slot,) for slot in range(wanted)}, -(-(left - settling) // wanted))

    def _steps_of_a_turn(self, readers: int) -> int:
        """Long enough to repay the pause, and short enough for each reader to have two turns in the run."""
        config = self._config
        seconds = min(_TURN_SECONDS, (config.seconds or np.inf) / (2 * readers))
        spent = self._table[:, Counter.DATA_SECONDS : Counter.UPDATE_SECONDS + 1].sum()
        taken = (self._table[:, Counter.STEPS] - self._first_steps).sum()
        steps = max(_SHORTEST_TURN_STEPS, int(seconds * taken / spent) if spent else 0)
        return min(steps, -(-config.steps // (2 * readers))) if config.steps else steps
