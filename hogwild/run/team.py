"""This node's workers, as the supervisor sees them."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from hogwild.modes.dispatcher import Dispatcher
from hogwild.modes.learner import Rules, Task
from hogwild.modes.sync import PartLoss, SyncLearner
from hogwild.modes.worker import WorkerService
from hogwild.parts.board import Board, Cell
from hogwild.parts.ledger import Share
from hogwild.parts.optimizers import SharedState, StateLayout
from hogwild.run.options import Options
from hogwild.run.seating import Seating
from hogwild.runtime.crew import TICK, Child, Crew, recipe
from hogwild.runtime.errors import WorkerError
from hogwild.runtime.pickling import Heap, Parcel

_STATE_SECONDS = 60.0


class Team:
    """A worker goes through `sit` and `prepare`, and then trains whenever it is idle and has work."""

    def __init__(self, crew: Crew, board: Board, seating: Seating, options: Options, rules: Rules) -> None:
        self._crew, self._board, self._seating, self._options, self._rules = (
            crew,
            board,
            seating,
            options,
            rules,
        )
        self._restarts = options.restarts
        self._recipes: dict[int, Parcel] = {}
        self._workers: dict[int, Child] = {}
        self._pending: dict[int, list[Callable[[], tuple]]] = {}
        self._seated = False
        self.dispatcher: Dispatcher | None = None
        self.states: dict[int, dict[str, Any]] = {}
        """Each slot's private state when it was last collected."""
        self.shared_state: SharedState | None = None

    def start(self, tasks: list[Task], heap: Heap, check: Callable[[], None]) -> None:
        """`check` may raise to end a wait for the workers of sync mode."""
        seating, arguments = self._seating, (self._rules, self._board)
        if self._options.mode == "sync" and seating.processes:
            part_loss = PartLoss(tasks[0])
            self.dispatcher = Dispatcher(tasks[0].model, seating.processes, self._options.threads, [part_loss], check)
            self.dispatcher.make_ready()
            build = partial(SyncLearner, self.dispatcher, part_loss, self._may_replace)
            self._workers[0] = self._crew.start_inline("the learner", 0, WorkerService(tasks, *arguments, build))
            return
        parcels: dict[tuple[int, ...], Parcel] = {}
        for rank, seats in seating.workers.items():
            members = tuple(seat.member for seat in seats)
            own = [tasks[member] for member in members]
            if not seating.processes:
                self._workers[rank] = self._crew.start_inline(f"worker {rank}", rank, WorkerService(own, *arguments))
                continue
            if members not in parcels:
                parcels[members] = recipe(WorkerService, own, *arguments, model=own[0].model, heap=heap)
            self._recipes[rank] = parcels[members]
        for rank in self._recipes:  # only now: an argument that cannot be sent starts no worker
            self._launch(rank)

    def sit(self) -> tuple[str, StateLayout] | None:
        """What the optimizers are and which state they would share, if this node has a worker."""
        self._pending = {rank: [partial(self._sit, rank)] for rank in self._workers}
        self._finish_pending()
        return next((worker.reply for worker in self._workers.values()), None)

    def prepare(self) -> None:
        self._seated, ranks = True, list(self._workers)
        for group in (
            ranks[:1],
            ranks[1:],
        ):  # one worker compiles what is needed, and the rest find it cached
            self._pending = {rank: [partial(self._prepare, rank)] for rank in group}
            self._finish_pending()

    @property
    def busy(self) -> bool:
        return any(worker.busy or self._pending.get(rank) for rank, worker in self._workers.items() if worker.alive)

    def put_to_work(self, shares: dict[int, Share], origin: float) -> None:
        for rank, worker in self._workers.items():
            own = {seat.slot: shares[seat.slot] for seat in self._seating.workers[rank]}
            unfinished = any(share.is_open(self._board.line(slot)) for slot, share in own.items())
            if unfinished and worker.alive and not worker.busy and not self._pending.get(rank):
                worker.call("train", own, origin)

    def poll(self, seconds: float) -> None:
        """Also replaces a killed worker, without holding up the others."""
        try:
            self._crew.poll(seconds)
        except WorkerError as error:
            if error.rank not in self._recipes or not self._may_replace(error):
                raise
            self._replace(error.rank)  # type: ignore[arg-type]
        for rank, calls in self._pending.items():
            if calls and self._workers[rank].alive and not self._workers[rank].busy:
                self._workers[rank].call(*calls.pop(0)())

    def collect_states(self, poll: Callable[[float], None]) -> None:
        """A worker that dies, or does not answer in time, keeps its last known state."""
        asked = [worker for worker in self._workers.values() if worker.alive and not worker.busy]
        for worker in asked:
            worker.reply = None
            worker.call("states")
        deadline = time.monotonic() + _STATE_SECONDS
        while any(worker.busy for worker in asked) and time.monotonic() < deadline:
            poll(TICK)
        for worker in asked:
            self.states |= worker.reply or {}

    def abandon_busy(self) -> None:
        for worker in self._workers.values():
            if worker.alive and worker.busy:
                print(
                    f"\nhogwild: {worker.name} did not stop and is killed at:\n{worker.stack()}",
                    file=sys.stderr,
                )
                worker.kill()

    def close(self) -> None:
        if self.dispatcher:
            self.dispatcher.close(gently=False)
        self._workers, self._pending = {}, {}

    def forbid_restarts(self) -> None:
        self._restarts = 0

    def _finish_pending(self) -> None:
        self.poll(0)
        while self.busy:
            self._crew.check()
            self.poll(TICK)

    def _launch(self, rank: int) -> None:
        worker = self._workers[rank] = self._crew.start(f"worker {rank}", rank, self._recipes[rank])
        lines = [self._board.line(seat.slot) for seat in self._seating.workers[rank]]
        worker.heartbeat = lambda: max(line[Cell.BEAT] for line in lines)

    def _replace(self, rank: int) -> None:
        self._launch(rank)
        self._pending[rank] = [partial(self._sit, rank)]
        if self._seated:
            for seat in self._seating.workers[rank]:
                if seat.slot in self.states:  # its generators have moved on since
                    self.states[seat.slot] = {**self.states[seat.slot], "random": None}
            self._pending[rank].append(partial(self._prepare, rank))

    def _sit(self, rank: int) -> tuple:
        return "sit", self._seating.workers[rank]

    def _prepare(self, rank: int) -> tuple:
        slots = [seat.slot for seat in self._seating.workers[rank]]
        return (
            "prepare",
            {slot: self.states[slot] for slot in slots if slot in self.states},
            self.shared_state,
        )

    def _may_replace(self, error: WorkerError) -> bool:
        if not (self._restarts and error.exitcode is not None and error.exitcode < 0):
            return False
        self._restarts -= 1
        headline = str(error).partition("\n")[0]
        print(f"\nhogwild: {headline} It is replaced; {self._restarts} restarts are left.", file=sys.stderr)
        return True
