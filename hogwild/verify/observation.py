"""Watches one real forward and backward pass, to learn whether running it again would leave a trace."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor

from hogwild.data import batches
from hogwild.jit.check.side_effects import CallWatch, is_trusted
from hogwild.jit.check.slots import Slot
from hogwild.jit.check.snapshot import Snapshot
from hogwild.jit.refusal import Refusal, users_line
from hogwild.jit.update.gradients import Gradients
from hogwild.runtime import internals, randomness
from hogwild.runtime.internals import has_values
from hogwild.runtime.serialization import functions, reachable
from hogwild.runtime.serialization.reachable import Node
from hogwild.worker.context import LearnerContext
from hogwild.worker.task import Task

_MOST_OBJECTS = 100_000
_LONGEST = 10_000
_UNWATCHED_CALLABLES = ("cython_function_or_method", "_FuncPtr")


class Observation:
    """Building it leaves the eager gradient in `.grad`. The step can be finished from there, or be undone."""

    def __init__(
        self,
        task: Task,
        context: LearnerContext,
        is_sole_writer: bool,
        load: Callable[[], Any],
        compute: Callable[[Any], Gradients | None],
    ) -> None:
        """`load` gives the batch, and `compute` its eager gradient."""
        self._context = context
        self._is_sole_writer = is_sole_writer
        self._random = randomness.get_state()
        self._logged_before = len(context.pending)
        batch = load()
        self.nodes = nodes_of(task)
        buffers = {name: buffer for name, buffer in task.model.named_buffers() if has_values(buffer)}
        # A buffer is meant to change, and other workers change the parameters.
        changing = {*buffers.values()} if is_sole_writer else {*buffers.values(), *task.model.parameters()}
        self._before = Snapshot(self.nodes, lambda tensor: tensor not in changing)
        writes = {buffer: internals.write_count(buffer) for buffer in buffers.values()}
        self._buffers = {buffer: buffer.clone() for buffer in buffers.values() if is_sole_writer}
        self._side_effect = _hidden_state(self.nodes)
        try:
            self._batch = batches.deep_copy(batch)  # a loss may change its batch
        except Exception:
            self._side_effect = "a batch cannot be copied"
        self.globals: list[Slot] = []
        """Those that the code which ran has named."""
        self._known = {id(node.value) for node in self.nodes}
        self._needs_python: str | None = None
        self._outside_call: str | None = None
        watch = CallWatch(self._note_code, self._note_call)
        context.was_asked = False
        loaded = randomness.get_state()
        is_profiled = sys.getprofile() is not None
        with nullcontext() if is_profiled else watch.active():
            self.gradients = compute(batch)
        if is_profiled:
            self._outside_call = "a profiler is running, so the step cannot be watched"
        if watch.reads_values:
            self._needs_python = "the step needs a tensor's values in Python"
        self.uses_worker = context.was_asked
        self.draws = randomness.drawn_from(loaded, randomness.get_state())
        self.written = {
            name: buffer
            for name, buffer in buffers.items()
            if internals.write_count(buffer) != writes[buffer] or self._has_changed(buffer)
        }
        """The buffers that the step has changed."""
        changed = self._before.changed()
        self._side_effect = f"a step changes `{changed}`" if changed else self._side_effect or self._outside_call
        self.leaves = [node.value for node in self.nodes if isinstance(node.value, Tensor) and node.value.requires_grad]

    @property
    def has_loss(self) -> bool:
        return self.gradients is not None

    def batch(self) -> Any:
        """A copy of the batch as it was."""
        return batches.deep_copy(self._batch)

    def refuse_side_effects(self) -> None:
        if self._side_effect:
            raise Refusal(self._side_effect, final=False)

    def refuse_what_needs_python(self) -> None:
        """For a speed-up that does not run the user's code for each step."""
        self.refuse_side_effects()
        for library in self.draws:
            if library != "torch":
                raise Refusal(f"a step draws numbers from {library}")
        if self._needs_python:
            raise Refusal(self._needs_python, final=False)

    def undo(self) -> bool:
        """Put back the buffers and generators, unless that would erase what other workers wrote meanwhile."""
        if not self._is_sole_writer:
            return False
        with torch.no_grad():
            for buffer in self.written.values():
                buffer.copy_(self._buffers[buffer])
        randomness.set_state(self._random)
        del self._context.pending[self._logged_before :]
        return True

    def _note_code(self, frame: FrameType) -> bool:
        if is_trusted(frame.f_globals.get("__name__")):
            return False
        code = frame.f_code
        slots = [Slot(frame.f_globals, name) for name in functions.global_names(code)]
        for slot in slots:  # it grows, by what is read as `module.name`
            module = slot.get()
            if type(module) is ModuleType and not is_trusted(module.__name__):
                if not any(known.holder is vars(module) for known in slots):
                    slots += [Slot(vars(module), name) for name in code.co_names if name in vars(module)]
        self.globals += slots
        for slot in slots:
            self._before.add_slot(slot)
        roots = {slot.name: slot.get() for slot in slots}
        for node in reachable.walk(roots, _LONGEST, skip=lambda value: id(value) in self._known):
            self._known.add(id(node.value))
            self.nodes.append(node)
            self._before.add(node)
        return False

    def _note_call(self, what: str, has_effect: bool) -> None:
        if has_effect:
            self._outside_call = self._outside_call or what + users_line(sys._getframe())
        else:
            self._needs_python = what + users_line(sys._getframe())

    def _has_changed(self, buffer: Tensor) -> bool:
        """BatchNorm's kernel changes its statistics without counting that as a write."""
        return buffer in self._buffers and not torch.equal(buffer, self._buffers[buffer])


def nodes_of(task: Task) -> list[Node]:
    """All that a step can reach from its arguments."""
    roots = {"model": task.model, "loss": task.loss, "the hooks for all modules": internals.module_hooks()}
    return list(itertools.islice(reachable.walk(roots), _MOST_OBJECTS))


def _hidden_state(nodes: list[Node]) -> str | None:
    if len(nodes) == _MOST_OBJECTS:
        return f"the model and loss hold over {_MOST_OBJECTS:,} objects, which are too many to check"
    for node in nodes:
        if isinstance(node.value, Iterator):
            return f"`{node.name}` is an iterator, whose position cannot be checked"
        is_numpys = str(getattr(node.value, "__module__", "")).startswith("numpy") if callable(node.value) else True
        if type(node.value).__name__ in _UNWATCHED_CALLABLES and not is_numpys:
            return f"`{node.name}` is native code, whose effects cannot be seen"
    return None
