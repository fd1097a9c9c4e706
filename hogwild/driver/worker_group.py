"""This node's workers, as the supervisor sees them."""

import time
from collections.abc import Callable, Collection
from dataclasses import astuple
from typing import get_args

from hogwild.checkpoint.format import LearnerState, SharedState
from hogwild.data.order import OrderCheck, OrderSample
from hogwild.distributed.cluster import Nodes
from hogwild.errors import WorkerError
from hogwild.model.encoding import sendable
from hogwild.probe.probe import build_probe
from hogwild.reporting.logged import Logged, Sums
from hogwild.runtime.console import tell
from hogwild.runtime.process.handles import TICK, Child
from hogwild.runtime.process.manager import ProcessManager
from hogwild.runtime.process.service import Constructor, Future, R, Request, Startup
from hogwild.runtime.serialization.payload import CopyOnWriteArena, Payload
from hogwild.scheduling.counters import Counter, SharedCounters
from hogwild.scheduling.placement import PlacementPlan
from hogwild.scheduling.scheduler import Assignment
from hogwild.speedups.build import build_turns
from hogwild.worker.learner import StepFactory
from hogwild.worker.service import CallersChanges, News, OptimizerOutline, WorkerService
from hogwild.worker.task import Task, WorkerConfig

_STATE_SECONDS = 60.0


