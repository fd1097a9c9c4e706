"""The kernel for a loop. It moves the addresses among its body's arguments, and calls the body's kernels."""

import numpy as np

from hogwild.jit.codegen.calls import Address, KernelCall
from hogwild.jit.codegen.llvm.arrays import Variable
from hogwild.jit.codegen.llvm.code import Code
from hogwild.jit.codegen.llvm.engine import Kernel, kernel
from hogwild.jit.codegen.llvm.values import LONG
from hogwild.jit.codegen.statements import Loop

_MOST_WORDS = 4096
_KERNEL, _TASKS, _WORDS, _HEAD = range(4)
"""The words before each call's arguments."""
_STILL = 0, 0


def calls_of(loop: Loop, body: list[KernelCall]) -> list[KernelCall]:
    """Where threads gain more inside each call than across the tasks, the loop is written out."""
    words = [word for call in body for word in _words_of(call)]
    if len(words) > _MOST_WORDS or (loop.tasks == 1 and any(call.most_threads > 1 for call in body)):
        rounds = [(task, step) for task in range(loop.tasks) for step in range(loop.steps)]
        return [_moved(call, loop, task, step) for task, step in rounds for call in body]
    strides = [loop.strides.get(word.buffer, _STILL) if isinstance(word, Address) else _STILL for word in words]
    task_strides, step_strides = zip(*strides, strict=True)
    cycles = loop.tasks * loop.steps * sum(call.cycles for call in body)
    return [KernelCall(_repeat(), [loop.steps, len(words), *words, *task_strides, *step_strides], loop.tasks, cycles)]


def _words_of(call: KernelCall) -> list[Address | Kernel | float]:
    """With each float as the integer of its bits."""
    numbers = [0 if isinstance(part, Address | Kernel) else part for part in call.arguments]
    bits = np.frombuffer(call.kernel.words(numbers), LONG).tolist()
    words = [part if isinstance(part, Address) else word for part, word in zip(call.arguments, bits, strict=True)]
    return [call.kernel, call.tasks, len(words), *words]


def _moved(call: KernelCall, loop: Loop, task: int, step: int) -> KernelCall:
    arguments = list(call.arguments)
    for position, part in enumerate(arguments):
        if isinstance(part, Address):
            task_stride, step_stride = loop.strides.get(part.buffer, _STILL)
            arguments[position] = Address(part.buffer, part.offset + task * task_stride + step * step_stride)
    return call._replace(arguments=arguments)


@kernel
def _repeat(code: Code) -> None:
    steps = code.integer()
    length = code.integer()
    words = code.remaining_words()
    task_strides = words.offset(length)
    step_strides = task_strides.offset(length)
    moved = code.local_array(LONG, _MOST_WORDS)
    begin, end = code.tasks()
    for task in code.range(end, start=begin):
        for index in code.range(length):
            moved[index] = words[index] + task * task_strides[index]
        for _ in code.range(steps):
            position = Variable(code.constant(0))
            with code.repeat(lambda position=position: position.value < length):  # type: ignore[misc]
                call = moved.offset(position.value)
                code.call(call[_KERNEL], call.offset(_HEAD), code.constant(0), call[_TASKS])
                position.value += call[_WORDS] + _HEAD
            for span in code.spans(length, LONG):
                moved[span] += step_strides[span]
