"""Writes a Python value down as tensors and plain values, which a checkpoint can hold and another process can apply.

A plain value or a tensor stands for itself. Anything else is a tuple whose first entry is its kind.
"""

import collections
import enum
import hmac
import pickle
import sys
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from hogwild.checkpoint import private
from hogwild.runtime import internals, memory, randomness
from hogwild.runtime.internals import has_values
from hogwild.runtime.serialization import usercode

Encoded: TypeAlias = Any
KEEP = ("keep",)
"""The receiver keeps what it has: a function, a lock, or a part of the model."""
_PLAIN_TYPES = (type(None), bool, int, float, str, bytes)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "Counter": collections.Counter, "OrderedDict": collections.OrderedDict}
_DEEPEST = 100


@dataclass(frozen=True)
class Pickled:
    """A library's object. A file holds it with the user's signature, since unpickling can run any code."""

    content: bytes
    kind: str


@dataclass(frozen=True)
class Unchanged:
    """A part that is as it was before training. A file leaves it out."""

    encoded: Encoded


class Lost:
    """In place of a library's object from another user's file. A step that only overwrites it does not notice."""

    def __init__(self, stored: Encoded, name: str) -> None:
        self.__stored__ = stored
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Python and torch ask any object for such names
            raise AttributeError(name)
        return self()

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(
            f"`{self.__name__}` held a {self.__stored__[1]}, which a checkpoint gives back only to the user who saved "
            "it, since it could run any code. Save it through get_extra_state(), or start from the weights alone."
        )

    __bool__ = __getitem__ = __len__ = __iter__ = __call__


class Encoder:
    def __init__(self, known: Container[int], kept: Container[int]) -> None:
        """Both hold ids: of the objects that the receiver has too, and of those that it must not be sent."""
        self._known = known
        self._kept = kept
        self._path: list[int] = []

    def encode(self, value: Any) -> Encoded:
        if type(value) in _PLAIN_TYPES:
            return value
        if id(value) in self._kept or id(value) in self._path or len(self._path) > _DEEPEST:
            return KEEP
        self._path.append(id(value))
        try:
            return self._encode_object(value)
        finally:
            self._path.pop()

    def _encode_object(self, value: Any) -> Encoded:
        if isinstance(value, enum.Enum):
            return "enum", _name_of(type(value)), value.name
        if isinstance(value, Lost):
            return value.__stored__
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return "scalar", value.dtype.str, value.item()
        if isinstance(value, np.str_):
            return str(value)
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        if isinstance(value, Tensor):
            copy = value.detach().to("cpu", copy=True)
            return ("in place", copy) if id(value) in self._known else copy
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.isnative:
            return "array", torch.from_numpy(value.copy())
        if isinstance(value, dict):
            items = [(self.encode(key), self.encode(item)) for key, item in value.items()]
            return "mapping", type(value).__name__, items
        if isinstance(value, collections.deque):
            return "deque", value.maxlen, [self.encode(item) for item in value]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "named tuple", _name_of(type(value)), [self.encode(item) for item in value]
        if type(value) in _SEQUENCES.values():
            return "sequence", type(value).__name__, [self.encode(item) for item in value]
        if isinstance(value, randomness.Generator) or (callable(value) and not isinstance(value, nn.Module)):
            if id(value) in self._known and not usercode.is_users_class(type(value)):
                return KEEP
        if hasattr(value, "__dict__") and (id(value) in self._known or usercode.is_users_class(type(value))):
            return "object", _name_of(type(value)), {key: self.encode(item) for key, item in vars(value).items()}
        try:
            return Pickled(pickle.dumps(value), type(value).__name__)
        except Exception:
            return KEEP


def decode(encoded: Encoded, old: Any, overwrite_shared: bool = False) -> Any:
    """The value. Where it can, it changes `old` in place, so that all who hold that object see the change.

    A tensor in shared memory is up to date already. Writing it would undo what the workers have done since.
    """
    if isinstance(encoded, Unchanged):
        return decode(encoded.encoded, old, overwrite_shared)
    if isinstance(encoded, Pickled):
        return pickle.loads(encoded.content)
    if isinstance(encoded, Tensor):
        return encoded.to(old.device if isinstance(old, Tensor) else "cpu", copy=True)
    if not isinstance(encoded, tuple):
        return encoded
    kind = encoded[0]
    if kind == "in place":
        return _decode_tensor(encoded[1], old, overwrite_shared)
    if kind == "scalar":
        return np.dtype(encoded[1]).type(encoded[2])
    if kind == "signed":
        return _decode_signed(encoded)
    if kind == "array":
        return _decode_array(encoded[1].numpy(), old)
    if kind == "mapping":
        return _decode_mapping(encoded[1], encoded[2], old, overwrite_shared)
    if kind in ("sequence", "deque", "named tuple"):
        olds = list(old) if isinstance(old, list | tuple | collections.deque) else []
        olds += [None] * (len(encoded[2]) - len(olds))
        items = [decode(item, before, overwrite_shared) for item, before in zip(encoded[2], olds, strict=False)]
        return _rebuild_sequence(kind, encoded[1], items, old)
    if kind == "object":
        return _decode_instance(encoded[1], encoded[2], old, overwrite_shared)
    if kind == "enum":
        members = _class_named(encoded[1], old)
        return getattr(members, encoded[2], old)
    return old


