"""One recording of a function: when it holds, how it is checked, and how it is replayed."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hogwild.jit import seams
from hogwild.jit.arguments import Arguments, digest
from hogwild.jit.capture import effects
from hogwild.jit.capture.capture import Capture
from hogwild.jit.capture.generators import Draws
from hogwild.jit.capture.graph import Call, Effect, Miss
from hogwild.jit.capture.reference import Reference, flat
from hogwild.jit.check import comparison
from hogwild.jit.check.sandbox import Start
from hogwild.jit.check.slots import Slot
from hogwild.jit.codegen.plan import generate
from hogwild.jit.replay.calls import Call as BoundCall
from hogwild.jit.replay.memory import Layout, release_block
from hogwild.jit.replay.program import Program
from hogwild.jit.replay.undo import UndoLog
from hogwild.runtime import dispatch
from hogwild.runtime.serialization.reachable import Node

_GRADIENT = operator.attrgetter("grad")


class Failure(Exception):
    """A kernel has rejected this call's values, and nothing has changed. The eager call will say why."""


def keys_of(capture: Capture, root: str) -> list[str]:
    """That of its kind, and then one more for each decision that Python took."""
    return list(accumulate((outcome for outcome, _ in capture.graph.guards), digest, initial=root))


class Recording:
    def __init__(
        self, capture: Capture, keys: list[str], poll: Callable[[], object], allows_winograd: bool = True
    ) -> None:
        graph = capture.graph
        self.keys = keys
        self.lines = [line for _, line in graph.guards]
        self.outline = digest("", sorted({step.name for step in graph.steps}))
        """The same for recordings that differ only in their shapes, and in how often a loop runs."""
        self.needs_check = True
        self.checked_at = 0
        self.is_self_contained = not (capture.uses_arguments or capture.arguments.slots or capture.arguments.numbers)
        """Whether a replay needs nothing of a call but the values of its tensors."""
        self.assigns = bool(capture.assigned)
        self._subject = capture.subject
        self._assigned = capture.assigned
        self._objects = capture.arguments.objects  # so that no other takes their ids
        self._generators = capture.draws.generators
        self._guard = capture.reads.guard(capture.subject.traits.dynamic)
        self._logs = capture.logs
        leaves = [saved for saved in capture.saved_tensors if saved.node.value.is_leaf]
        self._leaves = [saved.node for saved in leaves if Slot(saved.node.value, "grad") not in capture.placed]
        self._leaves = [node for node in self._leaves if node.value.requires_grad or node.value.grad is not None]
        self._leaf_tensors = [node.value for node in self._leaves]
        self._gradient_types = list(map(type, map(_GRADIENT, self._leaf_tensors)))
        self._written = _written_outside(capture)
        self._undo = UndoLog(graph)
        self.plan = generate(graph, poll, allows_winograd)
        self._layout = Layout(self.plan)
        self._program: Program | None = None
        self._quiet_calls: list[BoundCall] = []
        self._note_what_changes(capture)

    @property
    def program(self) -> Program:
        if self._program is None:
            self._program = Program(self.plan, self._layout, self.plan.graph.outside)
            self._quiet_calls = [call for call in self._program.calls if call not in self._program.postponable]
        return self._program

    def changes(self) -> list[Slot | Node]:
        """What is no longer as it was when this was recorded."""
        changes = self._guard.changes()
        if list(map(type, map(_GRADIENT, self._leaf_tensors))) != self._gradient_types:
            changes += [Slot(node.value, "grad", node) for node in self._leaves]
        for slot, kind in self._logs:
            if type(slot.get()) is not kind:
                changes.append(slot)
        return changes

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        """False if an argument shares memory with something that the call changes, since a replay copies it first."""
        if not (self._changed_storages or self._changed_inputs):
            return True
        storages = list(map(dispatch.storage_id, tensors))
        for index in self._changed_inputs:
            if storages.count(storages[index]) > 1 or storages[index] in self._all_storages:
                return False
        return self._changed_storages.isdisjoint(storages)

    def replay(self, leaves: Sequence[Any]) -> Any:
        """Raises Miss or Failure if the eager call or another recording must take its place."""
        program = self.program
        program.load(leaves)
        result = self.run(program.calls)
        self.count_writes()
        return result

    def repeat(self) -> Any:
        """For a caller that has filled the program's inputs. Before any other code runs, it must call `settle`."""
        return self.run(self._quiet_calls)

    def settle(self) -> None:
        for call in self.program.postponable:
            call()
        self.count_writes()

    def count_writes(self) -> None:
        """Autograd cannot see a write through an address."""
        if self._changed_tensors:
            torch.autograd.graph.increment_version(self._changed_tensors)

    def run(self, calls: Sequence[BoundCall]) -> Any:
        program = self.program
        thread = seams.this_thread
        thread.is_replaying = True
        try:
            for call in calls:
                call()
        except Exception as error:
            if call in program.effects:
                raise
            self._undo.undo(program.memory)
            if isinstance(error, Miss):
                raise
            raise Failure from error
        finally:
            thread.is_replaying = False
        return program.values[self._result]

    def check(self, arguments: Arguments) -> None:
        """Raises Mismatch unless it does what the eager call does, or Miss or Failure if it is not for this call."""
        starts = [Start()]
        names = {storage._cdata: self._label(buffer) for buffer, storage in self.plan.graph.outside.items()}

        def eager(attempt: int, is_precise: bool = False) -> comparison.Effect:
            if attempt == len(starts):
                starts.append(Start(attempt, starts[0]))
            release_block()
            return Reference(self._subject, arguments, starts[attempt], self._assigned, is_precise).effect(names)

        if self.lines and self._program:  # find out cheaply whether this call goes another way
            self._trial(arguments, None)
        comparison.compare(
            eager, lambda attempt: self._trial(arguments, starts[attempt]), partial(eager, is_precise=True)
        )

    def _trial(self, arguments: Arguments, start: Start | None) -> comparison.Effect:
        """A replay on private copies, with its effects left out."""
        outside = self.plan.graph.outside
        first = {buffer: start.storage_for(storage) if start else storage for buffer, storage in outside.items()}
        private = {buffer: first[buffer].clone() for buffer in self._written}
        observed: dict[str, Any] = {}

        def instead(call: Call) -> Callable:
            effect = call.function
            if isinstance(effect, Effect):
                return lambda *values: observed.update(effect.observe(*values))
            return partial(start.live, effect) if start and call.is_live else effect

        draws = Draws()
        for generator, name in self._generators:
            draws.add(generator, name)
        program = Program(self.plan, self._layout, first | private, instead)
        try:
            program.load(arguments.leaves)
            for call in program.calls:
                call()
        except Miss:
            raise
        except Exception as error:
            raise Failure from error
        finally:
            observed |= draws.undo()
        found: comparison.Effect = {name: (None, value) for name, value in observed.items()}
        return found | {
            self._label(buffer): (None, flat(private[buffer], dtype)) for buffer, dtype in self._written.items()
        }

    def _label(self, buffer: int) -> str:
        names = self.plan.graph.names
        name = names.get(buffer, "")
        return f"`{name}`" + f" ({buffer})" * (list(names.values()).count(name) != 1) if buffer in self._written else ""

    def _note_what_changes(self, capture: Capture) -> None:
        graph = capture.graph
        assert graph.result
        self._result = graph.result.index
        functions = [step.function for step in graph.steps if isinstance(step, Call)]
        readers = [function.reader for function in functions if isinstance(function, effects.Update)]
        storages = {graph.outside[buffer]._cdata for buffer in self._written}
        storages |= {
            dispatch.storage_id(weight) for reader in readers for weight in (*reader.parameters, *reader.tables)
        }
        tensors = [saved.node.value for saved in capture.saved_tensors]
        self._changed_tensors = [tensor for tensor in tensors if dispatch.storage_id(tensor) in storages]
        self._changed_storages = storages
        self._all_storages = {storage._cdata for storage in graph.outside.values()}
        in_place = capture.sandbox.changed_in_place
        self._changed_inputs = [
            index for index, tensor in enumerate(capture.inputs) if dispatch.storage_id(tensor) in in_place
        ]


def _written_outside(capture: Capture) -> dict[int, torch.dtype]:
    written = capture.sandbox.written
    return {
        buffer: written[storage._cdata][2]
        for buffer, storage in capture.graph.outside.items()
        if storage._cdata in written
    }
