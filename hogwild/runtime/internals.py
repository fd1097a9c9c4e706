"""Every call of a private interface of torch, cloudpickle or CPython."""

import atexit
import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from cloudpickle import cloudpickle
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_GLOBAL_HOOK_TABLES = (
    "_global_forward_hooks",
    "_global_forward_pre_hooks",
    "_global_forward_hooks_with_kwargs",
    "_global_forward_hooks_always_called",
    "_global_backward_hooks",
    "_global_backward_pre_hooks",
)
FUNCTION_BUILDERS = (cloudpickle._make_function, cloudpickle._function_setstate, cloudpickle._make_empty_cell)


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange what two storages point to. Every tensor on either follows, as with `share_memory_()`."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def shared_file(storage: torch.UntypedStorage) -> int | None:
    """The open file behind a storage on which the user called `share_memory_()`."""
    if not storage.is_shared() or storage.filename is not None:
        return None
    try:
        number = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:  # shared by name, under the file_system strategy
        return None
    return number if number >= 0 else None


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def tensor_hooks(tensor: Tensor) -> tuple[list[Callable], list[Callable]]:
    """The hooks that run before and after a gradient is accumulated. Torch's own pickling drops both."""
    before, after = tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
    return list(before.values()), list(after.values())


def drop_tensor_hooks(tensor: Tensor) -> None:
    for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
        if hooks:
            hooks.clear()


def global_module_hooks() -> dict[str, OrderedDict]:
    return {name: getattr(nn.modules.module, name) for name in _GLOBAL_HOOK_TABLES}


def sparse_parts(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values without the sort that coalescing costs."""
    return gradient._indices(), gradient._values()


def sparse_values(gradient: Tensor) -> Tensor:
    return gradient._values()


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def write_count(tensor: Tensor) -> int:
    """Grows with each in-place operation of this process."""
    return 0 if tensor.is_inference() else tensor._version


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def module_tables(module: nn.Module) -> list[dict]:
    """The dicts that hold a module's own attributes, tensors, layers and hooks."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [vars(module), *tensor_tables(module), module._modules, *hooks]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    everywhere = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(everywhere or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def in_functorch() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_compiled(module: nn.Module) -> bool:
    wrapped = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return wrapped or isinstance(module, torch.jit.ScriptModule)


def goes_by_value(function: FunctionType) -> bool:
    return not cloudpickle._should_pickle_by_reference(function)


def reduce_by_value(pickler: Any, function: FunctionType) -> tuple:
    """As cloudpickle does, but its search of all loaded modules, a millisecond a function, is cached."""
    code, namespace = function.__code__, function.__globals__
    bare = FunctionType(code, {}, function.__name__, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    _, slots = cloudpickle._function_getstate(functools.update_wrapper(bare, function))
    used = slots["__globals__"] = {name: namespace[name] for name in global_names(code) if name in namespace}
    packages = tuple(value for value in used.values() if isinstance(value, ModuleType))
    slots["_cloudpickle_submodules"] += _submodules(code, packages, len(sys.modules))
    arguments = pickler._function_getnewargs(function)
    return (
        cloudpickle._make_function,
        arguments,
        (dict(vars(function)), slots),
        None,
        None,
        cloudpickle._function_setstate,
    )


@functools.lru_cache(maxsize=1024)
def _submodules(code: CodeType, packages: tuple[ModuleType, ...], modules_loaded: int) -> list[ModuleType]:
    return cloudpickle._find_imported_submodules(code, packages)


def global_names(code: Any) -> Any:
    return cloudpickle._extract_code_globals(code)


def class_id(cls: type) -> str | None:
    """The id under which cloudpickle carried a class by value, to this process or from it."""
    return cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(cls)


def class_by_id(ticket: str) -> type:
    return cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID[ticket]


def forget_exit_handlers() -> None:
    """Those that came with the fork. Torch's would take apart its operators, in every child."""
    atexit._clear()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()