def storable(encoded: Encoded, name: str = "") -> Encoded:
    """For a checkpoint. Each key of a dict on the way names what lies under it."""
    if isinstance(encoded, Pickled):
        signed = (encoded.content, private.signature(encoded.content))
        return (
            "signed",
            encoded.kind,
            name,
            *(torch.tensor(np.frombuffer(part, np.uint8), device="cpu") for part in signed),
        )
    if isinstance(encoded, Unchanged):
        return KEEP
    if type(encoded) is dict:
        return {key: storable(item, key if "." in str(key) else name) for key, item in encoded.items()}
    if type(encoded) in (list, tuple):
        return type(encoded)([storable(item, name) for item in encoded])
    return encoded


def sendable(encoded: Encoded) -> Encoded:
    """For another node, which unpickles nothing."""
    if isinstance(encoded, Pickled | Unchanged):
        return KEEP
    if type(encoded) is dict:
        return {key: sendable(item) for key, item in encoded.items()}
    if type(encoded) in (list, tuple):
        return type(encoded)(map(sendable, encoded))
    return encoded


def is_kept(encoded: Encoded) -> bool:
    return isinstance(encoded, Unchanged) or (type(encoded) is tuple and encoded[0] == KEEP[0])


def parts_in(encoded: Encoded) -> list[tuple[Any, Encoded]]:
    """The key and encoding of each entry of a dict, list, tuple or object."""
    kind = encoded[0] if type(encoded) is tuple else None
    if kind == "mapping":
        return [(decode(key, None), item) for key, item in encoded[2]]
    if kind == "object":
        return list(encoded[2].items())
    return list(enumerate(encoded[2])) if kind in ("sequence", "named tuple") else []


def with_parts(encoded: Encoded, parts: list[Encoded]) -> Encoded:
    """In the order of `parts_in`."""
    if not parts:
        return encoded
    kind, detail, old = encoded
    if kind == "mapping":
        return kind, detail, [(key, part) for (key, _), part in zip(old, parts, strict=True)]
    return kind, detail, dict(zip(old, parts, strict=True)) if kind == "object" else parts


def _decode_signed(encoded: Encoded) -> Any:
    content, signature = (part.numpy().tobytes() for part in encoded[3:])
    if signature and hmac.compare_digest(signature, private.signature(content)):
        return pickle.loads(content)
    return Lost(encoded, f"model.{str(encoded[2]).removeprefix('.')}")


def _decode_tensor(values: Tensor, old: Any, overwrite_shared: bool) -> Tensor:
    if not (has_values(old) and old.shape == values.shape and old.dtype == values.dtype):
        return decode(values, old)
    if overwrite_shared or not (old.is_cpu and memory.is_shared(old.untyped_storage())):
        if not torch.equal(old.cpu(), values):  # a constant one may lie in memory that cannot be written
            old.detach().copy_(values)
    return old


def _decode_array(values: np.ndarray, old: Any) -> np.ndarray:
    if isinstance(old, np.ndarray) and old.shape == values.shape and old.dtype == values.dtype and old.flags.writeable:
        old[...] = values
        return old
    return values.copy()


def _decode_mapping(kind: str, items: list, old: Any, overwrite_shared: bool) -> dict:
    mapping = old if isinstance(old, dict) else _MAPPINGS.get(kind, dict)()
    entries = {}
    for encoded_key, item in items:
        key = decode(encoded_key, None)
        entries[key] = decode(item, dict.get(mapping, key), overwrite_shared)
    mapping.clear()
    for key, value in entries.items():
        mapping[key] = value
    return mapping


def _rebuild_sequence(kind: str, detail: Any, items: list, old: Any) -> Any:
    if kind == "named tuple":
        named = _class_named(detail, old)
        return named(*items) if named and issubclass(named, tuple) else tuple(items)
    rebuilt = collections.deque(items, detail) if kind == "deque" else _SEQUENCES[detail](items)
    if type(old) is not type(rebuilt) or isinstance(old, tuple | frozenset):
        return rebuilt
    old.clear()
    if isinstance(old, set):
        old.update(rebuilt)
    else:
        old.extend(rebuilt)
    return old


def _decode_instance(name: tuple, attributes: dict[str, Encoded], old: Any, overwrite_shared: bool) -> Any:
    kind = _class_named(name, old)
    if kind is None:
        return old
    instance = old if type(old) is kind else object.__new__(kind)
    for key, item in attributes.items():
        vars(instance)[key] = decode(item, vars(instance).get(key), overwrite_shared)
    return instance


def _name_of(kind: type) -> tuple[str, str, str | None]:
    return kind.__module__, kind.__qualname__, internals.class_id(kind)


def _class_named(name: tuple, old: Any) -> type | None:
    """That of `old`, or one of the user's own. A file must not choose among the classes of libraries."""
    module, qualified_name, ticket = name
    if type(old).__name__ == qualified_name.rpartition(".")[2]:
        return type(old)
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, part, None)
    if isinstance(found, type) and usercode.is_users_class(found):
        return found
    try:
        return internals.class_by_id(ticket)
    except KeyError:
        return None
