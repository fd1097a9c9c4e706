"""Runs convolutions channels-last without the model noticing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hogwild.runtime import internals

_MARK = "_hogwild_channels_last"

# Their results, random draws included, do not depend on the layout, and none returns a view.
_INDIFFERENT_NAMES = (
    "relu relu_ relu6 leaky_relu elu gelu silu mish hardswish hardtanh tanh sigmoid max_pool2d avg_pool2d "
    "adaptive_avg_pool2d batch_norm dropout2d add add_ __add__ __iadd__ mul __mul__ __rmul__ size dim"
)
_INDIFFERENT = {
    getattr(owner, name)
    for owner in (torch, functional, Tensor)
    for name in _INDIFFERENT_NAMES.split()
    if hasattr(owner, name)
} | {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad")}


def has_convolutions(model: nn.Module) -> bool:
    layers = list(model.modules())
    return any(isinstance(layer, nn.Conv2d) for layer in layers) and not any(map(internals.is_compiled, layers))


class ChannelsLast(TorchFunctionMode):
    """Any other operation, `view` above all, first gets its tensors back in the usual layout."""

    def __init__(self) -> None:
        super().__init__()
        self.convolved = self.restored = 0
        """Values that convolutions gave, and values that had to be put back into the usual layout."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.conv2d and args and _is_usual_image(args[0]):
            maps = function(args[0].to(memory_format=torch.channels_last), *args[1:], **kwargs)
            self.convolved += maps.numel()
            return _marked(maps)
        if function in _INDIFFERENT and args and hasattr(args[0], _MARK) and "out" not in kwargs:
            return _marked(function(*args, **kwargs))
        self.restored += _restore([args, list(kwargs.values())])
        return function(*args, **kwargs)


def _is_usual_image(value: Any) -> bool:
    return type(value) is Tensor and value.dim() == 4 and (hasattr(value, _MARK) or value.is_contiguous())


def _marked(result: Any) -> Any:
    for part in result if isinstance(result, tuple) else [result]:
        if isinstance(part, Tensor):
            setattr(part, _MARK, True)
    return result


def _restore(values: Sequence) -> int:
    count = 0
    for value in values:
        if isinstance(value, tuple | list):
            count += _restore(value)
        elif isinstance(value, Tensor) and vars(value).pop(_MARK, False):
            # In place, not as a copy: a write through a later view must reach this very tensor.
            value.data = value.data.contiguous()
            count += value.numel()
    return count
