"""Forms of torch's functions that raise for a bad value inside a kernel, and so also under `vmap` or in a recording."""

import torch
from torch import Tensor
from torch.nn import functional


def check_range(ids: Tensor, size: int) -> None:
    """Raises IndexError unless all lie from 0 to below `size`."""
    functional.embedding(ids, torch.empty(size, 1, device=ids.device))


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        return functional.one_hot(tensor)
    check_range(tensor, num_classes)
    return (tensor[..., None] == torch.arange(num_classes, device=tensor.device)).long()
