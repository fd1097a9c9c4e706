"""What a deferred call returns."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hogwild.batching.calls import Call, Row, gather, kind_of
from hogwild.batching.surroundings import under
from hogwild.runtime import internals

_NO_DATA = torch.empty(0, device="meta")  # code that bypasses __torch_function__ then fails, and reads nothing wrong


class Placeholder(Tensor):
    __slots__ = ("row_", "value_")
    row_: Row
    value_: Tensor | None

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        joins = function is torch.stack and len(args) == 1 and not kwargs
        if joins and len(set(map(kind_of, rows := _all_ready(args[0])))) == 1:
            return gather(rows)
        return function(*_values(args), **_values(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return value_of(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return copy.deepcopy(value_of(self), memo)


def placeholder_for(call: Call, place: int) -> Placeholder:
    placeholder: Any = internals.new_subclass_tensor(Placeholder, _NO_DATA)
    placeholder.row_, placeholder.value_ = (call, place), None
    return placeholder


def value_of(placeholder: Placeholder) -> Tensor:
    if isinstance(row := _ready(placeholder), Tensor):
        return row
    call, place = row
    output = call.outputs[place]
    with under(call.signature.modes):
        output.unbound = output.unbound or output.rows.unbind()
        # In memory of its own, since changing it in place must not touch the other calls' rows.
        placeholder.value_ = output.unbound[call.row].clone()
    return placeholder.value_


def _all_ready(items: Sequence[Tensor]) -> list[Tensor | Row]:
    if internals.in_custom_function():
        return list(map(_ready, items))
    return [
        each.row_ if type(each) is Placeholder and each.row_[0].outputs and each.value_ is None else _ready(each)
        for each in items
    ]


def _ready(item: Tensor) -> Tensor | Row:
    if type(item) is not Placeholder:
        return item
    call, place = item.row_
    if not call.outputs and call.error is None:
        call.queue.run()
    if not call.outputs:
        raise call.error or RuntimeError("a batched call was interrupted.")
    if internals.in_custom_function() and call.outputs[place].rows.requires_grad:
        raise RuntimeError("an autograd Function cannot send a gradient back to a placeholder. Give it `x.clone()`.")
    return item.row_ if item.value_ is None else item.value_


def _values(given: Any) -> Any:
    if type(given) is Placeholder:
        return value_of(given)
    if isinstance(given, tuple | list) and not isinstance(given, torch.Size):
        return (list if isinstance(given, list) else tuple)(map(_values, given))
    if type(given) is slice:
        return slice(*_values((given.start, given.stop, given.step)))
    return {key: _values(each) for key, each in given.items()} if type(given) is dict else given
