"""Pickles a function by value: its code, the globals that it names, and the very cells that it closes over."""

import dis
import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

CachedFunction = type(functools.cache(len))
_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    names = [
        instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in _GLOBAL_OPERATIONS
    ]
    return tuple(dict.fromkeys(names + [name for inner in _nested(code) for name in global_names(inner)]))


@functools.lru_cache(maxsize=4096)
def all_names(code: CodeType) -> tuple[str, ...]:
    """Those of attributes too."""
    return tuple(dict.fromkeys([*code.co_names, *(name for inner in _nested(code) for name in all_names(inner))]))


def is_importable(function: Any) -> bool:
    """Whether another process finds this very function under its name."""
    module = getattr(function, "__module__", None)
    if not isinstance(module, str) or module == "__main__":
        return False
    by_value = cloudpickle.list_registry_pickle_by_value()
    if any(module == name or module.startswith(f"{name}.") for name in by_value):
        return False
    found: object = sys.modules.get(module)
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is function


def reduce_function(function: FunctionType, namespaces: dict[int, dict]) -> tuple:
    """Functions of one module share its namespace again, through `namespaces`, which lasts for one pickle."""
    code = function.__code__
    function_globals = function.__globals__
    basics = {
        name: function_globals[name]
        for name in ("__package__", "__name__", "__path__", "__file__")
        if name in function_globals
    }
    named = {name: function_globals[name] for name in global_names(code) if name in function_globals}
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    with suppress(NameError):  # since Python 3.14 annotations are evaluated only now
        attributes["__annotations__"] = function.__annotations__
    holders = [*named.values(), *(content for cell in function.__closure__ or () for content in cell_contents(cell))]
    submodules = [
        name for holder in holders if type(holder) is ModuleType for name in _submodules(holder, all_names(code))
    ]
    arguments = code, namespaces.setdefault(id(function_globals), basics), function.__closure__
    # What may lead back to this function goes into the state, which is set once the function exists.
    return new_function, arguments, (named, attributes, vars(function), submodules), None, None, fill_function


def reduce_cell(cell: CellType) -> tuple:
    return new_cell, (), cell_contents(cell) or None, None, None, fill_cell


def reduce_cached(function: Any) -> tuple:
    """A function under `functools.cache` or `lru_cache`. It arrives with an empty cache."""
    return _new_cached, (function.__wrapped__, function.cache_parameters())


def cell_contents(cell: CellType) -> tuple:
    """Its value, or nothing if it has none yet."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def new_function(code: CodeType, namespace: dict, closure: tuple[CellType, ...] | None) -> FunctionType:
    namespace.setdefault("__builtins__", __builtins__)
    return FunctionType(code, namespace, None, None, closure)


def fill_function(function: FunctionType, state: tuple[dict, dict, dict, list[str]]) -> None:
    named, attributes, function_dict, submodules = state
    function.__globals__.update(named)
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(function_dict)
    for name in submodules:
        importlib.import_module(name)


def new_cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, contents: tuple) -> None:
    [cell.cell_contents] = contents


def _new_cached(function: Callable, parameters: dict) -> Callable:
    return functools.lru_cache(**parameters)(function)


def _nested(code: CodeType) -> list[CodeType]:
    return [const for const in code.co_consts if isinstance(const, CodeType)]


def _submodules(package: ModuleType, names: tuple[str, ...]) -> list[str]:
    """Those that code with these names may reach as `package.name`, and that an import must load first."""
    found = []
    for name in names if "__path__" in vars(package) else ():
        full_name = f"{package.__name__}.{name}"
        module = sys.modules.get(full_name)
        # An object such as `torch.classes` only poses as a module, and makes up any attribute that is asked for.
        if type(module) is ModuleType and module is not package and vars(module).get("__spec__"):
            found += [full_name, *(_submodules(module, names) if module.__name__ == full_name else [])]
    return found
