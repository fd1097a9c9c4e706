"""What every pickler here has in common: functions by value, and models with all that they carry."""

import ast
import functools
import importlib
import io
import itertools
import marshal
import pickle
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader

from hogwild.runtime import cuda, internals, randomness
from hogwild.runtime.serialization import functions, usercode


class ModelPickler(cloudpickle.Pickler):
    """Subclasses decide what becomes of a storage. `attachments` travel beside the bytes."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.attachments: list[Any] = []
        self._namespaces: dict[int, dict] = {}

    def attach(self, value: Any) -> tuple:
        self.attachments.append(value)
        return attachment, (len(self.attachments) - 1,)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            return _reduce_tensor(obj)
        if isinstance(obj, torch.TypedStorage):
            return internals.typed, (internals.untyped(obj), obj.dtype)
        if isinstance(obj, types.CodeType):  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, types.FunctionType):
            if not _goes_by_value(obj):
                return NotImplemented
            home = sys.modules.get(obj.__module__)
            name = getattr(obj, "__name__", "")
            if getattr(home, name, None) is obj and not usercode.is_users_module(home):
                return getattr, (home, name)  # a library's generated function, such as `F.max_pool2d`
            if hasattr(obj, "registry") and obj.__code__.co_filename == functools.__file__:
                return _new_single_dispatch, (dict(obj.registry),)
            return functions.reduce_function(obj, self._namespaces)
        if isinstance(obj, randomness.Generator) and randomness.is_global_generator(
            obj
        ):  # as `from random import choice` holds
            return randomness.global_generator, (type(obj),)
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:  # such as `torch.backends.cudnn`
            return (importlib.import_module, (obj.__name__,)) if obj.__name__ in sys.modules else NotImplemented
        if type(obj) is types.CellType:
            return functions.reduce_cell(obj)
        if type(obj) is functions.CachedFunction and _goes_by_value(obj):
            return functions.reduce_cached(obj)
        if type(obj) is functools.cached_property:  # until Python 3.12 it holds a lock
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        if type(obj) is itertools.count and sys.version_info >= (3, 14):  # no longer picklable, but its repr is whole
            start_and_step = repr(obj).removeprefix("count(").removesuffix(")")
            return itertools.count, ast.literal_eval(f"({start_and_step},)")
        if isinstance(obj, weakref.WeakKeyDictionary | weakref.WeakValueDictionary):
            return type(obj), (dict(obj),)
        if isinstance(obj, DataLoader) and obj.persistent_workers:  # its processes stay with the original
            return object.__new__, (type(obj),), internals.state_without_iterator(obj)
        if isinstance(obj, torch.jit.ScriptModule):
            raise TypeError("a TorchScript module cannot be shared; pass the nn.Module that it was made from")
        if isinstance(obj, nn.Module) and parametrize.is_parametrized(obj):  # its __getstate__ only raises
            return object.__new__, (type(obj),), vars(obj)
        return super().reducer_override(obj)


class Unpickler(pickle.Unpickler):
    def __init__(self, content: Any, resolve: Callable[..., Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == "attachment":
            return self._resolve
        return super().find_class(module, name)


def attachment(*key: Any) -> Any:
    """Stands in a pickle for the `resolve` function of the `Unpickler` that reads it."""
    raise pickle.UnpicklingError("this pickle needs its attachments")


def is_plain_tensor(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and _is_strided(tensor)


def _is_strided(tensor: Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor.is_meta
    return tensor.layout == torch.strided and not special


def _goes_by_value(function: Any) -> bool:
    inner = function.__wrapped__ if type(function) is functions.CachedFunction else function
    reads_tensors = type(inner) is types.FunctionType and usercode.reads_global_tensors(inner)
    return reads_tensors or not functions.is_importable(function)


def _new_single_dispatch(registry: dict[type, Callable]) -> Callable:
    function = functools.singledispatch(registry[object])
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    return function


def _reduce_tensor(tensor: Tensor) -> Any:
    """Torch's own pickling drops hooks, and turns a subclass of `nn.Parameter` into a plain one."""
    if nn.parameter.is_lazy(tensor) or internals.is_wrapper_subclass(tensor):
        return NotImplemented
    with internals.without_subclass_code():
        if not _is_strided(tensor):
            return NotImplemented
        view = tensor.untyped_storage(), tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _with_extras(tensor, _build_tensor, (type(tensor), *view, tensor.requires_grad))


def reduce_by_handle(tensor: Tensor) -> tuple:
    """For a CUDA tensor. Torch's reduction shares its memory, but drops its hooks, attributes and subclass."""
    with internals.without_subclass_code():
        shared = cuda.handle_of(tensor.detach())
        return _with_extras(tensor, _build_from_handle, (type(tensor), *shared, tensor.requires_grad))


def _with_extras(tensor: Tensor, build: Callable, arguments: tuple) -> tuple:
    before, after = internals.tensor_hooks(tensor)
    if not tensor.is_leaf:
        before = OrderedDict({-1: _refuse_stale_graph})
    if not (before or after or vars(tensor)):
        return build, arguments
    return build, arguments, (vars(tensor), before, after), None, None, _restore_extras


def _build_from_handle(kind: type[Tensor], rebuild: Callable, arguments: tuple, requires_grad: bool) -> Tensor:
    return _as_kind(rebuild(*arguments), kind, requires_grad)


def _build_tensor(
    kind: type[Tensor],
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    return _as_kind(tensor, kind, requires_grad)


def _as_kind(tensor: Tensor, kind: type[Tensor], requires_grad: bool) -> Tensor:
    with internals.without_subclass_code():
        return (tensor if kind is Tensor else tensor.as_subclass(kind)).requires_grad_(requires_grad)


def _restore_extras(tensor: Tensor, extras: tuple[dict, dict | None, dict | None]) -> None:
    attributes, before, after = extras
    vars(tensor).update(attributes)
    with internals.without_subclass_code():
        if tensor.requires_grad:
            internals.set_tensor_hooks(tensor, before, after)


def _refuse_stale_graph(gradient: Tensor) -> None:
    raise RuntimeError(
        f"a gradient reached a tensor of shape {tuple(gradient.shape)} that was computed from parameters "
        "before the workers started, and its graph cannot follow it here. Compute it in forward(), or detach it."
    )
