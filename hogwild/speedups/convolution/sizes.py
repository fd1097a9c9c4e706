"""Which speed-up suits a model's convolutions."""

import torch
from torch import nn

from hogwild.runtime import internals

LARGEST_FILTERS = 1 << 15
"""The most weights of a convolution that gets generated kernels."""


def has_convolutions(model: nn.Module) -> bool:
    layers = list(model.modules())
    return any(isinstance(layer, nn.Conv2d) for layer in layers) and not any(map(internals.is_compiled, layers))


def has_small_convolutions(model: nn.Module) -> bool:
    """Whether all of them get generated kernels. Torch's own gain nothing from being replayed."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    return has_convolutions(model) and all(map(_is_small, layers))


def _is_small(layer: nn.Conv2d) -> bool:
    weights = layer.in_channels * layer.out_channels * layer.kernel_size[0] * layer.kernel_size[1]
    is_single = all(parameter.dtype == torch.float32 for parameter in layer.parameters())
    return is_single and weights <= LARGEST_FILTERS and layer.groups == max(layer.dilation) == 1
