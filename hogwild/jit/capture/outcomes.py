"""Takes apart what a rehearsal has left behind, in the same way for a recording and for its reference."""

from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from hogwild.jit.capture.effects import Flattened
from hogwild.jit.capture.numbers import Number
from hogwild.jit.capture.rehearsal import Rehearsal
from hogwild.jit.capture.subject import Outcome
from hogwild.runtime import dispatch, nested


def flatten(rehearsal: Rehearsal, outcome: Outcome) -> tuple[Flattened, list[Tensor], list[Any]]:
    """Also returns its tensors and its numbers."""
    reached = rehearsal.reads.reached
    opening = nested.Opening(reached, {*nested.NUMBER_TYPES, Number})
    opening.may_hold_objects = True
    parts = [("the result", outcome.result), *((f"`{slot.name}`", value) for slot, value in outcome.slots.items())]
    parts += [(f"`{key}` of an argument", value) for (_, _, key), value in outcome.items.items()]
    parts += [("a logged value", values) for _, values in outcome.calls]
    flattened = Flattened([], [], [], [])
    tensors: list[Tensor] = []
    for label, value in parts:
        first_tensor = len(tensors)
        first_object = len(flattened.objects)
        flattened.forms.append(nested.flatten(value, tensors, flattened.objects, opening))
        flattened.tensor_labels += [label] * (len(tensors) - first_tensor)
        flattened.number_labels += [label] * (len(opening.numbers) - len(flattened.number_labels))
        if any(map(dispatch.can_run_backward, tensors[first_tensor:])):
            cure = "call backward() inside the step, or detach it"
            rehearsal.causes.note(f"{label} has a graph that could still be run backward", cure, with_line=False)
        for found in flattened.objects[first_object:]:
            if id(found) not in reached and not _is_lasting(found):
                what = f"{label} holds a new {type(found).__name__}, which a replay could not make"
                rehearsal.causes.note(what, "keep only tensors, numbers and plain objects", with_line=False)
    return flattened, tensors, opening.numbers


def _is_lasting(value: Any) -> bool:
    if type(value) is FunctionType:
        return "<locals>" not in value.__qualname__
    is_function = type(value) is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None)
    return is_function or isinstance(value, ModuleType)
