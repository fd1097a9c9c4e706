"""2x2 max pooling for few channels, where torch's channels-last loop compares them one by one."""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hogwild.runtime import functorch

KERNEL_MODULE = "hogwild.speedups.convolution.pooling_kernel"
_MOST_CHANNELS = 15
_TWOS = (2, (2, 2), [2, 2])


def max_pool(
    images: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **rest: Any
) -> Any:
    """`max_pool2d` for channels-last images."""
    halves = kernel_size in _TWOS and stride in (None, *_TWOS) and padding == 0 and dilation == 1
    if halves and not any(rest.values()) and _suits(images) and not functorch.in_functorch():
        return _MaxPool.apply(images)
    return functional.max_pool2d(images, kernel_size, stride, padding, dilation, **rest)


def _suits(images: Tensor) -> bool:
    plain = type(images) is Tensor and images.dtype == torch.float32 and images.is_cpu and images.dim() == 4
    return plain and images.numel() > 0 and images.shape[1] <= _MOST_CHANNELS and min(images.shape[2:]) >= 2


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor) -> Tensor:
        pixels = images.detach().permute(0, 2, 3, 1).contiguous().numpy()
        count, height, width, channels = pixels.shape
        # Made in their final form: autograd forbids writing into a view that a Function returns.
        values, indices = (
            torch.empty(
                count, channels, height // 2, width // 2, dtype=dtype, memory_format=torch.channels_last, device="cpu"
            )
            for dtype in (torch.float32, torch.int64)
        )
        results = [tensor.permute(0, 2, 3, 1).numpy() for tensor in (values, indices)]
        importlib.import_module(KERNEL_MODULE).halve(pixels, *results)
        context.save_for_backward(images, indices)  # just what torch saves, which its checkpointing relies on
        return values

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        (images, indices) = context.saved_tensors
        settings = ([2, 2], [2, 2], [0, 0], [1, 1], False)
        return torch.ops.aten.max_pool2d_with_indices_backward(gradient, images, *settings, indices)
