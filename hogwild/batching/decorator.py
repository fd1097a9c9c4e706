"""`batched` itself, which notes a call and returns placeholders."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled, strided
from torch.compiler import is_compiling
from torch.nn import Module

from hogwild.batching.group import CallGroup
from hogwild.batching.placeholder import Placeholder, placeholder_for, row_of, value_of
from hogwild.batching.queue import local
from hogwild.batching.signature import Habits, Signature
from hogwild.batching.surroundings import Modes, Surroundings, current_modes, under
from hogwild.jit import seams
from hogwild.runtime import internals, randomness
from hogwild.runtime.functorch import any_autocast, counted_writes, in_functorch
from hogwild.runtime.nested import OBJECT, PLAIN_TYPES, TENSOR, Form, flatten, rebuild
from hogwild.runtime.operations import VmapCheck
from hogwild.runtime.serialization import reachable

P = ParamSpec("P")
R = TypeVar("R")
_MARK = "is_batched"
_MOST_RESULTS = 4096
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_habits: weakref.WeakKeyDictionary[Callable, Habits] = weakref.WeakKeyDictionary()


def batched(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function or method that is written for one item, such as a tree's cell.

    A call returns a placeholder, or a tuple of them, which can be passed to batched functions at no cost. Any other
    use runs all waiting calls, grouped by function, depth and shapes, and then behaves as the tensor.
    """
    if isinstance(function, type | Module) or not callable(function):
        raise TypeError(f"@batched marks a function or a method, such as `forward`, not {function!r:.60}.")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return defer(function, args, kwargs)

    setattr(call, _MARK, True)
    return call


def uses_batched(*holders: object) -> bool:
    nodes = reachable.walk({str(index): holder for index, holder in enumerate(holders)}, longest=300)
    return any(type(node.value) is dict and node.value.get(_MARK) is True for node in nodes)


def defer(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """It runs once for every node, so it is written for speed: few calls and few new objects."""
    if is_compiling() or local.queue.is_running_here or in_functorch() or seams.this_thread.rehearsal:
        return function(*args, **kwargs)
    queue = local.queue
    if any_autocast():
        _habits.setdefault(function, Habits()).warn(function, "vmap does not give the types that autocast asks for.")
        return function(*args, **kwargs)
    inputs: list[Any] = []
    key: list[Any] = [function, is_grad_enabled(), is_inference_mode_enabled()]
    for argument in args:
        kind = type(argument)
        if kind is Placeholder or kind is Tensor:
            inputs.append(argument)
            key.append(TENSOR)
        elif isinstance(argument, Module):
            key.append(id(argument))
        else:
            key.append(flatten(argument, inputs, []))
    if kwargs:
        key += flatten(kwargs, inputs, [])
    depth = 0
    writes: list[int | None] = []
    for tensor in inputs:
        if type(tensor) is Placeholder:
            source = tensor.group_
            if tensor.value_ is None and source.queue is queue:
                if source.depth >= depth and not source.outputs:
                    depth = source.depth + 1
                writes.append(None)
                continue
            tensor = inputs[len(writes)] = value_of(tensor)
        if tensor.layout is not strided:
            return function(*args, **kwargs)
        if tensor.is_inference():  # its changes are not counted
            inputs[len(writes)] = tensor.clone()
            writes.append(None)
        else:
            writes.append(counted_writes(tensor))
    whole_key = tuple(key)
    known = queue.signatures.get(whole_key)
    signature = known() if known else None
    if signature is None or not signature.surroundings.are_current():
        objects: list[Any] = []
        arguments = flatten((args, kwargs), [], objects)
        signature = _signature_of(function, arguments, inputs, objects, current_modes())
        if signature is None:
            return function(*args, **kwargs)
        queue.signatures[whole_key] = weakref.ref(signature)
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_TORCH) and frame.f_back:
        frame = frame.f_back
    group, call = queue.add(signature, depth, inputs, writes, frame.f_code, frame.f_lineno)
    if signature.result is TENSOR:
        return placeholder_for(group, call, 0)
    return _placeholders_for(group, call)


def _placeholders_for(group: CallGroup, call: int) -> Any:
    placeholders = [placeholder_for(group, call, index) for index in range(group.signature.outputs)]
    return rebuild(group.signature.result, iter(placeholders), iter(()))


