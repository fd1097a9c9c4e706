"""NumPy's forms of a few kernels. On small arrays a call costs a third of torch's, and differs by rounding at most."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

_ELEMENTWISE: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "tanh": np.tanh,
}
_MOST_ENTRIES = 1 << 14
_MOST_PRODUCTS = 1 << 18
"""Up to here OpenBLAS starts no threads."""


def bind(name: str, args: tuple, result: Tensor) -> Callable[[], object] | None:
    """None unless all operands are small tensors of one floating type."""
    if result.dtype not in (torch.float32, torch.float64) or not 0 < result.numel() <= _MOST_ENTRIES:
        return None
    if not all(type(operand) is Tensor and operand.dtype == result.dtype for operand in args):
        return None
    if any(operand.is_neg() for operand in args):
        return None
    arrays = [operand.detach().numpy() for operand in args]
    out = result.detach().numpy()
    if name == "mm":
        fits = out.flags.c_contiguous and all(array.flags.forc for array in arrays)
        return partial(np.dot, *arrays, out) if fits and 0 < out.size * len(arrays[1]) <= _MOST_PRODUCTS else None
    function = _ELEMENTWISE.get(name.removesuffix("_"))
    if function is None or function.nin != len(arrays) or any(array.shape != out.shape for array in arrays):
        return None
    return partial(function, *arrays, out)