class WorkerGroup:
    """A worker builds its learners and loads their state. From then on it trains whenever it has work."""

    def __init__(self, manager: ProcessManager, counters: SharedCounters, plan: PlacementPlan, restarts: int) -> None:
        self._manager = manager
        self._counters = counters
        self._plan = plan
        self.restarts = restarts
        self._startups: dict[int, Payload[Startup[WorkerService]]] = {}
        self._workers: dict[int, Child[WorkerService]] = {}
        self._queued: dict[int, list[tuple[Request, Future]]] = {}
        self._loaded = False
        self._resting: set[int] = set()
        """Those that lack what the others have learned since they last trained."""
        self.order = OrderCheck()
        self.news: list[News] = []
        self.states: dict[int, LearnerState] = {}
        """Each slot's private state when it was last collected."""
        self.shared_state: SharedState | None = None

    def start(self, tasks: list[Task], config: WorkerConfig, build_step: StepFactory, arena: CopyOnWriteArena) -> None:
        startups = {}
        for rank, placements in self._plan.workers.items():
            members = tuple(placement.member for placement in placements)
            worker_tasks = [tasks[member] for member in members]
            constructor = Constructor(
                WorkerService, worker_tasks, config, self._counters, build_step, build_turns, build_probe
            )
            if self._plan.learners_in_caller:
                self._workers[rank] = self._manager.start_inline(f"worker {rank}", rank, constructor.build())
                continue
            if members not in startups:
                startups[members] = constructor.pack(arena)
            self._startups[rank] = startups[members]
        ranks = list(self._startups)
        for rank in ranks[:1] if self._plan.is_measured else ranks:  # only now: what cannot be sent starts no worker
            self._launch(rank)

    def build(self) -> OptimizerOutline | None:
        """None if this node has no worker."""
        futures = [self._queue_build(rank) for rank in self._workers]
        self._wait()
        done = [future.value for future in futures if future.done]  # a killed worker's is not
        return done[0] if done else self.build() if futures else None

    def load(self, states: dict[int, LearnerState], shared_state: SharedState | None) -> str | None:
        """Returns how the run that saved the states differs, if they do not fit."""
        self.states = states
        self.shared_state = shared_state
        self._loaded = True
        futures = [self._queue_load(rank) for rank in self._workers]
        self._wait()
        return next((future.value for future in futures if future.done and future.value), None)

    @property
    def busy(self) -> bool:
        return any(worker.busy or self._queued.get(rank) for rank, worker in self._workers.items() if worker.alive)

    @property
    def is_starting(self) -> bool:
        return any(self._queued.values())

    @property
    def has_unsent_requests(self) -> bool:
        workers = [self._workers[rank] for rank, queued in self._queued.items() if queued]
        return any(worker.alive and not worker.busy for worker in workers)

    def wake(self, slots: Collection[int]) -> None:
        """Start these workers, or bring them up to date. The others go on meanwhile."""
        for rank in self._startups.keys() & slots:
            if rank not in self._workers:
                self._start_late(rank)
            elif rank in self._resting:
                self._queue(rank, Request(WorkerService.take_over, self.states[rank]))
            self._resting.discard(rank)

    def open_streams(self) -> None:
        """Start the workers that rest, and let each open its stream, which may take long and is needed in any case."""
        for rank in self._startups.keys() - self._workers.keys():
            self._start_late(rank)
            self._queue(rank, Request(WorkerService.open_ahead))

    def spread_state(self, writers: list[int]) -> None:
        """Give every slot that has not trained the optimizers and attributes of the first that has."""
        learned = self.states.get(writers[0]) if writers else None
        if learned is None:
            return
        for slot in set(range(len(self._plan.owners))).difference(writers):
            slot_state = self.states.get(slot)
            self.states[slot] = {
                "optimizers": learned["optimizers"],
                "attributes": learned["attributes"],
                "outside": learned.get("outside", {}),
                "random": slot_state["random"] if slot_state else None,
                "speed_ups": slot_state.get("speed_ups", {}) if slot_state else {},
                "cursor": slot_state.get("cursor", {}) if slot_state else {},
            }
            self._resting.add(slot)

    def train(self, assignments: dict[int, Assignment], origin: float) -> None:
        """Set going each idle worker that has work left."""
        for rank, worker in self._workers.items():
            worker_assignments = {placement.slot: assignments[placement.slot] for placement in self._plan.workers[rank]}
            unfinished = any(assignment.is_open(self._counters) for assignment in worker_assignments.values())
            if unfinished and worker.alive and not worker.busy and not self._queued.get(rank):
                worker.call(Request(WorkerService.train, worker_assignments, origin))

    def poll(self, seconds: float) -> None:
        """Also replaces a killed worker, without holding up the others."""
        try:
            self._manager.poll(seconds)
        except WorkerError as error:
            if error.rank is None or error.rank not in self._startups or not self.may_replace(error):
                raise
            self._replace(error.rank)
        for rank, queued in self._queued.items():
            if queued and self._workers[rank].alive and not self._workers[rank].busy:
                self._workers[rank].call(*queued.pop(0))

    def read_notices(self) -> None:
        """Raises ValueError if workers that split one sequence have read different ones."""
        while self._manager.notices:
            notice = self._manager.notices.pop(0)
            if isinstance(notice, OrderSample):
                self.order.add(notice)
            elif isinstance(notice, News):
                self.news.append(notice)

    def take_news(self, nodes: Nodes) -> list[News]:
        """That of all nodes, each of which must call it."""
        news = self.news
        self.news = []
        if nodes.count == 1:
            return news
        return [_news_from(*fields) for node_news in nodes.gather(list(map(_fields_of, news))) for fields in node_news]

    def collect_states(self, poll: Callable[[float], None]) -> None:
        """A worker that dies, or does not answer in time, keeps its last known state."""
        ranks = self._workers.keys() - self._resting
        for states in self._ask(ranks, Request(WorkerService.state_dicts), poll):
            self.states |= states

    def share_states(self, nodes: Nodes) -> None:
        """Give every node the states of all learners, and what they have read."""
        node_states = {slot: state for slot, state in self.states.items() if self._plan.owners[slot] == nodes.rank}
        for states in nodes.gather(sendable(node_states)):
            self.states |= states
        for samples in nodes.gather([astuple(sample) for sample in self.order.samples.values()]):
            for fields in samples:
                self.order.add(OrderSample(*fields))

    def apply(self, unsent: list[CallersChanges], poll: Callable[[float], None]) -> None:
        for changes in unsent:
            self._ask(self._workers, Request(WorkerService.apply, changes), poll)

    def kill(self) -> None:
        self._manager.kill()

    def kill_busy(self) -> None:
        for worker in self._workers.values():
            if worker.alive and worker.busy:
                tell(f"\nhogwild: {worker.name} did not stop and is killed at:\n{worker.stack()}")
                worker.kill()

    def may_replace(self, error: WorkerError) -> bool:
        """True, at the cost of one restart, for a worker that a signal has killed."""
        if not (self.restarts and error.exitcode is not None and error.exitcode < 0):
            return False
        self.restarts -= 1
        headline = str(error).partition("\n")[0]
        tell(f"\nhogwild: {headline} It is replaced; {self.restarts} restarts are left.")
        return True

    def _ask(
        self, ranks: Collection[int], request: Request[WorkerService, R], poll: Callable[[float], None]
    ) -> list[R]:
        asked = [worker for worker in map(self._workers.__getitem__, ranks) if worker.alive and not worker.busy]
        futures = [worker.call(request) for worker in asked]
        deadline = time.monotonic() + _STATE_SECONDS
        while any(worker.busy for worker in asked) and time.monotonic() < deadline:
            poll(TICK)
        return [future.value for future in futures if future.done]

    def _wait(self) -> None:
        self.poll(0)
        while self.busy:
            self._manager.check()
            self.poll(TICK)

    def _launch(self, rank: int) -> None:
        worker = self._workers[rank] = self._manager.start(f"worker {rank}", rank, self._startups[rank])
        rows = [self._counters.row(placement.slot) for placement in self._plan.workers[rank]]
        worker.heartbeat = lambda: max(row[Counter.HEARTBEAT] for row in rows)

    def _replace(self, rank: int) -> None:
        for slot in self.states.keys() & {placement.slot for placement in self._plan.workers[rank]}:
            self.states[slot] = {**self.states[slot], "random": None}  # its generators have moved on since
        self._start_late(rank)

    def _start_late(self, rank: int) -> None:
        self._launch(rank)
        self._queued[rank] = []
        self._queue_build(rank)
        if self._loaded:
            self._queue_load(rank)

    def _queue(self, rank: int, request: Request[WorkerService, R]) -> Future[R]:
        future: Future[R] = Future()
        self._queued.setdefault(rank, []).append((request, future))
        return future

    def _queue_build(self, rank: int) -> Future[OptimizerOutline]:
        return self._queue(rank, Request(WorkerService.build, self._plan.workers[rank]))

    def _queue_load(self, rank: int) -> Future[str | None]:
        slots = self.states.keys() & {placement.slot for placement in self._plan.workers[rank]}
        states = {slot: self.states[slot] for slot in slots}
        return self._queue(rank, Request(WorkerService.load_state_dicts, states, self.shared_state))


def _fields_of(notice: News) -> tuple[str, tuple]:
    """Nodes send each other plain values only."""
    if isinstance(notice, Logged):
        return "logged", tuple((member, sums.totals) for member, sums in notice.by_member.items())
    return type(notice).__name__, astuple(notice)


def _news_from(kind: str, fields: tuple) -> News:
    if kind == "logged":
        return Logged({member: Sums(totals) for member, totals in fields})
    return next(news_type for news_type in get_args(News) if news_type.__name__ == kind)(*fields)
