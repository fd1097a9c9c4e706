"""The private interfaces of torch that are needed to see kernels and to call them. Only speed-ups and probes use it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hogwild.runtime import nested
from hogwild.runtime.internals import has_values

MODULE_OF_MODES = "torch._library.simple_registry"
"""Torch runs its code before each kernel that a mode sees."""


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would otherwise import its compiler for the first kernel, which takes two seconds."""
        return False


def storage_id(tensor: Tensor) -> int:
    """Unlike an address, it also tells empty storages apart."""
    return tensor.untyped_storage()._cdata


def key_of(tensor: Tensor) -> int:
    """The same for all views of one memory. A tensor with no single storage, such as a sparse one, has its own."""
    return storage_id(tensor) if has_values(tensor) else id(tensor)


def is_plain_kernel(kernel: Any) -> bool:
    """Not a higher-order operator, such as `torch.cond`."""
    return isinstance(kernel, torch._ops.OpOverload)


@dataclass(frozen=True, slots=True)
class Schema:
    """What a kernel's declaration says. Asking torch each time would take longer than a small kernel does."""

    name: str
    namespace: str
    is_view: bool
    """Whether it touches no values."""
    is_composite: bool
    """Whether torch defines it by other kernels. Such a one arrives whole only where autograd is skipped."""
    only_allocates: bool
    is_pointwise: bool
    is_seeded: bool
    is_shaped_by_values: bool
    written: list[tuple[int, str]]
    """The position and name of each argument that it changes."""
    defaults: list[tuple[str, Any]]


_schemas: dict[int, tuple[Schema, Any]] = {}
"""By id, since a kernel's hash is written in Python."""


def schema_of(kernel: Any) -> Schema:
    if id(kernel) not in _schemas:
        name = kernel.overloadpacket.__name__
        arguments = kernel._schema.arguments
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, kernel.name())
        is_dispatched = torch._C._dispatch_has_kernel(kernel.name())
        schema = Schema(
            name=name,
            namespace=kernel.namespace,
            is_view=kernel.is_view or torch.Tag.inplace_view in kernel.tags,
            is_composite=is_dispatched and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
            only_allocates=name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
            is_pointwise=torch.Tag.pointwise in kernel.tags,
            is_seeded=torch.Tag.nondeterministic_seeded in kernel.tags,
            is_shaped_by_values=torch.Tag.dynamic_output_shape in kernel.tags,
            written=[
                (index, argument.name)
                for index, argument in enumerate(arguments)
                if argument.alias_info and argument.alias_info.is_write
            ],
            defaults=[(argument.name, argument.default_value) for argument in arguments],
        )
        _schemas[id(kernel)] = schema, kernel
    return _schemas[id(kernel)][0]


def written_arguments(kernel: Any, args: tuple, kwargs: dict[str, Any], kind: type = Tensor) -> list[Any]:
    """The tensors that it changes, or what stands for them."""
    schema = schema_of(kernel)
    if schema.name == "native_batch_norm":  # its schema does not say that it updates the statistics
        return nested.instances(args[3:5], kind) if args[5] else []
    if not schema.written:
        return []
    return nested.instances(
        [args[index] if index < len(args) else kwargs.get(name) for index, name in schema.written], kind
    )


def out_of_place(kernel: Any) -> Any:
    name, _, overload = name_out_of_place(kernel).partition(".")
    return getattr(getattr(torch.ops.aten, name, None), overload, kernel)


def decomposition_of(kernel: Any) -> Callable | None:
    """From the table that `import torch` has filled."""
    return torch._decomp.decomposition_table.get(kernel)


def is_intercepted() -> bool:
    """Whether a mode or a transform expects to see each kernel."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._are_functorch_transforms_active()


tensor_holders = Tensor._use_count  # type: ignore[attr-defined]
storage_holders = torch._C._storage_Use_Count
function_modes = torch._C._len_torch_function_stack
without_function_modes = torch._C.DisableTorchFunction
without_dispatch_modes = torch._C._DisableTorchDispatch


@contextmanager
def during_backward(mode: AbstractContextManager) -> Iterator[None]:
    """A function mode is off inside `backward`, as inside any call that it handles. This turns it on there."""
    namespace = vars(torch.autograd)
    run = namespace["_engine_run_backward"]
    thread = threading.get_ident()

    def run_with_mode(*args: Any, **kwargs: Any) -> Any:
        with mode if threading.get_ident() == thread else nullcontext():
            return run(*args, **kwargs)

    namespace["_engine_run_backward"] = run_with_mode
    try:
        yield
    finally:
        namespace["_engine_run_backward"] = run


def can_run_backward(tensor: Tensor) -> bool:
    """False if it has no graph, or a backward pass has freed a part of that."""
    pending = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        try:
            for name in _saved_names(type(node)):
                getattr(node, name)
        except RuntimeError:
            return False
        following = [child for child, _ in node.next_functions if child and child not in seen]
        seen.update(following)
        pending += following
    return bool(seen)


@functools.cache
def _saved_names(node_type: type) -> list[str]:
    raw = [name.removeprefix("_raw") for name in dir(node_type) if name.startswith("_raw_saved_")]
    return [
        "saved_tensors" if name == "_saved_tensors" and hasattr(node_type, "saved_tensors") else name for name in raw
    ]


def changes_first_argument(kernel: Any) -> bool:
    """And gives no other result."""
    schema = schema_of(kernel)
    return [index for index, _ in schema.written] == [0] and schema.name.endswith("_")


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
def name_out_of_place(kernel: Any) -> str:
    """With its overload, as in "add.Tensor", which `add_` has too."""
    name = kernel.overloadpacket.__name__
    return f"{name.removesuffix('_')}.{kernel._overloadname}"


def all_arguments(kernel: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """In the order of its schema, with the defaults."""
    return [*args, *(kwargs.get(name, default) for name, default in schema_of(kernel).defaults[len(args) :])]
