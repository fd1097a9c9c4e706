"""The private interfaces of torch, cloudpickle and CPython that every run needs.

Those that only a speed-up needs are in `dispatch` and `functorch`.
"""

import atexit
import copy
import ctypes
import inspect
import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType
from typing import Any

import torch
from cloudpickle import cloudpickle
from torch import Tensor, nn
from torch.multiprocessing import reductions
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker as loader_worker

_MEAN = 1
_WORD = ctypes.sizeof(ctypes.c_size_t)
_HEADER_WORDS = 3
_DISABLED = "__dynamo_disable"
_ACCELERATOR_PROBE = "_accelerator_graph_capture_health_check"


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange what two storages point to. Every tensor on either follows, as with `share_memory_()`."""
    if hasattr(first, "_swap_data_ptr_"):
        first._swap_data_ptr_(second)
        return
    first_fields = _memory_fields(first)
    second_fields = _memory_fields(second)
    first_fields.raw, second_fields.raw = second_fields.raw, first_fields.raw


def _memory_fields(storage: torch.UntypedStorage) -> ctypes.Array:
    """For torch 2.11 and older, which cannot swap: the bytes of `c10::StorageImpl` that describe its memory.

    They are a DataPtr of four words, the size, a word of flags and the allocator.
    """
    words = (ctypes.c_size_t * (_HEADER_WORDS + 5)).from_address(storage._cdata)
    for start in range(_HEADER_WORDS + 1):
        if words[start] == storage.data_ptr() and words[start + 4] == storage.nbytes():
            return (ctypes.c_char * (7 * _WORD)).from_address(storage._cdata + start * _WORD)
    raise RuntimeError(f"this build of torch {torch.__version__} cannot share a model. Upgrade it, or pass workers=0.")


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors view a storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def shared_file(storage: torch.UntypedStorage) -> int | None:
    """The open file behind a storage on which `share_memory_()` was called."""
    try:
        number = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:
        return None
    return number if number >= 0 else None


def is_shared_by_name(storage: torch.UntypedStorage) -> bool:
    """As `share_memory_()` leaves it under the file_system strategy."""
    try:
        storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:
        return torch.UntypedStorage.is_shared(storage)
    return False


def storage_from_file(number: int, size: int) -> torch.UntypedStorage:
    """A shared storage just as `share_memory_()` makes it. It opens the file anew."""
    return torch.UntypedStorage._new_shared_fd_cpu(number, size)  # type: ignore[attr-defined]


def shared_name(storage: torch.UntypedStorage) -> tuple:
    """The arguments of `storage_from_name`."""
    return storage._share_filename_cpu_()


def storage_from_name(*name: object) -> torch.UntypedStorage:
    return torch.UntypedStorage._new_shared_filename_cpu(*name)  # type: ignore[arg-type]


def was_sent_to_a_process(storage: torch.UntypedStorage) -> bool:
    """By `torch.multiprocessing`, as when it is put on a queue."""
    number = shared_file(storage)
    return number is not None and reductions.fd_id(number) in reductions.shared_cache


def without_subclass_code() -> AbstractContextManager:
    return torch._C.DisableTorchFunctionSubclass()


_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """One that computes by its own `__torch_dispatch__`, and may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_values(value: object) -> bool:
    """Whether it is a tensor with plain memory of its own."""
    if not isinstance(value, Tensor):
        return False
    if type(value) not in _PLAIN_TENSORS and (torch.nn.parameter.is_lazy(value) or is_wrapper_subclass(value)):
        return False
    return value.layout is torch.strided and not (value.is_meta or value.is_nested)


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def tensor_hooks(tensor: Tensor) -> tuple[dict | None, dict | None]:
    """The hooks that run before and after a gradient is accumulated. Torch's own pickling drops both."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def set_tensor_hooks(tensor: Tensor, before: dict | None, after: dict | None) -> None:
    """These very dicts, so that the handles which point to them still remove their hooks."""
    if before:
        tensor._backward_hooks = before
    if after:
        tensor._post_accumulate_grad_hooks = after


def drop_tensor_hooks(tensor: Tensor) -> None:
    for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
        if hooks:
            hooks.clear()


def global_hooks() -> dict[str, dict]:
    """The tables of hooks for all modules and all optimizers."""
    spaces = {**vars(nn.modules.module), **vars(sys.modules["torch.optim.optimizer"])}
    return {name: value for name, value in spaces.items() if name.startswith("_global_") and isinstance(value, dict)}


def module_hooks() -> list[dict]:
    return [
        table
        for name, table in vars(nn.modules.module).items()
        if name.startswith("_global_") and isinstance(table, dict)
    ]


def private_flags() -> list[tuple[object, str]]:
    """The owner and name of each global setting that has no public getter."""
    return [(nn.modules.module, "_global_is_full_backward_hook"), (torch.distributions.Distribution, "_validate_args")]


def nnpack_enabled() -> bool:
    return torch._C._get_nnpack_enabled()


def sparse_parts(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values without the sort that coalescing costs."""
    return gradient._indices(), gradient._values()


