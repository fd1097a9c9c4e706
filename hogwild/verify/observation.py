"""Watches one real forward and backward pass, to learn whether running it again would leave a trace."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hogwild.data import batches
from hogwild.model.fingerprint import Fingerprint, has_values
from hogwild.runtime import internals, randomness
from hogwild.runtime.serialization import reachable
from hogwild.runtime.serialization.reachable import Node
from hogwild.verify.calls import CallWatch
from hogwild.verify.refusal import Refusal
from hogwild.worker.context import LearnerContext
from hogwild.worker.gradients import Gradients
from hogwild.worker.task import Task

_MOST_OBJECTS = 100_000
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
        fingerprint = Fingerprint(self.nodes, lambda tensor: tensor not in changing)
        writes = {buffer: internals.write_count(buffer) for buffer in buffers.values()}
        self._buffers = {buffer: buffer.clone() for buffer in buffers.values() if is_sole_writer}
        self._side_effect = _hidden_state(self.nodes)
        try:
            self._batch = batches.deep_copy(batch)  # a loss may change its batch
        except Exception:
            self._side_effect = "a batch cannot be copied"
        self.calls = CallWatch({id(node.value) for node in self.nodes})
        context.was_asked = False
        loaded = randomness.get_state()
        with self.calls.active():
            self.gradients = compute(batch)
        self.uses_worker = context.was_asked
        self.draws = randomness.drawn_from(loaded, randomness.get_state())
        self.written = {
            name: buffer
            for name, buffer in buffers.items()
            if internals.write_count(buffer) != writes[buffer] or self._has_changed(buffer)
        }
        """The buffers that the step has changed."""
        changed = fingerprint.changed()
        self._side_effect = f"a step changes `{changed}`" if changed else self._side_effect or self.calls.side_effect()
        self.nodes += self.calls.nodes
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
        if self.calls.needs_python:
            raise Refusal(self.calls.needs_python, final=False)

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
