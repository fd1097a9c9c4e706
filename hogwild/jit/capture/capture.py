"""The rehearsal that writes a graph."""

import copy
import functools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hogwild.jit.arguments import Arguments
from hogwild.jit.capture import effects, outcomes, stand_ins
from hogwild.jit.capture.functions import FunctionWatch
from hogwild.jit.capture.graph import Call, Operation, Variable, View
from hogwild.jit.capture.lookups import Lookups, lookups_in
from hogwild.jit.capture.numbers import Number, fixed, is_scalar, lifted
from hogwild.jit.capture.recorder import Recorder, Unwatched
from hogwild.jit.capture.rehearsal import Rehearsal
from hogwild.jit.capture.subject import Outcome, Subject
from hogwild.jit.check.sandbox import Start
from hogwild.jit.check.slots import Slot
from hogwild.jit.update.checked import update_of
from hogwild.jit.update.plain import is_torchs_or_known
from hogwild.runtime import dispatch, internals, nested, operations

Operand = View | Variable


class Capture(Rehearsal):
    def __init__(self, subject: Subject, arguments: Arguments, start: Start) -> None:
        super().__init__(subject, arguments, start)
        self.mode = self._recorder = Recorder(self.sandbox, self.causes)
        self.graph = self._recorder.graph
        self.graph.variables = len(arguments.leaves)
        self.ragged: frozenset[int] = frozenset()
        self.assigned: list[Slot] = []
        self.uses_arguments = False
        """Whether a replay needs the caller's own tensors, and not only their values."""
        self._uses_numbers = subject.traits.uses_numbers
        self._views: list[View] = []
        self._first_settings: dict[Slot, Any] = {}
        self._exported: dict[int, Variable] = {}

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._recorder.thread = None

    def modes(self) -> list[AbstractContextManager]:
        self._views = list(map(self._recorder.view_of, self.inputs))
        self._lookups = Lookups(self._recorder, self.inputs)
        self._functions = FunctionWatch(self._recorder, self.inputs, self._lookups, self._uses_numbers)
        return [self._recorder, self._functions, dispatch.during_backward(self._functions)]

    # Numbers.

    def number(self, index: int, value: Any) -> Any:
        variable = Variable(len(self.arguments.tensors) + index)
        return Number(value, variable, self._recorder) if self._uses_numbers else value

    def number_of(self, tensor: Tensor) -> Any:
        return self._recorder.item(tensor)

    def live(self, read: Callable[[], Any]) -> Any:
        number = Number(super().live(read), self._recorder.call(read, is_live=True, is_pure=True), self._recorder)
        return number if self._uses_numbers and type(number.value) in nested.NUMBER_TYPES else number.fixed()

    def setting(self, slot: Slot, value: Any) -> Any:
        self._first_settings[slot] = value
        whole = self._recorder.call(slot.get, is_pure=True)
        if not self._uses_numbers:
            self._recorder.expect(whole, copy.copy(value))
            return value
        if type(value) in nested.NUMBER_TYPES:
            return Number(value, whole, self._recorder)
        parts = [
            self._recorder.call(type(value).__getitem__, whole, index, is_pure=True) for index in range(len(value))
        ]
        return type(value)([Number(*pair, self._recorder) for pair in zip(value, parts, strict=True)])

    def convert(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and self._uses_numbers and not kwargs:
            value = args[0]
            if isinstance(value, Tensor) and value.numel() == 1:
                value = self._recorder.item(value)
            if type(value) is Number:
                return value.derived(kind, value)
        return kind(*args, **kwargs)

    def stand_in_for(self, slot: Slot, value: Any) -> Any:
        if stand_ins.is_from_math(value):
            return lifted(value)
        if stand_ins.generator_behind(value):
            return stand_ins.in_this_thread(functools.partial(self._draw, value), value)
        if isinstance(value, stand_ins.PYTHON_GENERATORS):
            return stand_ins.Proxy(value, lambda name: functools.partial(self._draw, getattr(value, name)))
        return None

    def _draw(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        operands = [argument.variable if type(argument) is Number else fixed(argument) for argument in args]
        values = [argument.value if type(argument) is Number else fixed(argument) for argument in args]
        draw = functools.partial(method, **fixed(kwargs))
        with Unwatched():
            value = draw(*values)
        is_plain = all(is_scalar(part) or type(part) in (str, range) for part in nested.leaves([values, fixed(kwargs)]))
        if not (is_plain and (is_scalar(value) or type(value) is str)) or isinstance(
            method.__self__, random.SystemRandom
        ):
            self.causes.note(f"the step calls {method.__name__}() for more than one number", "draw with torch")
            return value
        can_fail = any(type(operand) is Variable for operand in operands)
        number = Number(
            value, self._recorder.call(draw, *operands, draws_from=method.__self__, can_fail=can_fail), self._recorder
        )
        return number if self._uses_numbers and type(value) in nested.NUMBER_TYPES else number.fixed()

    # Optimizers and schedulers.

    def on_update(self, optimizers: Sequence[Optimizer], apply: Callable | None, loss: Any) -> None:
        owned = [
            parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]
        ]
        with dispatch.without_function_modes():
            reached = [parameter for parameter in owned if parameter.grad is not None]
            reader, operands = self._read_gradients([(parameter, parameter.grad) for parameter in reached])
            labels = {parameter: effects.gradient_label(self.name_of(parameter), self.updates) for parameter in reached}
        is_foreign = apply is not None and not all(map(is_torchs_or_known, optimizers))
        update = effects.Update(optimizers, apply or update_of(optimizers[0]), reader, labels, is_foreign)
        self._add_opaque(update, _operand_of(loss), *operands)

    def on_scheduler(self, scheduler: LRScheduler, args: tuple) -> None:
        self._add_opaque(effects.SchedulerStep(scheduler), *map(_operand_of, args))

    def _add_opaque(self, effect: Callable, *operands: Any) -> None:
        """It sees the numbers that the function has assigned so far. The function sees the settings that it leaves."""
        for slot, placed in self.placed.items():
            if slot.get() is not placed and all(map(_is_plain, nested.leaves(slot.get()))) and slot.key != "grad":
                opening = nested.Opening((), {Number})
                assignment = effects.Assignment(slot, nested.flatten(slot.get(), [], [], opening))
                self.graph.steps.append(Call(assignment, tuple(map(_operand_of, opening.numbers))))
                if slot in self.settings:
                    self._first_settings[slot] = nested.substitute(slot.get(), Number, lambda number: number.value)
            elif slot.get() is not placed and slot in self.settings:
                self.causes.note(f"the step assigns a tensor to `{slot.name}`", "assign a number")
        self.graph.steps.append(Call(effect, operands, writes=set(self.graph.outside)))
        for slot in self.settings:
            self.place(slot, self.setting(slot, self._first_settings[slot]))

    def _read_gradients(self, pairs: Sequence[tuple[Tensor, Any]]) -> tuple[effects.GradientReader, list[Operand]]:
        parameters = []
        tables = {}
        dense: list[Tensor | Variable] = []
        sparse: list[Tensor | Variable] = []
        for parameter, gradient in pairs:
            lookups = lookups_in(gradient)
            if lookups is None and gradient.layout != torch.strided:
                self.causes.abort("the step uses a sparse gradient that is not from one of its own lookups")
            if lookups is None:
                parameters.append(parameter)
                dense.append(gradient.contiguous())
            else:
                tables[parameter] = [effects.LookupForm(one.padding, one.mode, len(one.outputs)) for one in lookups]
                sparse += [output for lookup in lookups for output in lookup.outputs]
        operands = [part if isinstance(part, Variable) else self._recorder.view_of(part) for part in (*dense, *sparse)]
        return effects.GradientReader(parameters, tables, all(isinstance(part, View) for part in operands)), operands

    # The end of the call.

    def on_outcome(self, outcome: Outcome) -> None:
        with dispatch.without_function_modes():
            self._export_gradients(outcome)
            with Unwatched():
                self._export(outcome)
                self._finish_graph()

    def _export_gradients(self, outcome: Outcome) -> None:
        if outcome.gradients:
            pairs = [(node.value, gradient) for node, gradient in outcome.gradients]
            reader, operands = self._read_gradients([pair for pair in pairs if pair[1] is not None])
            cleared = [tensor for tensor, gradient in pairs if gradient is None]
            labels = {tensor: effects.gradient_label(self.name_of(tensor), None) for tensor, _ in pairs}
            self.graph.steps.append(Call(effects.StoreGradients(reader, cleared, labels), tuple(operands)))

    def _export(self, outcome: Outcome) -> None:
        for index, (tensor, given, view) in enumerate(
            zip(self.inputs, self.arguments.tensors, self._views, strict=True)
        ):
            if self._recorder.view_of(tensor) != view:
                self.causes.note(
                    "the step changes the shape or memory of an argument in place", "assign a new tensor", False
                )
            is_written = dispatch.storage_id(tensor) in self.sandbox.changed_in_place
            if is_written and (tensor.stride() != given.stride() or not tensor.is_leaf):
                self.causes.note("the step changes a strided view that it was given", "clone it first", False)
            gradient = tensor.grad if tensor.is_leaf else None
            if is_written or gradient is not None or tensor.requires_grad != (given.requires_grad and given.is_leaf):
                operands = (
                    Variable(index),
                    view if is_written else None,
                    None if gradient is None else self._recorder.view_of(gradient),
                )
                self.graph.steps.append(Call(effects.ChangeArgument(index, tensor.requires_grad), operands))
        flattened, tensors, numbers = outcomes.flatten(self, outcome)
        distinct = {id(tensor): tensor for tensor in tensors}
        sharing = Counter(self._recorder.view_of(tensor).buffer for tensor in distinct.values())
        exported = {key: self._copy_out(tensor, sharing) for key, tensor in distinct.items()}
        first_container = len(self.arguments.tensors) + len(self.arguments.numbers)
        containers = [Variable(first_container + index) for index, _, _ in outcome.items]
        self.assigned = list(outcome.slots)
        finish = effects.Finish(flattened, self.assigned, list(outcome.items), [call for call, _ in outcome.calls])
        operands_out = [*(exported[id(tensor)] for tensor in tensors), *map(_operand_of, numbers), *containers]
        self.graph.result = self._recorder.call(finish, *operands_out)

    def _copy_out(self, tensor: Tensor, sharing: Counter[int]) -> Variable:
        """A tensor for the caller. It shares memory with whatever the eager call's would."""
        view = self._recorder.view_of(tensor)
        call = functools.partial(self._recorder.call, is_pure=True)
        if view.buffer in self.graph.outside:
            return call(Tensor.detach, view)
        for index, given in enumerate(self._views):
            if view.buffer == given.buffer and (
                tensor is self.inputs[index] or given.strides == self.arguments.tensors[index].stride()
            ):
                self.uses_arguments = True
                return (
                    Variable(index)
                    if tensor is self.inputs[index]
                    else call(_part_of, Variable(index), view.offset, view.shape, view.strides)
                )
        if sharing[view.buffer] == 1:
            return call(Tensor.clone, view)
        if view.buffer not in self._exported:
            size = self.graph.sizes[view.buffer] // view.dtype.itemsize
            self._exported[view.buffer] = call(Tensor.clone, View(view.buffer, view.dtype, 0, (size,), (1,)))
        return call(_part_of, self._exported[view.buffer], view.offset, view.shape, view.strides)

    def _finish_graph(self) -> None:
        graph = self.graph
        graph.drop_unused(graph.outside)
        used = {buffer for step in graph.steps for buffer in step.reads}
        used |= {buffer for step in graph.steps if isinstance(step, Operation) for buffer in step.writes}
        graph.inputs = [view if view.buffer in used else None for view in self._views]
        graph.names = {view.buffer: f"input{index}" for index, view in enumerate(self._views)}
        unread = {index for index, view in enumerate(graph.inputs) if view is None} - self._functions.touched
        self.ragged = frozenset(unread if self._lookups.ragged else ())
        self.uses_arguments |= bool(self._lookups.ragged)
        if not self.subject.traits.ragged <= self.ragged:
            self.causes.note(
                "the step uses the number of ids in its bags, which changes from batch to batch", "", False
            )
        self._name_outside(used)
        self._refuse_reads_after_foreign_code()
        is_random = any(isinstance(step, Operation) and operations.is_random(step.kernel) for step in graph.steps)
        if self.watch.sets_generator and (is_random or self.draws.has_moved()):
            self.causes.note("the step sets the state of torch's generator", "seed it outside the step", False)

    def _name_outside(self, used: set[int]) -> None:
        """Each tensor from outside must be guarded, or else be an input."""
        known = {
            dispatch.storage_id(node.value): node for node in self.reads.tensors if internals.has_values(node.value)
        }
        earlier = [saved for saved in self.saved_tensors if internals.has_values(saved.gradient)]
        gradients = {dispatch.storage_id(saved.gradient): saved.node for saved in earlier if saved.gradient is not None}
        for buffer, storage in self.graph.outside.items():
            if storage._cdata in known:
                self.graph.names[buffer] = self.reads.reached[id(known[storage._cdata].value)].name
            elif buffer in used and storage._cdata in gradients:
                node = gradients[storage._cdata]
                self.learn_dynamic(Slot(node.value, "grad", node))
            elif buffer in used and buffer not in self._recorder.constants:
                self.causes.note("the step reads a tensor that cannot be watched", "pass it as an argument", False)

    def _refuse_reads_after_foreign_code(self) -> None:
        is_after = False
        for step in self.graph.steps:
            if (
                is_after
                and isinstance(step, Operation)
                and not (step.reads | step.writes).isdisjoint(self.graph.outside)
            ):
                self.causes.note(
                    "the step goes on after an optimizer that is not torch's own", "end the step there", False
                )
            is_after |= (
                isinstance(step, Call) and isinstance(step.function, effects.Update) and step.function.is_foreign
            )


def _operand_of(value: Any) -> Any:
    return value.variable if type(value) is Number else value


def _is_plain(value: Any) -> bool:
    return is_scalar(value) or type(value) in nested.PLAIN_TYPES


def _part_of(tensor: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)
