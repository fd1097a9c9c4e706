"""The kernels that run a list of other kernels, and that share the large ones among threads.

The thread that calls offers parts on a board in memory. It takes back a part that no helper has claimed. So a helper
that is asleep, descheduled or lost in a fork delays nothing.
"""

import numpy as np

from hogwild.jit.codegen.llvm.arrays import Array, Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import kernel
from hogwild.jit.codegen.llvm.values import LONG, Value, at_most

MOST_THREADS = 64
_LINE = 16
"""Words between those that different threads write."""
IS_BUSY, _CALL, _PARTS, HAS_STOPPED = range(4)
_DONE = _LINE
_FIRST_OFFER = 2 * _LINE
_KERNEL, _WORDS, _TASKS, _MOST, _HEAD = range(5)
"""The words before a call's arguments."""
_SPINS = 32
_IDLE_ROUNDS = 200
"""Of that many spins and one yield. That is about as long as Python takes between two replays."""


def new_board() -> np.ndarray:
    return np.zeros(_FIRST_OFFER + MOST_THREADS * _LINE, LONG)


def _run_part(code: Code, call: Array, part: Value | int, parts: Value | int) -> Value:
    tasks = call[_TASKS]
    return code.call(call[_KERNEL], call.offset(_HEAD), tasks * part // parts, tasks * (part + 1) // parts)


def _claim(board: Array, part: Value) -> Value:
    return board.update_atomic(_FIRST_OFFER + part * _LINE, "xchg", 0).differs(0)


@kernel
def sequence(code: Code) -> None:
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
def serve(code: Code) -> None:
    board, _ = code.array(LONG)
    _help(code, board, code.integer(), _SPINS * _IDLE_ROUNDS)


@kernel
def member(code: Code) -> None:
    """What each of OpenMP's threads runs. Its first arguments are those of `sequence`."""
    arguments = code.remaining_words()
    code.array(LONG)
    board, _ = code.array(LONG)
    threads = code.integer()
    address = code.integer()
    part = code.call_library("omp_get_thread_num").to(LONG)
    with code.when(part.equals(0)):
        board[HAS_STOPPED] = code.call(address, arguments, part, part).differs(0)
        board.store_atomic(IS_BUSY, 0)
    with code.when(part < threads):
        _help(code, board, part, 0)


def _help(code: Code, board: Array, part: Value, idle_spins: int) -> None:
    spins = Variable(code.constant(0))
    with code.repeat(lambda: (spins.value < idle_spins) | board.load_atomic(IS_BUSY).differs(0)):
        with code.when(board.load_atomic(_FIRST_OFFER + part * _LINE).differs(0)), code.when(_claim(board, part)):
            _run_part(code, Array.at(board[_CALL], LONG), part, board[_PARTS])
            board.update_atomic(_DONE, "add", 1)
            spins.value = code.constant(0)
        _wait(code, spins)
