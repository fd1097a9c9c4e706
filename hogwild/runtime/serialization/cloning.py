"""Copies of a model inside this process, and of the functions that close over it."""

import io
import types
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, UntypedStorage, nn

from hogwild.runtime.serialization.reducers import ModelPickler, Unpickler

Model = TypeVar("Model", bound=nn.Module)


class _Cloner(ModelPickler):
    """Unlike `copy.deepcopy`, it copies closures, and accepts computed tensors and locks."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.copy_memory = False
        self.parts: dict[int, Any] = {}
        self.kept: set[int] = set()

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.kept:
            return self.attach(obj)
        if isinstance(obj, UntypedStorage | Tensor | nn.Module):
            self.parts[id(obj)] = obj
        if isinstance(obj, UntypedStorage):
            return self.attach(obj.clone() if self.copy_memory else obj)
        if isinstance(obj, np.ndarray):
            return self.attach(obj.copy() if self.copy_memory and obj.flags.writeable else obj)
        if isinstance(
            obj, type | types.ModuleType | types.CodeType
        ):  # loading a class by value would rewrite the original
            return self.attach(obj)
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented or type(obj) in self.dispatch_table or isinstance(obj, types.FunctionType):
            return reduced
        try:
            return obj.__reduce_ex__(5)
        except Exception:  # a lock or an open file: the copy uses the same one
            return self.attach(obj)


def _parts(obj: Any) -> dict[int, Any]:
    cloner = _Cloner()
    cloner.dump(obj)
    return cloner.parts


def storages_of(obj: Any) -> list[UntypedStorage]:
    """The memory of every tensor that can be reached from an object, each piece once."""
    return [part for part in _parts(obj).values() if isinstance(part, UntypedStorage)]


def pieces_of(obj: Any) -> list[Tensor | nn.Module]:
    """Every tensor and module that can be reached from an object."""
    return [part for part in _parts(obj).values() if not isinstance(part, UntypedStorage)]


def refers_to(obj: Any, model: nn.Module) -> bool:
    """Whether an object holds the model, a layer of it or one of its tensors."""
    return not _parts(obj).keys().isdisjoint(map(id, [*model.modules(), *model.parameters(), *model.buffers()]))


def clone(model: Model, companions: Sequence[Any] = ()) -> tuple[Model, list[Any]]:
    """A model with its own memory, and copies of `companions` that hold it in place of the original.

    Other tensors and arrays in the companions keep their memory.
    """
    cloner = _Cloner()
    cloner.copy_memory = True
    cloner.dump(model)
    cloner.copy_memory = False
    cloner.dump(list(companions))
    unpickler = Unpickler(cloner.file.getvalue(), cloner.attachments.__getitem__)
    return unpickler.load(), unpickler.load()


def ids_in(models: Sequence[nn.Module]) -> set[int]:
    return {id(part) for model in models for part in [*model.modules(), *model.parameters(), *model.buffers()]}


def copy_around(kept: set[int], companions: Sequence[Any]) -> list[Any]:
    """Copies of `companions` that hold the very same objects where their ids are in `kept`."""
    cloner = _Cloner()
    cloner.kept = kept
    cloner.dump(list(companions))
    return Unpickler(cloner.file.getvalue(), cloner.attachments.__getitem__).load()
