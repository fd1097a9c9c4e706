"""A worker: the object in a child process that the caller tells what to train."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hogwild.modes.learner import Learner, Rules, Task, clock
from hogwild.modes.stacking import Stacker
from hogwild.parts.board import Board, Seat
from hogwild.parts.checkpoint import plain
from hogwild.parts.ledger import Share
from hogwild.parts.optimizers import SharedState, StateLayout

_TURN_SECONDS = 0.1
_SHORTEST_TURN_SECONDS = 0.005


class WorkerService:
    """Has one learner, or in an ensemble one for each of its members, which take turns."""

    def __init__(self, tasks: Sequence[Task], rules: Rules, board: Board, build: Any = Learner) -> None:
        self._tasks, self._rules, self._board, self._build = tasks, rules, board, build
        self._learners: list[Learner] = []
        if rules.device.type == "cuda":
            torch.cuda.set_device(rules.device)

    def sit(self, seats: Sequence[Seat]) -> tuple[str, StateLayout]:
        """Build the learners. Returns what their optimizers are, and the state that those would share."""
        pairs = zip(self._tasks, seats, strict=True)
        self._learners = [self._build(task, self._rules, self._board, seat) for task, seat in pairs]
        self._stacker = Stacker(self._learners)
        optimizers = self._learners[0].optimizers
        return optimizers.describe(), optimizers.shared_layout()

    def prepare(self, states: dict[int, dict], shared: SharedState | None) -> None:
        for learner in self._learners:
            if shared is not None:
                learner.optimizers.adopt(shared, learner.seat.slot - learner.seat.neighbours.start)
            if learner.seat.slot in states:
                learner.restore(states[learner.seat.slot])
        self._learners[0].optimizers.warm_up()

    def train(self, shares: dict[int, Share], origin: float) -> Iterator[None]:
        """`origin` is when the run's seconds were 0. It yields so that an inline worker can be watched."""
        deadline = origin + (self._rules.seconds or math.inf)
        while not self._board.halted and clock() < deadline:
            busy = [each for each in self._learners if shares[each.seat.slot].is_open(each.line)]
            if not busy:
                break
            for trainer, share in self._stacker.turns(busy, shares):
                # Turns shorten towards the deadline, so that every member gets its part of the time.
                turn = min(_TURN_SECONDS, max(_SHORTEST_TURN_SECONDS, (deadline - clock()) / (2 * len(busy))))
                trainer.run(share, origin, min(deadline, clock() + turn))
                yield
        if self._rules.device.type == "cuda":
            torch.cuda.synchronize()

    def states(self) -> dict[int, dict[str, Any]]:
        self._stacker.hand_back_state()
        return {learner.seat.slot: plain(learner.state()) for learner in self._learners}

    def close(self) -> None:
        for learner in self._learners:
            learner.feed.close()
