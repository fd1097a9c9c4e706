"""What can be done with a batch of unknown structure: count it, cut it, move it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class ColumnList(list):
    """A list that is known to hold columns, as those of torch's default `collate` do."""


def count_samples(batch: Any) -> int:
    """The rows of a tensor or of a tuple's first column, or the length of a list; else 1."""
    if isinstance(batch, Tensor | np.ndarray):
        return len(batch) if batch.ndim else 1
    if isinstance(batch, list) and not (isinstance(batch, ColumnList) or may_be_columns(batch)):
        return len(batch)
    if isinstance(batch, tuple | list | Mapping) and len(batch):
        return count_samples(next(iter(batch.values() if isinstance(batch, Mapping) else batch)))
    return 1


def may_be_columns(batch: list) -> bool:
    """A DataLoader yields `[x, y]`, which looks just like a list of two samples."""
    return 0 < len(batch) <= 3 and all(
        isinstance(part, Tensor) and part.ndim and len(part) == len(batch[0]) for part in batch
    )


def cut(batch: Any, rows: slice, total: int) -> Any:
    """Some of the `total` samples of a batch. A list holds samples; a tuple or a dict holds columns."""
    if isinstance(batch, tuple | ColumnList):
        return _rebuild(batch, [cut(column, rows, total) for column in batch])
    if isinstance(batch, Mapping):
        return {key: cut(column, rows, total) for key, column in batch.items()}
    if isinstance(batch, list) or (isinstance(batch, Tensor | np.ndarray) and batch.ndim):
        if len(batch) != total:
            raise ValueError(
                f"mode='sync' cannot split a batch whose parts have {total} and {len(batch)} rows. "
                "Put the samples along the first dimension of every part, or yield a list of samples."
            )
        return batch[rows]
    return batch


def map_tensors(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Apply a function to each tensor, and to each object that has `to` as a tensor does."""
    if hasattr(batch, "to"):
        return function(batch)
    if isinstance(batch, tuple | list):
        return _rebuild(batch, [map_tensors(part, function) for part in batch])
    if isinstance(batch, dict):
        return {key: map_tensors(part, function) for key, part in batch.items()}
    return batch


def leaves(batch: Any) -> list[Any]:
    """What a batch holds inside its tuples, lists and dicts."""
    if not isinstance(batch, tuple | list | Mapping):
        return [batch]
    return [leaf for part in (batch.values() if isinstance(batch, Mapping) else batch) for leaf in leaves(part)]


def signature(batch: Any) -> tuple:
    """The shape, strides and type of each tensor in a batch."""
    if isinstance(batch, Tensor):
        return tuple(batch.shape), batch.stride() if batch.layout == torch.strided else batch.layout, batch.dtype
    if isinstance(batch, tuple | list | dict):
        return tuple(map(signature, batch.values() if isinstance(batch, dict) else batch))
    return ()


def move(batch: Any, device: torch.device) -> Any:
    return map_tensors(batch, lambda tensor: tensor.to(device))


def _rebuild(like: Any, parts: list) -> Any:
    return type(like)(*parts) if hasattr(like, "_fields") else type(like)(parts)
