"""Keeps the user's own modules the same in a child as they are in the caller."""

import argparse
import functools
import os
import site
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from torch import Tensor, nn

from hogwild.runtime import internals

_LARGEST_SETTING = 10_000


@functools.cache
def _library_folders() -> tuple[str, ...]:
    package = os.path.dirname(os.path.dirname(__file__))
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), package]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_users_file(path: Any) -> bool:
    return isinstance(path, str) and not path.startswith(_library_folders()) and not path.startswith("<frozen")


@functools.lru_cache(maxsize=4096)
def cannot_be_imported(module: types.ModuleType) -> bool:
    """True for a module that was loaded from a path, which a child would not find under its name."""
    path = vars(module).get("__file__")
    if module.__name__ == "__main__" or not is_users_file(path):
        return False
    top_name = module.__name__.partition(".")[0]
    top = sys.modules.get(top_name)
    specs = (finder.find_spec(top_name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    found = next(filter(None, specs), None)
    return found is None or found.origin != getattr(top, "__file__", None)


def reads_global_tensors(function: types.FunctionType) -> bool:
    """Whether a user's function, or one that it calls, names a global tensor or module.

    A child that imported the function would compute with a fresh tensor of its own.
    """
    pending, seen = [function], {function}
    while pending:
        current = pending.pop()
        if is_users_file(current.__code__.co_filename):
            for value in map(current.__globals__.get, internals.global_names(current.__code__)):
                if isinstance(value, Tensor | nn.Module):
                    return True
                if type(value) is types.FunctionType and value not in seen:
                    seen.add(value)
                    pending.append(value)
    return False


def warn_of_salted_hash(code: types.CodeType) -> None:
    """Each interpreter hashes text its own way, so hashed features would mean something else in a worker."""
    salted = os.environ.get("PYTHONHASHSEED", "random") == "random"
    if salted and "hash" in code.co_names and code.co_name != "__hash__" and is_users_file(code.co_filename):
        warnings.warn(
            f"{code.co_qualname} calls hash(), whose result for text differs between this process and the "
            "workers. Use zlib.crc32, or set PYTHONHASHSEED before Python starts.",
            stacklevel=2,
        )


@dataclass
class ModuleGlobals:
    """Settings in the user's modules. A child imports those afresh, and would miss `config.SCALE = 3`."""

    values: dict[str, dict[str, Any]]

    @classmethod
    def capture(cls, model: nn.Module | None = None, names: Iterable[str] | None = None) -> "ModuleGlobals":
        values = {}
        for name in list(sys.modules if names is None else names):
            module = sys.modules.get(name)
            if type(module) is not types.ModuleType or name in ("__main__", "__mp_main__"):
                continue
            if is_users_file(vars(module).get("__file__")) and not cannot_be_imported(module):
                values[name] = {
                    key: value
                    for key, value in vars(module).items()
                    if not key.startswith("__") and ((value is model and model is not None) or _is_setting(value))
                }
        return cls(values)

    def apply(self) -> None:
        """Only modules that the job has imported are touched."""
        for name in self.values.keys() & sys.modules.keys():
            namespace = vars(sys.modules[name])
            namespace.update(self.values[name])


def _is_setting(value: Any) -> bool:
    """Plain values and small containers of them."""
    pending, seen = [value], 0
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