def sparse_indices(gradient: Tensor) -> Tensor:
    return gradient._indices()


def sparse_values(gradient: Tensor) -> Tensor:
    return gradient._values()


def divisor_in(node: Any) -> float:
    """What the operation behind a node of autograd's graph divides by: a divisor, or the count in a mean."""
    kind = node.name().partition("Backward")[0]
    if kind == "Div":
        with torch._C._DisableTorchDispatch():  # a dispatch mode fails on the tensor that wraps a Python number
            raw = None if node.name().endswith("1") else getattr(node._raw_saved_other, "data", None)
            other = node._saved_other if raw is None else raw
            return float(other) if not isinstance(other, Tensor) or other.numel() == 1 else 1.0
    if kind == "Mean":
        return float(node._saved_self_sym_numel)
    if getattr(node, "_saved_reduction", None) != _MEAN:
        return 1.0
    return float(node._saved_total_weight if kind.startswith("NllLoss") else node._saved_target.numel())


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


def has_bare_step(optimizer: torch.optim.Optimizer, allowed: object = None) -> bool:
    """False if hooks or a wrapper surround its `step`, but for that of torch's schedulers, which only notes the call.

    Also false if this version of torch keeps its hooks elsewhere. One more wrapper may be `allowed`.
    """
    wrapper = vars(optimizer).get("step")
    if (
        wrapper
        and wrapper is not allowed
        and getattr(wrapper, "__globals__", None) is not vars(torch.optim.lr_scheduler)
    ):
        return False
    everywhere = vars(sys.modules["torch.optim.optimizer"])
    if everywhere.get("_global_optimizer_pre_hooks", True) or everywhere.get("_global_optimizer_post_hooks", True):
        return False
    attributes = vars(optimizer)
    return not (attributes.get(OPTIMIZER_HOOKS[0], True) or attributes.get(OPTIMIZER_HOOKS[1], True))


def bare_step(optimizer: torch.optim.Optimizer) -> None:
    """Without torch's wrappers, which run the hooks and import Dynamo."""
    with torch.no_grad():
        inspect.unwrap(type(optimizer).step)(optimizer)


@contextmanager
def without_importing_dynamo() -> Iterator[None]:
    """Some methods of every optimizer import it, only to hide from it. That takes as long as importing torch."""
    methods = [getattr(method, "__wrapped__", None) for method in vars(torch.optim.Optimizer).values()]
    spared = [method for method in methods if inspect.isfunction(method) and _DISABLED not in vars(method)]
    for method in spared:
        vars(method)[_DISABLED] = method
    try:
        yield
    finally:
        for method in spared:
            vars(method).pop(_DISABLED, None)


def allow_scheduler_step_first(optimizer: torch.optim.Optimizer) -> None:
    """Torch would warn of a scheduler that advances before this very optimizer has stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def skip_accelerator_probe(optimizer: torch.optim.Optimizer) -> None:
    """Each step of torch's optimizers asks for the accelerator's stream, which takes GPU memory in every worker."""
    vars(optimizer)[_ACCELERATOR_PROBE] = type(None)


def copy_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """A shallow copy. Torch's own keeps nothing but the defaults, the state and the groups."""
    copied = copy.copy(optimizer)
    if _ACCELERATOR_PROBE in vars(optimizer):
        skip_accelerator_probe(copied)
    return copied


@contextmanager
def as_loader_worker(info: object) -> Iterator[None]:
    """Inside the block, `get_worker_info()` returns this."""
    outer = loader_worker._worker_info
    vars(loader_worker)["_worker_info"] = info
    try:
        yield
    finally:
        loader_worker._worker_info = outer


def state_without_iterator(loader: DataLoader) -> dict[str, Any]:
    return {**vars(loader), "_iterator": None}


@contextmanager
def as_rank(node: tuple[int, int] | None) -> Iterator[None]:
    """Inside the block, `torch.distributed` tells this rank and world size. It cannot communicate."""
    if node is None or torch.distributed.is_initialized():
        yield
        return
    world = torch.distributed.distributed_c10d._world
    world.default_pg = torch.distributed.ProcessGroup(*node)  # type: ignore[call-overload, call-arg, arg-type]
    try:
        yield
    finally:
        world.default_pg = None


def is_compiled(module: nn.Module) -> bool:
    wrapped = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return wrapped or isinstance(module, torch.jit.ScriptModule)


def enters_compiled_code(code: CodeType) -> bool:
    """Whether it is the wrapper that `torch.compile` puts around a function."""
    return code.co_qualname.startswith("_TorchDynamoContext.__call__.<locals>")


def belongs_to_compiler(value: object) -> bool:
    """Whether it is one of Dynamo's own records, which change as it compiles."""
    return str(type(value).__module__).startswith("torch._dynamo") and not isinstance(value, nn.Module)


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


copy_all = torch._foreach_copy_
"""Each tensor of the second list into that of the first."""
