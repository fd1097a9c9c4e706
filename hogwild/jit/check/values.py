"""What a snapshot keeps of the objects that are no containers: a list, whose entries it compares."""

import array
import zlib
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.runtime import internals, randomness
from hogwild.runtime.serialization import reachable

COPIED_BYTES = 1 << 18
_SUMMED_BYTES = 1 << 28


def writes_and_checksum(tensor: Tensor) -> list:
    """The count of writes misses those made through `.data`, and the checksum those to a part of a large tensor."""
    return [internals.write_count(tensor), checksum(tensor)]


def copy_of(values: Any) -> list:
    """Of a tensor or of any kind of array. `put_back` takes it."""
    if isinstance(values, Tensor):
        plain = values.detach().resolve_conj().resolve_neg().cpu()
        flat = torch.empty(plain.shape, dtype=plain.dtype, device="cpu").copy_(plain).view(-1)
        return [flat.view(torch.uint8).numpy().tobytes(), tuple(values.shape), values.dtype]
    return [values.tobytes(), values.shape] if isinstance(values, np.ndarray) else [bytes(values)]


def put_back(values: Any, copy: list) -> None:
    if isinstance(values, Tensor):
        content, shape, dtype = copy
        old = torch.empty(shape, dtype=dtype, device="cpu")
        old.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
        if values.shape == old.shape and values.dtype == dtype:
            values.data.copy_(old)
        else:
            values.data = old.to(values.device)
    elif isinstance(values, np.ndarray):
        if not values.dtype.hasobject:
            values[...] = np.frombuffer(copy[0], values.dtype).reshape(values.shape)
    else:
        values[:] = array.array(values.typecode, copy[0]) if isinstance(values, array.array) else copy[0]


def checksum(values: Tensor | np.ndarray) -> int:
    """Of all bytes of a small tensor or array, and of evenly spread ones of a large one."""
    if isinstance(values, Tensor):
        storage = values.untyped_storage()
        content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return zlib.crc32(content[:: _stride(len(content))].cpu().numpy().tobytes())
    spread = zlib.crc32(values.flat[:: _stride(values.nbytes)].tobytes())
    is_numbers = values.dtype.kind in "biuf" and values.itemsize <= 8
    if is_numbers and values.flags.writeable and COPIED_BYTES < values.nbytes <= _SUMMED_BYTES:
        # Unlike a tensor, an array counts no writes, and a step may change only a few of its entries.
        return spread + int(values.view(f"u{values.itemsize}").sum())
    return spread


def _stride(size: int) -> int:
    return 1 if size <= COPIED_BYTES else size // 4096 | 1


def reader_for(value: object) -> Callable[[Any], list] | None:
    """What to compare of an object that is no container, if it can change."""
    if isinstance(value, np.ndarray):
        return copy_of if value.nbytes <= COPIED_BYTES else lambda large: [checksum(large)]
    if isinstance(value, Tensor):
        return None if value.layout == torch.strided else lambda sparse: [internals.write_count(sparse)]
    if randomness.is_own_generator(value):
        return lambda generator: [
            checksum(state) if isinstance(state := randomness.state_of(generator), Tensor) else state
        ]
    if isinstance(value, FunctionType | type) or hasattr(type(value), "__slots__") and not isinstance(value, tuple):
        return lambda holder: [content for _, content in reachable.contents(holder)]
    return None
