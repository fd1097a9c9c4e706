"""Lets a replay that fails half way leave no trace, so that the eager call can take its place."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from hogwild.jit.capture.generators import GeneratorBackup
from hogwild.jit.capture.graph import Backup, Call, Effect, Graph, Operation, View
from hogwild.jit.refusal import Refusal
from hogwild.jit.replay.backups import take_back
from hogwild.jit.replay.memory import Memory
from hogwild.runtime import dispatch, memory, nested, operations

aten = torch.ops.aten
_SMALL_BYTES = 1 << 20
_CURE = "do the checks and lookups first"


@dataclass
class _Write:
    view: View
    before: View
    after: View | None


class UndoLog:
    """Building it adds steps to the graph, before each effect that something fallible follows.

    A counter tells how far a replay has come. It is odd from a step's backups until that step is done.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._entries: list[_Write | Backup] = []
        self._first_of_step: dict[int, int] = {}
        self._progress = View(graph.new_buffer(8), torch.int64, 0, (), ())
        self._steps: list[Operation | Call] = []
        self._budget = _SMALL_BYTES + 2 * sum(
            size for buffer, size in enumerate(graph.sizes) if buffer not in graph.outside
        )
        fallible = [index for index, step in enumerate(graph.steps) if step.can_fail]
        protected = graph.steps[: fallible[-1] + 1] if fallible else []
        generators = {id(generator): generator for step in protected for generator in _generators_of(step)}
        if generators:
            self._add(None, [GeneratorBackup(generators.values())])
        for step in protected:
            self._add(step, self._entries_for(step))
        if self._entries:
            graph.kept.add(self._progress.buffer)
            graph.steps = [self._mark(0), *self._steps, *graph.steps[len(protected) :]]

    def undo(self, buffers: Memory) -> None:
        progress = int(buffers.tensor(self._progress)) if self._entries else 0
        for index, entry in reversed(list(enumerate(self._entries[: (progress + 1) // 2]))):
            if isinstance(entry, _Write):
                is_done = progress % 2 == 0 or index < self._first_of_step[progress]
                after = buffers.tensor(entry.after) if entry.after and is_done else None
                take_back(buffers.tensor(entry.view), buffers.tensor(entry.before), after)
            else:
                entry.restore()

    def _entries_for(self, step: Operation | Call) -> list[_Write | Backup]:
        if isinstance(step, Call):
            if not isinstance(step.function, Effect):
                return []
            backup = step.function.backup()
            if backup is None:
                raise Refusal(f"the step could fail after an update that cannot be taken back ({_CURE})")
            return [backup]
        changed = dispatch.written_arguments(step.kernel, step.args, step.kwargs, View)
        return [self._write(view) for view in changed if view.buffer in self._graph.outside]

    def _write(self, view: View) -> _Write:
        self._budget -= math.prod(view.shape) * view.dtype.itemsize
        if self._budget < 0:
            raise Refusal(f"the step could fail after it has changed `{self._graph.names[view.buffer]}` ({_CURE})")
        is_shared = memory.is_shared(self._graph.outside[view.buffer])
        return _Write(view, self._room_for(view), self._room_for(view) if is_shared else None)

    def _room_for(self, view: View) -> View:
        buffer = self._graph.new_buffer(math.prod(view.shape) * view.dtype.itemsize)
        self._graph.kept.add(buffer)
        strides = tuple(math.prod(view.shape[dim + 1 :]) for dim in range(len(view.shape)))
        return View(buffer, view.dtype, 0, view.shape, strides)

    def _add(self, step: Operation | Call | None, entries: list[_Write | Backup]) -> None:
        after: list[Operation | Call] = []
        for entry in entries:
            if isinstance(entry, _Write):
                self._steps.append(_copy(entry.before, entry.view))
                after += [_copy(entry.after, entry.view)] if entry.after else []
            else:
                self._steps.append(Call(_Bookkeeping(entry.save), ()))
                after += [Call(_Bookkeeping(entry.note_result), ())] if step else []
        self._entries += entries
        if entries:
            self._first_of_step[2 * len(self._entries) - 1] = len(self._entries) - len(entries)
            self._steps.append(self._mark(2 * len(self._entries) - 1))
        self._steps += [step] if step else []
        if after:
            self._steps += [*after, self._mark(2 * len(self._entries))]

    def _mark(self, progress: int) -> Operation:
        view = self._progress
        return Operation.of(aten.fill_.Scalar, (view, progress), {}, [view], {view.buffer})


class _Bookkeeping(Effect):
    """A trial has nothing to take back."""

    is_internal = True

    def __init__(self, function: Any) -> None:
        self._function = function
        self.__name__ = function.__name__

    def __call__(self) -> None:  # type: ignore[override]
        self._function()


def _copy(target: View, source: View) -> Operation:
    return Operation.of(aten.clone.default, (source,), {}, [target], set())


def _generators_of(step: Operation | Call) -> list[Any]:
    if isinstance(step, Call):
        return [] if step.draws_from is None else [step.draws_from]
    if not operations.is_random(step.kernel):
        return []
    return nested.instances((step.args, step.kwargs), torch.Generator) or [torch.default_generator]
