"""What the caller has changed in modules and classes that a child imports afresh."""

import abc
import argparse
import functools
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import torch
from torch import nn

from hogwild.runtime.serialization import functions, usercode
from hogwild.runtime.serialization.usercode import cannot_be_imported, is_users_file

_LARGEST_SETTING = 10_000
_OFTEN_PATCHED = (torch, nn, nn.functional, nn.init, torch.optim, torch.Tensor)
_DEFINITIONS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_WRAPPERS = (
    types.FunctionType,
    functions.CachedFunction,
    functools.cached_property,
    property,
    staticmethod,
    classmethod,
)


@dataclass
class ModuleGlobals:
    """Settings in the user's modules. A child imports those afresh, and would miss `config.SCALE = 3`."""

    values: dict[str, dict[str, Any]]

    @classmethod
    def capture(cls, names: Iterable[str] | None = None) -> "ModuleGlobals":
        values = {}
        for name in list(sys.modules if names is None else names):
            module = sys.modules.get(name)
            if type(module) is not types.ModuleType or name in ("__main__", "__mp_main__"):
                continue
            if is_users_file(vars(module).get("__file__")) and not cannot_be_imported(module):
                values[name] = {
                    key: value for key, value in vars(module).items() if not key.startswith("__") and _is_setting(value)
                }
        return cls(values)

    def apply(self) -> None:
        """Only modules that the job has imported are touched."""
        for name in self.values.keys() & sys.modules.keys():
            namespace = vars(sys.modules[name])
            namespace.update(self.values[name])


def _is_setting(value: Any) -> bool:
    """Plain values and small containers of them."""
    pending = [value]
    seen = 0
    while pending:
        item = pending.pop()
        if type(item) in (argparse.Namespace, types.SimpleNamespace):
            item = vars(item)
        if type(item) in (dict, list, tuple, set, frozenset):
            seen += len(item)
            if seen > _LARGEST_SETTING:
                return False
            pending.extend([*item, *item.values()] if isinstance(item, dict) else item)
        elif type(item) not in (type(None), bool, int, float, str) and not isinstance(item, PurePath):
            return False
    return True


@dataclass
class NamedValues:
    """Registries, lazily filled globals, class attributes and monkeypatches that the job's code names."""

    values: list[tuple[types.ModuleType | type, str, Any]]
    names_hash: bool = False
    """Whether the user's part of that code may call `hash`."""

    @classmethod
    def capture(cls, code: Iterable[Any], code_in: Callable[[Any], Iterable[Any] | None]) -> "NamedValues":
        """`code` is the functions and classes that travel by name. `code_in(value)` gives those that a value holds.

        It gives None for a value that cannot travel, such as a lock. The child keeps the one that its import made.
        """
        values = []
        pending = [*code, *_OFTEN_PATCHED]
        seen = set()
        names_hash = False
        while pending:
            each = pending.pop()
            if id(each) in seen:
                continue
            seen.add(id(each))
            pending += _parts_of(each)
            names_hash |= usercode.names_hash(each)
            for owner, name in _names_in(each):
                value = vars(owner)[name]
                if (id(owner), name) in seen or isinstance(value, types.ModuleType) or type(value) is object:
                    continue  # a bare object is a sentinel, and only the child's own is identical to its other uses
                seen.add((id(owner), name))  # type: ignore[arg-type]
                more = code_in(value)
                if more is not None:
                    values.append((owner, name, value))
                    pending += more
        return cls(values, names_hash)

    def apply(self) -> None:
        for owner, name, value in self.values:
            old = vars(owner).get(name)
            if old is value:
                continue
            if type(old) is type(value) is dict:  # in place, for the closures that hold the imported one
                old.clear()
                old.update(value)
            elif type(old) is type(value) is list:
                old[:] = value
            else:
                setattr(owner, name, value)


def _parts_of(code: Any) -> list[Any]:
    """The functions and classes that come with this one when it is imported."""
    if isinstance(code, type):
        held = [*code.__bases__, *usercode.class_attributes(code).values()]
    elif isinstance(code, types.FunctionType):
        held = [content for cell in code.__closure__ or () for content in functions.cell_contents(cell)]
    else:
        held = []
    held += [getattr(code, name, None) for name in ("__wrapped__", "fget", "func") if isinstance(code, _WRAPPERS)]
    return [part for part in held if isinstance(part, (type, *_WRAPPERS))]


def _names_in(code: Any) -> list[tuple[Any, str]]:
    if isinstance(code, types.FunctionType):
        names = usercode.module_attributes(code)
        module = sys.modules.get(code.__globals__.get("__name__", ""))
        if module is not None and vars(module) is code.__globals__:
            names += [(module, name) for name in usercode.named_globals(code) if not name.startswith("__")]
        return [(owner, name) for owner, name in names if _is_imported(owner)]
    if not isinstance(code, type | types.ModuleType) or (isinstance(code, type) and not functions.is_importable(code)):
        return []
    plain_class = isinstance(code, type) and type(code) in (type, abc.ABCMeta) and not issubclass(code, tuple)
    class_attributes = usercode.class_attributes(code) if plain_class else {}  # type: ignore[arg-type]
    patched = [name for name, value in list(vars(code).items()) if _is_patch(code, value)]
    values = [name for name, value in class_attributes.items() if not isinstance(value, (*_DEFINITIONS, *_WRAPPERS))]
    return [(code, name) for name in patched + values]


def _is_imported(module: types.ModuleType) -> bool:
    return module.__name__ not in ("__main__", "__mp_main__") and not cannot_be_imported(module)


def _is_patch(owner: type | types.ModuleType, value: object) -> bool:
    """A user's function that stands in a module or class that was written elsewhere."""
    if type(value) is not types.FunctionType or not is_users_file(value.__code__.co_filename):
        return False
    home = owner.__module__ if isinstance(owner, type) else owner.__name__
    written_in = value.__globals__.get("__name__", "")
    return written_in != home and usercode.is_users_module(sys.modules.get(written_in))