def _signature_of(function: Callable, arguments: Form, inputs: list, objects: list, modes: Modes) -> Signature | None:
    """None if the call must run at once."""
    habits = _habits.setdefault(function, Habits())
    if habits.runs_at_once or any(
        isinstance(argument, np.ndarray | set | bytearray | dict | list) for argument in objects
    ):
        return None  # a change to such an argument could not be seen
    surroundings = Surroundings(function, objects)  # it runs the placeholders that the function holds
    key = _outline(arguments), surroundings.settings
    if key not in habits.results:
        if len(habits.results) > _MOST_RESULTS:
            habits.results.clear()
        habits.results[key] = _try_out(function, habits, arguments, inputs, objects, surroundings)
    result, outputs = habits.results[key]
    return (
        None
        if habits.runs_at_once
        else Signature(function, habits, arguments, objects, modes, surroundings, result, outputs)
    )


def _try_out(
    function: Callable, habits: Habits, arguments: Form, inputs: list, objects: list, surroundings: Surroundings
) -> tuple[Form, int]:
    """The form of its result, from a call that leaves no trace. So a seeded run repeats, wherever it is resumed."""
    buffers = [
        (tensor, tensor.clone())
        for tensor in surroundings.tensors
        if not tensor.requires_grad and tensor.nbytes < 1 << 20
    ]
    before = randomness.get_state()
    outputs = list[Tensor]()
    others = list[Any]()
    local.queue.is_running_here = True
    check = VmapCheck()
    try:
        with under((False, False)):
            copies = [_trial_value(tensor).clone() for tensor in inputs]
            args, kwargs = rebuild(arguments, iter(copies), iter(objects))
            with check:
                returned = function(*args, **kwargs)
            result = flatten(returned, outputs, others)
    finally:
        local.queue.is_running_here = False
        drawn = randomness.drawn_from(before, randomness.get_state())
        if drawn:
            randomness.set_state(before)
    if not surroundings.are_current() or any(map(internals.write_count, copies)):
        surroundings.undo_assignments()
        for buffer, old in (pair for pair in buffers if not torch.equal(*pair)):
            buffer.copy_(old)
        habits.give_up(function, "it changes an argument, a buffer or an attribute.")
    elif set(drawn) - {"torch"}:
        habits.give_up(function, "it draws from NumPy or `random`.")
    elif others or not outputs or _holds_numbers(result):
        habits.give_up(function, "it returns something else than tensors.")
    elif check.unknown:
        habits.give_up(function, f"it needs {check.unknown}, of which it is not known that vmap keeps its meaning.")
    return result, len(outputs)


def _outline(form: Any) -> Form:
    """Without the ids and the floats, which do not decide what kind of result a function gives."""
    if form is TENSOR or (form[0] in PLAIN_TYPES and form[0] is not float):
        return form
    if form[0] is OBJECT or form[0] is float:
        return (form[-1],) if form[0] is OBJECT else (float,)
    return form[0], tuple((part[0], _outline(part[1])) if form[0] is dict else _outline(part) for part in form[1])


def _holds_numbers(form: Any) -> bool:
    if form is TENSOR or not isinstance(form[1], tuple):
        return form is not TENSOR and form[1] is not None
    return any(_holds_numbers(part[1] if form[0] is dict else part) for part in form[1])


def _trial_value(item: Tensor) -> Tensor:
    """Computed aside, so that the waiting calls are still grouped as they would have been."""

    def known(tensor: Tensor) -> Any:
        if type(tensor) is not Placeholder:
            return tensor
        group = tensor.group_
        call = tensor.call_
        if call in group.errors:
            raise group.errors[call]
        if group.outputs:
            return row_of(tensor)
        return group.trials[call][tensor.place_] if call in group.trials else None

    pending: list[Any] = [item]
    while pending:
        if known(pending[-1]) is not None:
            pending.pop()
            continue
        group = pending[-1].group_
        call = pending[-1].call_
        missing = [tensor for tensor in group.inputs_of(call) if known(tensor) is None]
        if missing:
            pending += missing
            continue
        with under((False, False)), group.signature.surroundings.restored():
            try:
                group.trials[call] = group.signature.apply(list(map(known, group.inputs_of(call))))
            except Exception as error:
                raise group.fail(call, error) from None
    return known(item)
