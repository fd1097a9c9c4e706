"""Runs a list of generated kernels in one call from Python, and shares the large ones among threads.

Each thread that calls has a team of helpers, and a board in memory on which it offers them parts. It takes back a part
that no helper has claimed. So a helper that is asleep, descheduled or lost in a fork delays nothing.
"""

import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from hogwild.jit.codegen.llvm.arrays import Array, Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import Argument, Kernel, kernel
from hogwild.jit.codegen.llvm.values import LONG, Value, at_most

MOST_THREADS = 64
_LINE = 16
"""Words between those that different threads write."""
_IS_BUSY, _CALL, _PARTS = range(3)
_DONE = _LINE
_FIRST_OFFER = 2 * _LINE
_KERNEL, _WORDS, _TASKS, _MOST, _HEAD = range(5)
"""The words before a call's arguments."""
_SPINS = 32
_IDLE_ROUNDS = 200
"""Of that many spins and one yield. That is about as long as Python takes between two replays."""
_IDLE_SECONDS = 1.0
Bound = tuple[Kernel, Sequence[Argument], int, int]
"""With its arguments, its number of tasks, and the most threads that it is worth."""


class _Helper:
    def __init__(self, board: np.ndarray, index: int) -> None:
        self._serve = _serve().bind(board, index)
        self._state = threading.Condition()
        self._is_awake = self._is_alive = False

    def wake(self) -> None:
        if self._is_awake:
            return
        with self._state:
            self._is_awake = True
            self._state.notify()
            if not self._is_alive:
                self._is_alive = True
                threading.Thread(target=self._live, name="hogwild kernels", daemon=True).start()

    def _live(self) -> None:
        while True:
            self._serve()
            with self._state:
                self._is_awake = False
                if not self._state.wait_for(lambda: self._is_awake, _IDLE_SECONDS):
                    self._is_alive = False
                    return


class _Team(threading.local):
    def __init__(self) -> None:
        self.board = np.zeros(_FIRST_OFFER + MOST_THREADS * _LINE, LONG)
        self.helpers: list[_Helper] = []
        self.count: int | None = None
        """In place of torch's number of threads."""


_team = _Team()
os.register_at_fork(after_in_child=lambda: _team.helpers.clear())


@contextmanager
def using(count: int | None) -> Iterator[None]:
    outer = _team.count
    _team.count = count
    try:
        yield
    finally:
        _team.count = outer


def in_sequence(calls: Sequence[Bound]) -> Callable[[], float]:
    """One call for all. It ends at the first kernel that returns other than 0, and returns that."""
    parts = []
    for called, arguments, tasks, most_threads in calls:
        packed = called.words(arguments)
        parts.append(struct.pack("qqqq", called.address, len(packed) // LONG.itemsize, tasks, most_threads) + packed)
    words = np.frombuffer(b"".join(parts), LONG)
    most = min(MOST_THREADS, max(most_threads for *_, most_threads in calls))
    sequence = _sequence()
    alone = sequence.bind(words, np.zeros(1 + _PARTS, LONG), 1)
    vars(alone)["calls"] = calls  # their arrays must stay
    if most == 1:
        return alone

    def run() -> float:
        team = _team
        count = min(most, team.count or torch.get_num_threads())
        if count == 1:
            return alone()
        while len(team.helpers) < count - 1:
            team.helpers.append(_Helper(team.board, len(team.helpers) + 1))
        team.board[_IS_BUSY] = 1
        for helper in team.helpers[: count - 1]:
            helper.wake()
        try:
            return sequence(words, team.board, count)
        finally:
            team.board[_IS_BUSY] = 0

    return run


def _run_part(code: Code, call: Array, part: Value | int, parts: Value | int) -> Value:
    tasks = call[_TASKS]
    return code.call(call[_KERNEL], call.offset(_HEAD), tasks * part // parts, tasks * (part + 1) // parts)


def _claim(board: Array, part: Value) -> Value:
    return board.update_atomic(_FIRST_OFFER + part * _LINE, "xchg", 0).differs(0)


@kernel
def _sequence(code: Code) -> None:
    words, length = code.array(LONG)
    board, _ = code.array(LONG)
    threads = code.integer()
    position = Variable(code.constant(0))
    with code.repeat(lambda: position.value < length):
        call = words.offset(position.value)
        parts = at_most(call[_MOST], threads)
        with code.when(parts.equals(1)):
            result = _run_part(code, call, 0, 1)
            with code.when(result.differs(0)):
                code.finish(result)
        with code.when(parts > 1):
            _share(code, board, call, parts)
        position.value += call[_WORDS] + _HEAD


def _share(code: Code, board: Array, call: Array, parts: Value) -> None:
    """A helper reads the call only after its claim, and the call stays until all claimed parts are done."""
    board[_CALL] = call.address()
    board[_PARTS] = parts
    board[_DONE] = 0
    for part in code.range(parts, start=code.constant(1)):
        board.store_atomic(_FIRST_OFFER + part * _LINE, 1)
    _run_part(code, call, 0, parts)
    claimed = Variable(parts - 1)
    for part in code.range(parts, start=code.constant(1)):
        with code.when(_claim(board, part)):
            _run_part(code, call, part, parts)
            claimed.value -= 1
    spins = Variable(code.constant(0))
    with code.repeat(lambda: board.load_atomic(_DONE) < claimed.value):
        _wait(code, spins)


def _wait(code: Code, spins: Variable) -> None:
    code.pause()
    spins.value += 1
    with code.when((spins.value % _SPINS).equals(0)):
        code.yield_processor()  # on an overloaded machine, the thread that is awaited may need this very CPU


@kernel
def _serve(code: Code) -> None:
    board, _ = code.array(LONG)
    part = code.integer()
    spins = Variable(code.constant(0))
    with code.repeat(lambda: (spins.value < _SPINS * _IDLE_ROUNDS) | board.load_atomic(_IS_BUSY).differs(0)):
        with code.when(board.load_atomic(_FIRST_OFFER + part * _LINE).differs(0)), code.when(_claim(board, part)):
            _run_part(code, Array.at(board[_CALL], LONG), part, board[_PARTS])
            board.update_atomic(_DONE, "add", 1)
            spins.value = code.constant(0)
        _wait(code, spins)
