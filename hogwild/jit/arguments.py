"""What differs from call to call: the arguments, and those slots whose values a replay reads for itself."""

import hashlib
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.jit.check.slots import Slot
from hogwild.jit.refusal import Refusal
from hogwild.runtime import dispatch, internals, nested

_MOST_OBJECTS = 512
_MOST_KEYS = 1024
_NO_KEYWORDS = tuple, ()
_LAYOUT = operator.attrgetter("dtype", "shape", "is_cpu", "is_sparse")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


@dataclass(slots=True)
class Arguments:
    form: nested.Form
    """Of the positional ones, the named ones, and then the slots' values."""
    tensors: list[Tensor]
    numbers: list[Any]
    containers: list[Any]
    objects: list[Any]
    """Those that count by their identity, such as a model."""
    slots: list[Slot]
    given: int
    """How many of the tensors are arguments."""
    kind: tuple
    """Calls of one kind can share a recording."""

    @property
    def leaves(self) -> list[Any]:
        """The values of a graph's first variables."""
        return [*self.tensors, *self.numbers, *self.containers]


class Traits:
    """What rehearsals have shown of a function."""

    def __init__(self) -> None:
        self.dynamic: dict[Slot, None] = {}
        """The slots that it changes, or that change between its calls."""
        self.logs: set[Slot] = set()
        """Those that hold a list to which it at most appends."""
        self.growing: dict[int, Any] = {}
        """Lists whose length changes between its calls. It may be that it does not use them."""
        self.used: dict[int, Any] = {}
        """Long or growing containers that it does more with."""
        self.ragged: frozenset[int] = frozenset()
        """The tensors that may have any length."""
        self.uses_numbers = True
        """False if it fails on a `Number`."""
        self._kept: dict[int, Any] = {}
        self._ordinals: dict[int, tuple[Any, int]] = {}
        self._last_objects: dict[int, Any] = {}
        self._keys: dict[tuple, str] = {}

    def keep(self, value: Any) -> None:
        """From now on it is state, which is read where it lies, and not data."""
        self._kept[id(value)] = value

    def arguments_of(self, args: tuple, kwargs: dict[str, Any], is_new_call: bool = False) -> Arguments:
        tensors: list[Tensor] = []
        objects: list[Any] = []
        opening = nested.Opening(self._kept)
        positional = nested.flatten(args, tensors, objects, opening)
        named = nested.flatten(tuple(kwargs.items()), tensors, objects, opening) if kwargs else _NO_KEYWORDS
        form: tuple = positional, named
        given = len(tensors)
        slots = list(self.dynamic)
        if slots:
            form += tuple([nested.flatten(slot.get(), tensors, objects, opening) for slot in slots])
        try:
            layouts: list[tuple] = list(zip(map(_LAYOUT, tensors), map(Tensor.stride, tensors)))  # noqa: B905
        except RuntimeError:
            raise Refusal("an argument is a sparse or nested tensor") from None
        if (opening.opened or any(map(_REQUIRES_GRAD, tensors))) and self._keep_state(
            opening.opened, tensors, layouts, is_new_call
        ):
            return self.arguments_of(args, kwargs)
        for index in self.ragged:
            if index < given:
                layouts[index] = tensors[index].dtype, tensors[index].dim()
        numbers = opening.numbers
        of_numbers = numbers and (tuple(map(type, numbers)), self.uses_numbers or tuple(numbers))
        kind = form, tuple(layouts), of_numbers or None, settings()
        return Arguments(form, tensors, numbers, opening.opened, objects, slots, given, kind)

    def _keep_state(self, containers: list[Any], tensors: list[Tensor], layouts: list, is_new_call: bool) -> bool:
        """True if some of them are state and not data: an object that comes twice running, or a trained tensor.

        A plain list or dict that comes again may be a batch that is filled anew for each call.
        """
        lasting = [value for value in containers if type(value) not in (list, dict)]
        state = [value for value in lasting if id(value) in self._last_objects][:1] if is_new_call else []
        self._last_objects = {id(value): value for value in lasting}
        for index, tensor in enumerate(tensors):
            if tensor.requires_grad and tensor.is_leaf:
                layouts[index] += (True,)
                state += [tensor] * (tensor.grad is not None)
            elif tensor.requires_grad and dispatch.can_run_backward(tensor):
                raise Refusal("the step gets a tensor that is a part of a graph outside it (detach it)")
        for value in state:
            self.keep(value)
        return bool(state)

    def key_of(self, arguments: Arguments) -> str:
        """The same in any process, for the arguments alone. Its part before the space is for their form."""
        key = self._keys.get(arguments.kind)
        if key is None:
            if len(self._keys) == _MOST_KEYS:
                self._keys.clear()
            key = self._keys[arguments.kind] = self._new_key(arguments)
        return key

    def _new_key(self, arguments: Arguments) -> str:
        form, layouts = arguments.kind[:2]
        if not all(tensor.is_cpu for tensor in arguments.tensors):
            raise Refusal("an argument is not on the CPU")
        if not all(internals.has_values(tensor) and not tensor.is_conj() for tensor in arguments.tensors):
            raise Refusal("an argument is a sparse or nested tensor")
        objects = {id(value): value for value in arguments.objects}
        of_form = digest("", self._portable(form[:2], objects))
        return f"{of_form} {digest('', (layouts[: arguments.given], torch.is_grad_enabled()))}"

    def _portable(self, form: Any, objects: dict[int, Any]) -> Any:
        if type(form) is not tuple:
            return getattr(form, "__qualname__", form)
        if not form or form[0] is not nested.OBJECT:
            return tuple([self._portable(part, objects) for part in form])
        value = objects[form[1]]
        if id(value) not in self._ordinals:
            if isinstance(value, np.ndarray):
                raise Refusal("an argument is a NumPy array (make it a tensor before the call)")
            is_long = type(value) in (list, tuple, dict) and id(value) not in self._kept
            if is_long or len(self._ordinals) == _MOST_OBJECTS:
                raise Refusal(
                    f"an argument is a {type(value).__name__} that is more than some tensors and plain values"
                )
            self._ordinals[id(value)] = value, len(self._ordinals)
        return self._ordinals[id(value)][1]


def digest(key: str, outcome: object) -> str:
    return hashlib.blake2s(f"{key}{outcome!r}".encode(), digest_size=8).hexdigest()


def settings() -> tuple:
    """Those of torch's that decide which kernels a call runs."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.get_default_dtype(),
        torch.is_anomaly_enabled(),
        dispatch.function_modes(),
    )
