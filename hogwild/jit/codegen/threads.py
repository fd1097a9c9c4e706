"""Runs a list of generated kernels in one call from Python, and shares the large ones among threads.

Each thread that calls has a team of helpers, and a board in memory on which it offers them parts. It takes back a part
that no helper has claimed. So a helper that is asleep, descheduled or lost in a fork delays nothing.

Torch's own threads spin for milliseconds after each of its operations, and would take the helpers' CPUs. So where the
number of threads is torch's, those threads are the helpers, unless the machine is overloaded.
"""

import ctypes
import math
import os
import struct
import threading
import time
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
_IS_BUSY, _CALL, _PARTS, _HAS_STOPPED = range(4)
_DONE = _LINE
_FIRST_OFFER = 2 * _LINE
_KERNEL, _WORDS, _TASKS, _MOST, _HEAD = range(5)
"""The words before a call's arguments."""
_SPINS = 32
_IDLE_ROUNDS = 200
"""Of that many spins and one yield. That is about as long as Python takes between two replays."""
_IDLE_SECONDS = 1.0
_SHORTEST_TIME_SLICE = 0.002
_PATIENCE = 20
"""For this many times as long as OpenMP has waited, the helpers take its place."""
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
        self.openmp_board = np.zeros_like(self.board)
        self.crowded_until = 0.0
        self.helpers: list[_Helper] = []
        self.count: int | None = None
        """In place of torch's number of threads."""


_team = _Team()
_openmp = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if torch.backends.openmp.is_available() else None
"""Calls a function in each of torch's threads. LLVM's and Intel's libraries have it under this name too."""
if _openmp:
    _openmp.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint


def _forget_threads() -> None:
    """OpenMP would wait for ever for those that the fork has lost."""
    global _openmp
    _openmp = None
    _team.helpers.clear()


os.register_at_fork(after_in_child=_forget_threads)


@contextmanager
def using(count: int | None) -> Iterator[None]:
    outer = _team.count
    _team.count = count
    try:
        yield
    finally:
        _team.count = outer


def in_sequence(calls: Sequence[Bound]) -> Callable[[], float]:
    """One call for all. It ends at the first kernel that returns other than 0, and then does so too."""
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
    shortest = math.inf

    def run() -> float:
        nonlocal shortest
        team = _team
        count = min(most, team.count or torch.get_num_threads())
        if count == 1:
            return alone()
        started = time.monotonic()
        if not _openmp or team.count or started < team.crowded_until:
            return _with_helpers(sequence, words, count)
        result = _with_openmp(sequence, words, count)
        seconds = time.monotonic() - started
        shortest = min(shortest, seconds)
        if seconds > 2 * shortest + _SHORTEST_TIME_SLICE:  # OpenMP has waited for a thread that got no CPU
            team.crowded_until = started + _PATIENCE * (seconds - shortest)
        return result

    return run


def _with_helpers(sequence: Kernel, words: np.ndarray, count: int) -> float:
    team = _team
    while len(team.helpers) < count - 1:
        team.helpers.append(_Helper(team.board, len(team.helpers) + 1))
    team.board[_IS_BUSY] = 1
    for helper in team.helpers[: count - 1]:
        helper.wake()
    try:
        return sequence(words, team.board, count)
    finally:
        team.board[_IS_BUSY] = 0


def _with_openmp(sequence: Kernel, words: np.ndarray, count: int) -> float:
    assert _openmp
    board = _team.openmp_board
    member = _member()
    board[_IS_BUSY] = 1
    # With a team of another size than torch's, OpenMP would end threads and start them again.
    _openmp(member.address, member.words((words, board, count, sequence.address)), torch.get_num_threads(), 0)
    return board[_HAS_STOPPED]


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
        code.call_library("sched_yield")  # on an overloaded machine, the awaited thread may need this very CPU


@kernel
def _serve(code: Code) -> None:
    board, _ = code.array(LONG)
    _help(code, board, code.integer(), _SPINS * _IDLE_ROUNDS)


@kernel
def _member(code: Code) -> None:
    """What each of OpenMP's threads runs. Its first arguments are those of `_sequence`."""
    arguments = code.remaining_words()
    code.array(LONG)
    board, _ = code.array(LONG)
    threads = code.integer()
    sequence = code.integer()
    part = code.call_library("omp_get_thread_num").to(LONG)
    with code.when(part.equals(0)):
        board[_HAS_STOPPED] = code.call(sequence, arguments, part, part).differs(0)
        board.store_atomic(_IS_BUSY, 0)
    with code.when(part < threads):
        _help(code, board, part, 0)


def _help(code: Code, board: Array, part: Value, idle_spins: int) -> None:
    spins = Variable(code.constant(0))
    with code.repeat(lambda: (spins.value < idle_spins) | board.load_atomic(_IS_BUSY).differs(0)):
        with code.when(board.load_atomic(_FIRST_OFFER + part * _LINE).differs(0)), code.when(_claim(board, part)):
            _run_part(code, Array.at(board[_CALL], LONG), part, board[_PARTS])
            board.update_atomic(_DONE, "add", 1)
            spins.value = code.constant(0)
        _wait(code, spins)
