"""Keeps the user's own modules the same in a child as they are in the caller."""

import functools
import os
import re
import site
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import hogwild
from hogwild.runtime.serialization import functions


@functools.cache
def _library_folders() -> tuple[str, ...]:
    package = os.path.dirname(hogwild.__file__)  # it lies outside site-packages when it is installed as editable
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), package]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_users_file(path: Any) -> bool:
    if not isinstance(path, str) or path.startswith(_library_folders()) or path.startswith("<frozen"):
        return False
    return not _is_installed(os.path.dirname(path), os.path.basename(path))


@functools.lru_cache(maxsize=16384)
def _is_installed(folder: str, name: str) -> bool:
    """Whether pip has put this file or folder there, or one above it, as with `pip install --target`."""
    parent, own_name = os.path.split(folder)
    return name in _installed_in(folder) or (bool(own_name) and _is_installed(parent, own_name))


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    names: set[str] = set()
    for record in Path(folder).glob("*.dist-info/RECORD") if folder in map(os.path.abspath, sys.path) else ():
        names.update(re.split("[/,]", line, maxsplit=1)[0] for line in record.read_text(errors="replace").splitlines())
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def cannot_be_imported(module: types.ModuleType) -> bool:
    """True for a module that was generated, or loaded from a path, which a child would not find under its name."""
    path = vars(module).get("__file__")
    if module.__name__ == "__main__" or not (path is None or is_users_file(path)):
        return False
    package = sys.modules.get(module.__name__.rpartition(".")[0])
    if path and package and not is_users_module(package):  # a library has generated it, in a temporary file
        return True
    top_name = module.__name__.partition(".")[0]
    top = sys.modules.get(top_name)
    specs = (finder.find_spec(top_name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    found = next(filter(None, specs), None)
    return found is None or (path is not None and found.origin != getattr(top, "__file__", None))


def is_users_module(module: object) -> bool:
    if type(module) is not types.ModuleType:
        return False
    return module.__name__ == "__main__" or is_users_file(vars(module).get("__file__")) or cannot_be_imported(module)


def is_users_class(cls: type) -> bool:
    return is_users_module(sys.modules.get(cls.__module__))


def named_globals(function: types.FunctionType) -> dict[str, Any]:
    """Of a user's function. A library's function keeps its globals to itself."""
    names = functions.global_names(function.__code__) if is_users_file(function.__code__.co_filename) else ()
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def module_attributes(function: types.FunctionType) -> list[tuple[types.ModuleType, str]]:
    """What it may read from the user's other modules, as in `config.SCALE`."""
    cells = [content for cell in function.__closure__ or () for content in functions.cell_contents(cell)]
    modules = [candidate for candidate in [*named_globals(function).values(), *cells] if is_users_module(candidate)]
    found = []
    for module in modules:
        for name in functions.all_names(function.__code__):
            if name in vars(module) and not name.startswith("__"):
                found.append((module, name))
                value = vars(module)[name]
                if is_users_module(value) and value not in modules:
                    modules.append(value)
    return found


def class_attributes(cls: type) -> dict[str, Any]:
    """The methods and values of a user's class, without those that Python itself puts there."""
    if not is_users_class(cls):
        return {}
    return {
        name: value
        for name, value in vars(cls).items()
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }


def reads_global_tensors(function: types.FunctionType) -> bool:
    """Whether a user's function, or one that it calls, names a global tensor or module.

    A child that imported the function would compute with a fresh tensor of its own.
    """
    pending = [function]
    seen = {function}
    while pending:
        current = pending.pop()
        if is_users_file(current.__code__.co_filename):
            for value in map(current.__globals__.get, functions.global_names(current.__code__)):
                if isinstance(value, Tensor | nn.Module):
                    return True
                if type(value) is types.FunctionType and value not in seen:
                    seen.add(value)
                    pending.append(value)
    return False


def names_hash(code: object) -> bool:
    if not isinstance(code, types.FunctionType) or code.__name__ == "__hash__":
        return False
    return "hash" in functions.global_names(code.__code__) and is_users_file(code.__code__.co_filename)
