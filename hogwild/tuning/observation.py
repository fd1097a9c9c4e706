"""Watches one real forward and backward pass, to learn whether running it again would leave a trace."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from hogwild.data import batches
from hogwild.model.fingerprint import Fingerprint, has_values
from hogwild.runtime import randomness
from hogwild.runtime.serialization import reachable, usercode
from hogwild.tuning.chooser import Refusal
from hogwild.worker.step import EagerStep

_MOST_OBJECTS = 100_000
_OUTPUT_CALLS = frozenset({"print", "open", "write", "writelines", "send", "sendall", "put"})


class Observation:
    """Building it leaves the eager gradient in `.grad`. The step can be finished from there, or be undone."""

    def __init__(self, step: EagerStep, batch: Any) -> None:
        model, self._sole_writer = step.task.model, step.placement.is_sole_writer
        roots = {"model": model, "loss": step.task.loss}
        self.nodes = list(itertools.islice(reachable.walk(roots), _MOST_OBJECTS))
        buffers = {each for each in model.buffers() if has_values(each)}
        # A buffer is meant to change, and other workers change the parameters.
        changing = buffers if self._sole_writer else {*buffers, *model.parameters()}
        fingerprint = Fingerprint(self.nodes, lambda tensor: tensor not in changing)
        self._buffers = {each: each.clone() for each in buffers if self._sole_writer}
        self._random = randomness.get_state()
        self.leaves = [node.value for node in self.nodes if isinstance(node.value, Tensor) and node.value.requires_grad]
        self._side_effect = self._hidden_state()
        try:
            self._batch = batches.deep_copy(batch)  # a loss may change its batch
        except Exception:
            self._side_effect = "a batch cannot be copied"
        step.updater.clear()
        self._context, step.context.was_asked = step.context, False
        self._logged_before = len(step.context.pending)
        with self._watching_output():
            self.loss = EagerStep.backward(step, batch)
        self.uses_worker = step.context.was_asked
        self.draws = randomness.drawn_from(self._random, randomness.get_state())
        if name := fingerprint.changed():
            self._side_effect = f"a step changes `{name}`"

    def batch(self) -> Any:
        """A copy of the batch as it was."""
        return batches.deep_copy(self._batch)

    def refuse_side_effects(self) -> None:
        if self._side_effect:
            raise Refusal(self._side_effect, final=False)

    def undo(self) -> bool:
        """Put back the buffers and generators, unless that would erase what other workers wrote meanwhile."""
        if self._sole_writer:
            with torch.no_grad():
                for buffer, old in self._buffers.items():
                    if not torch.equal(buffer, old):  # a constant one may lie in memory that cannot be written
                        buffer.copy_(old)
            randomness.set_state(self._random)
            del self._context.pending[self._logged_before :]
        return self._sole_writer

    def _hidden_state(self) -> str | None:
        if len(self.nodes) == _MOST_OBJECTS:
            return f"the model and loss hold over {_MOST_OBJECTS:,} objects, which are too many to check"
        iterators = (node.name for node in self.nodes if isinstance(node.value, Iterator))
        return next((f"`{name}` is an iterator, whose position cannot be checked" for name in iterators), None)

    @contextmanager
    def _watching_output(self) -> Iterator[None]:
        def watch(frame: FrameType, event: str, function: Any) -> None:
            if event == "c_call" and function.__name__ in _OUTPUT_CALLS and not isinstance(function.__self__, Tensor):
                self._side_effect = f"a step calls {function.__name__}(){users_line(frame)}"

        if sys.getprofile() is not None:  # a profiler's own hook could not be put back
            yield
            return
        sys.setprofile(watch)
        try:
            yield
        finally:
            sys.setprofile(None)


def users_line(frame: FrameType | None) -> str:
    while frame and not usercode.is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return f" at {frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""
