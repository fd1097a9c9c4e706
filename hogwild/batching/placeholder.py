"""What a deferred call returns."""

import copy
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hogwild.batching.surroundings import under
from hogwild.runtime import functorch

if TYPE_CHECKING:
    from hogwild.batching.group import CallGroup

_NO_DATA = torch.empty(0, device="meta")  # code that bypasses __torch_function__ then fails, and reads nothing wrong
_kind_of = attrgetter("shape", "dtype", "device")


class Output:
    """One output of the calls that ran together, with a row for each."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self.height = rows.shape[0]
        self.kind = rows.shape[1:], rows.dtype, rows.device
        self.unbound: tuple[Tensor, ...] = ()


class _SecondBackward:
    """Calls that ran together share one graph. Torch's own error for a freed graph would not name that cause."""

    def __init__(self) -> None:
        self._is_freed = False

    def __call__(self, gradient: Tensor) -> None:
        if self._is_freed:
            raise RuntimeError(
                "calls of a @batched function share one graph, which an earlier backward() has freed. "
                "Add the losses up and call backward() once, or pass retain_graph=True."
            )
        self._is_freed = not functorch.backward_keeps_graph()


class Placeholder(Tensor):
    __slots__ = ("group_", "call_", "place_", "value_")
    group_: "CallGroup"
    call_: int
    place_: int
    """Which of the call's outputs it stands for."""
    value_: Tensor | None

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is torch.stack and len(args) == 1 and not kwargs:
            items = _all_ready(args[0])
            kinds = kinds_of(items)
            if kinds.count(kinds[0]) == len(kinds):
                return gather(items)
        return function(*_values(args), **_values(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return value_of(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return copy.deepcopy(value_of(self), memo)

    def __del__(self) -> None:
        # It only leaves word, since it may run in any thread, and while the group does.
        self.group_.dropped.append(self.call_)


def placeholder_for(group: "CallGroup", call: int, index: int) -> Placeholder:
    placeholder: Any = functorch.new_subclass_tensor(Placeholder, _NO_DATA)
    placeholder.group_ = group
    placeholder.call_ = call
    placeholder.place_ = index
    placeholder.value_ = None
    return placeholder


def value_of(placeholder: Placeholder) -> Tensor:
    ready = _ready(placeholder)
    if ready is not placeholder:
        return ready
    group = placeholder.group_
    call = placeholder.call_
    output = group.outputs[placeholder.place_][call]
    with under(group.signature.modes):
        if not output.unbound:
            output.unbound = output.rows.unbind()
            if output.height > 1 and output.rows.requires_grad:
                output.rows.register_hook(_SecondBackward())
        # In memory of its own, since changing it in place must not touch the other calls' rows.
        placeholder.value_ = output.unbound[group.rows[call]].clone()
    return placeholder.value_


def row_of(item: Tensor) -> Tensor:
    """A placeholder's value as its call gave it, whatever was done to `value_` since."""
    if type(item) is not Placeholder:
        return item
    return item.group_.outputs[item.place_][item.call_].rows[item.group_.rows[item.call_]]


def gather(items: Sequence[Tensor]) -> Tensor:
    """As `torch.stack` of each item's `row_of`, by one `index_select` in place of a slice for each."""
    if Placeholder not in map(type, items):
        return torch.stack(list(items))
    starts: dict[Output, int] = {}
    parts = list[Tensor]()
    plain = list[Tensor]()
    indices = list[int]()
    height = 0
    for item in items:
        if type(item) is Placeholder:
            group = item.group_
            call = item.call_
            output = group.outputs[item.place_][call]
            if output not in starts:
                starts[output] = height
                parts.append(output.rows)
                height += output.height
            indices.append(starts[output] + group.rows[call])
        else:
            plain.append(item)
            indices.append(-len(plain))
    index = np.array(indices)
    if plain:
        parts.append(torch.stack(plain))
        index = np.where(index < 0, height - 1 - index, index)
    whole = parts[0] if len(parts) == 1 else torch.cat(parts)
    return whole.index_select(0, torch.from_numpy(index).to(whole.device))


def kinds_of(items: Sequence[Tensor]) -> list[tuple | None]:
    """Each item's shape, type and device, or None if its call has failed."""
    return [
        (output := item.group_.outputs[item.place_][item.call_]) and output.kind
        if type(item) is Placeholder
        else _kind_of(item)
        for item in items
    ]


def _all_ready(items: Sequence[Tensor]) -> list[Tensor]:
    if functorch.in_custom_function():
        return list(map(_ready, items))
    return [
        item
        if type(item) is Placeholder and item.value_ is None and item.group_.outputs and not item.group_.errors
        else _ready(item)
        for item in items
    ]


def _ready(item: Tensor) -> Tensor:
    if type(item) is not Placeholder:
        return item
    group = item.group_
    call = item.call_
    if not group.outputs and call not in group.errors:
        group.queue.run()
    if call in group.errors:
        raise group.errors[call]
    if functorch.in_custom_function() and group.outputs[item.place_][call].rows.requires_grad:
        raise RuntimeError("an autograd Function cannot send a gradient back to a placeholder. Give it `x.clone()`.")
    return item if item.value_ is None else item.value_


def _values(given: Any) -> Any:
    if type(given) is Placeholder:
        return value_of(given)
    if isinstance(given, tuple | list) and not isinstance(given, torch.Size):
        return (list if isinstance(given, list) else tuple)(map(_values, given))
    if type(given) is slice:
        return slice(*_values((given.start, given.stop, given.step)))
    return {key: _values(value) for key, value in given.items()} if type(given) is dict else given
