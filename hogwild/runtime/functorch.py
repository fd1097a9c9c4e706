"""The private interfaces of torch that `@batched` and the convolution kernels need."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch._functorch import vmap

counted_writes = operator.attrgetter("_version")
"""As `internals.write_count`, for a tensor that was not made in inference mode."""
any_autocast = torch._C._is_any_autocast_enabled
in_functorch = torch._C._are_functorch_transforms_active
new_subclass_tensor = Tensor._make_subclass


def flat_vmap(function: Callable, size: int, inputs: list[Tensor], mapped: list[bool]) -> list[Tensor]:
    """`torch.vmap` from a list of tensors to a list, without the pytrees that cost as much as a small function."""
    vmap.lazy_load_decompositions()
    with vmap.vmap_increment_nesting(size, "different") as level:
        given = [
            vmap._add_batch_dim(tensor, 0, level) if is_mapped else tensor
            for tensor, is_mapped in zip(inputs, mapped, strict=True)
        ]
        return [vmap._remove_batch_dim(output, level, size, 0) for output in function(given)]


def in_custom_function() -> bool:
    """Inside the `forward` of an autograd Function, where alone both kinds of gradient are off."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def backward_keeps_graph() -> bool:
    """Inside a backward pass."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def outside_transforms() -> AbstractContextManager:
    """Inside `vmap`, lets plain tensors be drawn."""
    return torch._C._DisableFuncTorch()
