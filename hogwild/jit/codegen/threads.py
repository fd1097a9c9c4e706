"""Runs a list of generated kernels in one call from Python, with a team of helper threads for each thread that calls.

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

from hogwild.jit.codegen import sequences
from hogwild.jit.codegen.llvm.engine import Argument, Kernel
from hogwild.jit.codegen.llvm.values import LONG
from hogwild.jit.codegen.sequences import HAS_STOPPED, IS_BUSY, MOST_THREADS

_UNUSED_BOARD = sequences.new_board()
_IDLE_SECONDS = 1.0
_SHORTEST_TIME_SLICE = 0.002
_PATIENCE = 20
"""For this many times as long as OpenMP has waited, the helpers take its place."""
Bound = tuple[Kernel, Sequence[Argument], int, int]
"""With its arguments, its number of tasks, and the most threads that it is worth."""


class _Helper:
    def __init__(self, board: np.ndarray, index: int) -> None:
        self._serve = sequences.serve().bind(board, index)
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
        self.board = sequences.new_board()
        self.openmp_board = sequences.new_board()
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


def with_torchs_threads(call: Callable[[], object]) -> None:
    """Torch's kernels get as many as the generated ones, which in a worker is more than they have otherwise."""
    outer = torch.get_num_threads()
    count = _team.count or outer
    if count == outer:
        call()
        return
    torch.set_num_threads(count)
    try:
        call()
    finally:
        torch.set_num_threads(outer)


def in_sequence(calls: Sequence[Bound]) -> Callable[[], float]:
    """One call for all. It ends at the first kernel that returns other than 0, and then does so too."""
    parts = []
    for called, arguments, tasks, most_threads in calls:
        packed = called.words(arguments)
        parts.append(struct.pack("qqqq", called.address, len(packed) // LONG.itemsize, tasks, most_threads) + packed)
    words = np.frombuffer(b"".join(parts), LONG)
    most = min(MOST_THREADS, max(most_threads for *_, most_threads in calls))
    sequence = sequences.sequence()
    alone = sequence.bind(words, _UNUSED_BOARD, 1)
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
    team.board[IS_BUSY] = 1
    for helper in team.helpers[: count - 1]:
        helper.wake()
    try:
        return sequence(words, team.board, count)
    finally:
        team.board[IS_BUSY] = 0


def _with_openmp(sequence: Kernel, words: np.ndarray, count: int) -> float:
    assert _openmp
    board = _team.openmp_board
    member = sequences.member()
    board[IS_BUSY] = 1
    # With a team of another size than torch's, OpenMP would end threads and start them again.
    _openmp(member.address, member.words((words, board, count, sequence.address)), torch.get_num_threads(), 0)
    return board[HAS_STOPPED]
