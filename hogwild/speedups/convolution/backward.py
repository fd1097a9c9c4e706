"""A convolution whose backward pass skips zeros. Behind max pooling and ReLU, most of its gradient is zero."""

import importlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hogwild.runtime import functorch

KERNEL_MODULE = "hogwild.speedups.convolution.backward_kernel"
_DENSEST = 0.2
_SHORTEST_RUN = 24
_LARGEST_WEIGHT = 32_768
_ONES = (1, (1, 1), [1, 1])


def suits(weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1) -> bool:
    """Filter rows long enough to fill vectors, and filters small enough to stay in the cache."""
    usual = stride in _ONES and dilation in _ONES and groups == 1 and (padding == 0 or isinstance(padding, tuple))
    sized = weight.shape[1] * weight.shape[3] >= _SHORTEST_RUN and weight.numel() <= _LARGEST_WEIGHT
    return (
        usual and sized and weight.dtype == torch.float32 and weight.is_cpu and type(weight) in (Tensor, nn.Parameter)
    )


def may_help(model: nn.Module) -> bool:
    layers = [module for module in model.modules() if type(module) is nn.Conv2d]
    return any(suits(layer.weight, layer.stride, layer.padding, layer.dilation, layer.groups) for layer in layers)


def convolve(images: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any) -> Tensor:
    """`torch.conv2d` for channels-last images."""
    plain = torch.is_grad_enabled() and not (torch.is_autocast_enabled("cpu") or functorch.in_functorch())
    if not (plain and images.requires_grad and len(images) and suits(weight, *settings)):
        return torch.conv2d(images, weight, bias, *settings)
    padding = settings[1] if len(settings) > 1 and settings[1] else (0,)
    return _Convolution.apply(images, weight, bias, (padding[0], padding[-1]))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
        context.save_for_backward(images, weight)  # just what torch saves, which its checkpointing relies on
        context.padding = padding
        return torch.conv2d(images, weight, bias, 1, padding)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple:  # type: ignore[override]
        (images, weight) = context.saved_tensors
        wanted = context.needs_input_grad[:3]
        (above, left) = context.padding
        if torch.is_grad_enabled() or not _is_mostly_zero(gradient):  # the first is a double backward
            settings = ([1, 1], [above, left], [1, 1], False, [0, 0], 1)
            return *torch.ops.aten.convolution_backward(
                gradient, images, weight, [len(weight)], *settings, wanted
            ), None
        padded = functional.pad(images, (left, left, above, above)) if above or left else images
        arrays = [tensor.detach().permute(0, 2, 3, 1).contiguous().numpy() for tensor in (gradient, padded, weight)]
        to_padded, to_weight, to_bias = map(torch.from_numpy, importlib.import_module(KERNEL_MODULE).backward(*arrays))
        to_images = to_padded[:, above : above + images.shape[2], left : left + images.shape[3]]
        return to_images.permute(0, 3, 1, 2), to_weight.permute(0, 3, 1, 2), to_bias if wanted[2] else None, None


def _is_mostly_zero(gradient: Tensor) -> bool:
    """Judged by a few samples: a wrong guess costs only time."""
    some = gradient[:4].numpy()
    return int(np.count_nonzero(some != 0)) < _DENSEST * some.size
