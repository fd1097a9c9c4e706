"""The caller's loop while workers train: deal, watch, pause, save, stop.

A run is a series of *legs*. Between two the workers rest, so that a checkpoint is exact and the work can
be dealt again. With several nodes every node runs this loop, and they take each decision together.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from hogwild.modes.averaging import Averager, Gatherer
from hogwild.modes.cluster import Nodes
from hogwild.parts.board import Board, Cell
from hogwild.parts.ledger import Ledger, Share
from hogwild.run.journal import Journal
from hogwild.run.options import Options
from hogwild.run.scoring import Scorer
from hogwild.run.seating import Seating
from hogwild.run.team import Team
from hogwild.runtime.crew import TICK
from hogwild.runtime.errors import WorkerError
from hogwild.runtime.interrupts import Interrupted, Interrupts

FIRST_CHECKPOINT_SECONDS = 5.0
CHECKPOINT_SECONDS = 30.0
GRACE_SECONDS = 15.0
INTERRUPT_GRACE_SECONDS = 3.0
PAUSE_PATIENCE_SECONDS = 5.0
SAVING_SHARE = 0.02
_AVERAGING_SHARE = 0.04
_WORTH_DEALING_SECONDS = 0.02

clock = time.monotonic


class Vote(IntEnum):
    """Each holds if any node says so."""

    BUSY = 0
    INTERRUPTED = 1
    CALLBACK = 2
    SECONDS = 3
    SAVE = 4
    DEAL = 5
    MERGE = 6


@dataclass
class Supervisor:
    options: Options
    nodes: Nodes
    seating: Seating
    board: Board
    ledgers: list[Ledger]
    team: Team
    journal: Journal
    scorer: Scorer | None
    merger: Averager | Gatherer | None
    interrupts: Interrupts
    save: Callable[[bool], None]
    """Writes the checkpoint, and `model.pt` too if told that it is the last."""
    seconds: float
    """The run's clock. It stands still before the first step and after the last."""

    def __post_init__(self) -> None:
        self._mine = np.array(self.seating.owners) == self.nodes.rank
        self._called_off = False
        self._trouble: BaseException | None = None
        self._no_pause_until, self._patience = 0.0, PAUSE_PATIENCE_SECONDS

    def run(self) -> str:
        """Train until a limit is reached, and return its name. Saves before it raises, where that is safe."""
        first_steps = self.board.table[:, Cell.STEPS].sum()
        self._origin = self._started = clock()
        self._origin -= self.seconds
        self._save_due, self._merge_due = clock() + FIRST_CHECKPOINT_SECONDS, clock()
        votes = self._vote()
        while not (stopped := self._reason_to_stop(votes)):
            if votes[Vote.SAVE]:
                self._checkpoint()
            votes = self._leg()
        trained = self.board.table[:, Cell.STEPS].sum() > first_steps
        self.seconds = max(self.nodes.gather(self._seconds_at_last_step(stopped)))
        self._come_together()
        self._finish(stopped, trained)
        return stopped

    def attributes(self) -> dict[str, Any]:
        """What training has changed in the model besides its weights, as the first learner of each model has it."""
        states, independent = self.team.states, self.options.mode == "independent"
        return {
            f"members.{team.start}{'.' * (name[0] != '.')}{name}" if independent else name: value
            for team in self.seating.teams
            for name, value in states.get(team.start, {}).get("attributes", {}).items()
        }

    def _reason_to_stop(self, votes: list[bool]) -> str | None:
        if votes[Vote.INTERRUPTED]:
            return "interrupted"
        limits = [ledger.finished() for ledger in self.ledgers]
        if votes[Vote.CALLBACK]:
            return "callback"
        return limits[0] if all(limits) else "seconds" if votes[Vote.SECONDS] else None

    def _leg(self) -> list[bool]:
        shares: dict[int, Share] = {slot: share for ledger in self.ledgers for slot, share in ledger.deal().items()}
        self.board.halted, dealt, halted_at, stopped_at = False, clock(), 0.0, 0.0
        self.team.put_to_work(shares, self._origin)
        while True:
            self._watch(0.002 if self.board.halted and self.merger else self._tick())
            if not self.board.halted and not self._out_of_time():
                self.team.put_to_work(shares, self._origin)  # a replacement, or after a pause was called off
            votes = self._vote(clock() - dealt)
            if not votes[Vote.BUSY]:
                return votes
            if votes[Vote.MERGE]:
                self._merge()
            stop = votes[Vote.INTERRUPTED] or votes[Vote.CALLBACK] or votes[Vote.SECONDS]
            halted_at = halted_at if self.board.halted else clock()
            self.board.halted = stop or votes[Vote.SAVE] or votes[Vote.DEAL]
            if stop:
                stopped_at = stopped_at or clock()
                if clock() - stopped_at > self._grace(votes[Vote.INTERRUPTED]):
                    self.team.abandon_busy()
            elif self.board.halted and clock() - halted_at > self._patience:
                # One worker is stuck, or in a very long step. The others must not wait for it for ever.
                self._no_pause_until, self._patience = clock() + 4 * self._patience, 2 * self._patience

    def _poll(self, seconds: float) -> None:
        """Wait for news. Trouble that leaves the model whole stops the run as a signal does."""
        if self.interrupts.received:
            self.team.forbid_restarts()
        try:
            with self.interrupts.breakable():
                self.team.poll(seconds)
        except Interrupted:
            pass
        except WorkerError as error:
            killed = error.exitcode is not None and error.exitcode < 0
            others_write = len(self.seating.owners) > len(self.ledgers) or self.team.dispatcher is not None
            # After an exception the weights may have diverged, and must not replace a good checkpoint.
            if not (error.rank is None or (killed and (others_write or self.interrupts.received))):
                raise
            if not (self.interrupts.received and killed):  # a scheduler signals every process of a job
                self._trouble = self._trouble or error
            if error.rank is None:
                self.scorer = None

    def _watch(self, seconds: float) -> None:
        self._poll(seconds)
        self.seconds = clock() - self._origin
        try:
            self._score()
        except (Exception, KeyboardInterrupt) as error:  # from the user's callback, mostly
            self._trouble, self.scorer = self._trouble or error, None
        self.journal.tick(self.seconds)

    def _score(self) -> None:
        self._collect()
        going = not self.board.halted and (self.team.busy or self.merger is not None)
        if self.scorer and going and not self.scorer.seconds_until_due(self.journal.steps, self.seconds):
            self._take_snapshot()

    def _take_snapshot(self) -> None:
        assert self.scorer is not None
        channels_last = bool(self.board.table[:, Cell.CHANNELS_LAST].any())
        self.scorer.take(self.journal.steps, self.journal.samples, self.seconds, self.attributes(), channels_last)

    def _collect(self) -> None:
        if self.scorer and (evaluation := self.scorer.collect()):
            self.journal.record(evaluation, self.scorer.snapshot)
            if self.options.callback and not self._called_off:
                with self.interrupts.breakable():
                    self._called_off = bool(self.options.callback(evaluation))

    def _vote(self, elapsed: float = 0.0, busy: bool = False) -> list[bool]:
        """Also brings the other nodes' lines of the board up to date."""
        now, votes = clock(), np.zeros(len(Vote))
        votes[Vote.BUSY] = busy or self.team.busy
        votes[Vote.INTERRUPTED] = bool(self.interrupts.received or self._trouble)
        votes[Vote.CALLBACK] = self._called_off
        votes[Vote.SECONDS] = self._out_of_time()
        if self.nodes.rank == 0:
            if now >= self._no_pause_until:
                votes[Vote.SAVE] = self.options.run_dir is not None and now >= self._save_due
                votes[Vote.DEAL] = max(each.spare_seconds(elapsed) for each in self.ledgers) > _WORTH_DEALING_SECONDS
            votes[Vote.MERGE] = self.merger is not None and now >= self._merge_due
        if self.nodes.count > 1:
            table = self.board.table
            message = np.concatenate([votes, np.where(self._mine[:, None], table, 0).ravel()])
            self.nodes.add(torch.from_numpy(message))
            votes = message[: len(Vote)]
            table[~self._mine] = message[len(Vote) :].reshape(table.shape)[~self._mine]
        return (votes > 0).tolist()

    def _tick(self) -> float:
        waits = [TICK]
        if self.scorer and not self.board.halted:
            waits.append(self.scorer.seconds_until_due(self.journal.steps, self.seconds))
        if self.merger:
            waits.append(self.options.average_every or TICK)
        return max(0.005, min(waits))

    def _out_of_time(self) -> bool:
        return clock() - self._origin >= (self.options.seconds or math.inf)

    def _grace(self, interrupted: bool) -> float:
        """How long a worker may take to end its step."""
        if self._trouble or len(self.interrupts.received) > 1:
            return 1.0 if self._trouble else 0.0
        table = self.board.table[self._mine]
        step = table[:, Cell.DATA_SECONDS : Cell.UPDATE_SECONDS + 1].sum() / max(1, table[:, Cell.STEPS].sum())
        return max(INTERRUPT_GRACE_SECONDS if interrupted else GRACE_SECONDS, 3 * step)

    def _seconds_at_last_step(self, stopped: str) -> float:
        last = self.board.table[self._mine, Cell.BEAT].max(initial=self._started) - self._origin
        return float(max(last, self.options.seconds or 0) if stopped == "seconds" else last)

    def _merge(self) -> None:
        assert self.merger is not None
        started = clock()
        self.merger.merge(resting=False)
        every = self.options.average_every
        self._merge_due = started + ((clock() - started) / _AVERAGING_SHARE if every is None else every)

    def _come_together(self) -> None:
        """With all workers at rest: one model on all nodes, and every learner's state."""
        self.team.collect_states(self._poll)
        if self.merger:
            self.merger.merge(resting=True)
            own = {slot: state for slot, state in self.team.states.items() if self._mine[slot]}
            for states in self.nodes.gather(own):
                self.team.states |= states

    def _checkpoint(self) -> None:
        started = clock()
        self._come_together()
        self.journal.tick(self.seconds)
        self.save(False)
        self._save_due = clock() + max(CHECKPOINT_SECONDS, (clock() - started) / SAVING_SHARE)

    def _finish(self, stopped: str, trained: bool) -> None:
        history = self.journal.history
        scored = not trained and bool(history) and history[-1].step == self.journal.steps
        try:
            self.journal.tick(self.seconds, last=True)
            if stopped != "interrupted":
                self._wait_for_evaluation()
                if self.scorer and not scored:
                    self._take_snapshot()
                self._wait_for_evaluation()
                self.journal.tick(self.seconds, last=True)
        finally:
            self.save(True)
        if self._trouble:
            raise self._trouble
        self.interrupts.check()
        if stopped == "interrupted":
            raise ConnectionError("another node was interrupted or failed, so this one has stopped too.")

    def _wait_for_evaluation(self) -> None:
        """The other nodes keep voting, so that a long evaluation is not taken for silence."""
        while self._vote(busy=self.scorer is not None and self.scorer.busy)[Vote.BUSY]:
            self.interrupts.check()
            with self.interrupts.breakable():
                self.team.poll(TICK)
        self._collect()
