"""Keeps the user's own modules the same in a child as they are in the caller."""

import functools
import os
import site
import sys
import sysconfig
import types
import warnings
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
    return isinstance(path, str) and not path.startswith(_library_folders()) and not path.startswith("<frozen")


@functools.lru_cache(maxsize=4096)
def cannot_be_imported(module: types.ModuleType) -> bool:
    """True for a module that was generated, or loaded from a path, which a child would not find under its name."""
    path = vars(module).get("__file__")
    if module.__name__ == "__main__" or not (path is None or is_users_file(path)):
        return False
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
    modules = [each for each in [*named_globals(function).values(), *cells] if is_users_module(each)]
    found = []
    for module in modules:
        for name in functions.all_names(function.__code__):
            if name in vars(module) and not name.startswith("__"):
                found.append((module, name))
                if is_users_module(value := vars(module)[name]) and value not in modules:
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
    pending, seen = [function], {function}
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


def warn_of_salted_hash(code: types.CodeType) -> None:
    """Each interpreter hashes text its own way, so hashed features would mean something else in a worker."""
    salted = os.environ.get("PYTHONHASHSEED", "random") == "random"
    if salted and "hash" in code.co_names and code.co_name != "__hash__" and is_users_file(code.co_filename):
        warnings.warn(
            f"{code.co_qualname} calls hash(), whose result for text differs between this process and the "
            "workers. Use zlib.crc32, or set PYTHONHASHSEED before Python starts.",
            stacklevel=2,
        )
