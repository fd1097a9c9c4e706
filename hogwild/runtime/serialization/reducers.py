"""What every pickler here has in common: functions by value, and models with all that they carry."""

import io
import marshal
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hogwild.runtime import internals
from hogwild.runtime.serialization import usercode


class ModelPickler(cloudpickle.Pickler):
    """Subclasses decide what becomes of a storage. `attachments` travel beside the bytes."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.attachments: list[Any] = []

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
        if type(obj) is types.FunctionType and (internals.goes_by_value(obj) or usercode.reads_global_tensors(obj)):
            return internals.reduce_by_value(self, obj)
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
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor.is_meta
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not special


def _reduce_tensor(tensor: Tensor) -> Any:
    if not is_plain_tensor(tensor):
        return NotImplemented
    view = (tensor.untyped_storage(), tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    arguments = (*view, tensor.requires_grad, isinstance(tensor, nn.Parameter))
    before, after = internals.tensor_hooks(tensor)
    if not tensor.is_leaf:
        before = [_refuse_stale_graph]
    if not (before or after or vars(tensor)):
        return _build_tensor, arguments
    return _build_tensor, arguments, (vars(tensor), before, after), None, None, _restore_extras


def _build_tensor(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    is_parameter: bool,
) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _restore_extras(tensor: Tensor, extras: tuple[dict, Sequence[Callable], Sequence[Callable]]) -> None:
    attributes, before, after = extras
    vars(tensor).update(attributes)
    if tensor.requires_grad:
        for hook in before:
            tensor.register_hook(hook)
        for hook in after:
            tensor.register_post_accumulate_grad_hook(hook)


def _refuse_stale_graph(gradient: Tensor) -> None:
    raise RuntimeError(
        f"a gradient reached a tensor of shape {tuple(gradient.shape)} that was computed from parameters "
        "before the workers started, and its graph cannot follow it here. Compute it in forward(), or detach it."
    )
