"""The private interfaces of torch that are needed to see kernels and to call them. Only speed-ups and probes use it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would otherwise import its compiler for the first kernel, which takes two seconds."""
        return False


def storage_id(tensor: Tensor) -> int:
    """Unlike an address, it also tells empty storages apart."""
    return tensor.untyped_storage()._cdata


def is_plain_kernel(kernel: Any) -> bool:
    """Not a higher-order operator, such as `torch.cond`."""
    return isinstance(kernel, torch._ops.OpOverload)


def written_arguments(kernel: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    if kernel.overloadpacket.__name__ == "native_batch_norm":  # its schema does not say that it updates the statistics
        return list(args[3:5]) if args[5] else []
    return [args[place] if place < len(args) else kwargs.get(name) for place, name in _written(kernel)]


def changes_first_argument(kernel: Any) -> bool:
    """And gives no other result."""
    return [place for place, _ in _written(kernel)] == [0] and kernel.overloadpacket.__name__.endswith("_")


def function_of(kernel: Any) -> Callable:
    return kernel._op


def tensor_method(kernel: Any) -> Callable | None:
    return getattr(torch._C.TensorBase, kernel.overloadpacket.__name__, None)


def python_binding(kernel: Any) -> Callable | None:
    name = kernel.overloadpacket.__name__
    return getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)


@functools.cache
def out_variant(kernel: Any) -> tuple[Callable, list[str]] | None:
    """The same kernel with given buffers for its results, and their names. Not one that only copies into them."""
    wanted = [(argument.name, str(argument.type)) for argument in kernel._schema.arguments]
    is_loss = any(name == "reduction" for name, _ in wanted) and len(kernel._schema.returns) == 1
    if is_loss and "backward" not in kernel.overloadpacket.__name__:  # it uses `out` for the unreduced values first
        return None
    for overload in kernel.overloadpacket.overloads() if not kernel._schema.is_mutable else ():
        other = getattr(kernel.overloadpacket, overload)
        arguments = other._schema.arguments
        names = [argument.name for argument in arguments if argument.is_out]
        if names and torch.Tag.generated not in other.tags and len(names) == len(kernel._schema.returns):
            if wanted == [(argument.name, str(argument.type)) for argument in arguments if not argument.is_out]:
                return other._op, names
    return None


def kernels_only() -> AbstractContextManager:
    """Inside it a call goes straight to its kernel, past autograd and autocast."""
    return torch._C._ExcludeDispatchKeyGuard(_skipped_keys())


@functools.cache
def _skipped_keys() -> Any:
    keys = torch._C.DispatchKey
    skipped = torch._C.DispatchKeySet(keys.ADInplaceOrView)
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutocastCPU):
        skipped = skipped.add(key)
    return skipped


@functools.cache
def _written(kernel: Any) -> list[tuple[int, str]]:
    arguments = enumerate(kernel._schema.arguments)
    return [(place, own.name) for place, own in arguments if own.alias_info and own.alias_info.is_write]


@functools.cache
def name_out_of_place(kernel: Any) -> str:
    """With its overload, as in "add.Tensor", which `add_` has too."""
    name = kernel.overloadpacket.__name__
    return f"{name.removesuffix('_')}.{kernel._overloadname}"


def all_arguments(kernel: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """In the order of its schema, with the defaults."""
    return [*args, *(kwargs.get(name, default) for name, default in _defaults(kernel)[len(args) :])]


@functools.cache
def _defaults(kernel: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in kernel._schema.arguments]
