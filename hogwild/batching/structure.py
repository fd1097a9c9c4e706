"""Takes nested arguments and results apart, and puts them together again."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

TENSOR = "tensor"
OBJECT = "object"
PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
Form = str | tuple
"""TENSOR, or a type with a plain value or the forms of its parts, or OBJECT with an id."""


def flatten(value: Any, tensors: list, objects: list) -> Form:
    """Torch's pytree would cost more than the rest of a deferred call."""
    kind = type(value)
    if kind in PLAIN_TYPES:
        return kind, value
    if isinstance(value, Tensor):
        tensors.append(value)
        return TENSOR
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return kind, tuple([flatten(part, tensors, objects) for part in value])
    if kind is dict:
        return kind, tuple([(key, flatten(part, tensors, objects)) for key, part in value.items()])
    objects.append(value)
    return OBJECT, id(value), kind


def rebuild(form: Any, tensors: Iterator, objects: Iterator) -> Any:
    if form is TENSOR:
        return next(tensors)
    kind, parts = form[:2]
    if kind is OBJECT:
        return next(objects)
    if kind in PLAIN_TYPES:
        return parts
    if kind is dict:
        return {key: rebuild(part, tensors, objects) for key, part in parts}
    items = [rebuild(part, tensors, objects) for part in parts]
    return kind(items) if kind is tuple or kind is list else kind(*items)


def outline(form: Any) -> Form:
    """Without the ids and the floats, which do not decide what kind of result a function gives."""
    if form is TENSOR or (form[0] in PLAIN_TYPES and form[0] is not float):
        return form
    if form[0] is OBJECT or form[0] is float:
        return (form[-1],) if form[0] is OBJECT else (float,)
    return form[0], tuple((part[0], outline(part[1])) if form[0] is dict else outline(part) for part in form[1])
