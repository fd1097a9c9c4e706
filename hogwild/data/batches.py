"""What can be done with a batch of unknown structure: count it, cut it, move it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hogwild.runtime.nested import leaves

_INDEX_TYPES = (torch.int64, torch.int32)


class ColumnList(list):
    """A list that is known to hold columns, as those of torch's default `collate` do."""


class CsrParts(NamedTuple):
    """Stands in for a CSR tensor where only dense tensors can go, as into a recording."""

    starts: Tensor
    ids: Tensor
    entries: Tensor

    def crow_indices(self) -> Tensor:
        return self.starts

    def col_indices(self) -> Tensor:
        return self.ids

    def values(self) -> Tensor:
        return self.entries


def with_csr_parts(batch: Any) -> Any:
    def split(leaf: Any) -> Any:
        # Through NumPy, since a view of a sparse tensor keeps that as its base.
        parts = (leaf.crow_indices, leaf.col_indices, leaf.values) if _is_csr(leaf) else ()
        return CsrParts(*(torch.from_numpy(part().numpy()) for part in parts)) if parts else leaf

    return map_tensors(batch, split) if any(map(_is_csr, leaves(batch))) else batch


def deep_copy(batch: Any) -> Any:
    """`copy.deepcopy` alone fails on a CSR tensor."""
    return copy.deepcopy(batch, {id(leaf): leaf.clone() for leaf in leaves(batch) if _is_csr(leaf)})


def _is_csr(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.sparse_csr


def count_samples(batch: Any) -> int:
    """The rows of a tensor or of a tuple's first column, the length of a list, or the number of bags; else 1."""
    if isinstance(batch, Tensor | np.ndarray):
        return len(batch) if batch.ndim else 1
    if isinstance(batch, list) and not (isinstance(batch, ColumnList) or may_be_columns(batch)):
        return len(batch)
    if isinstance(batch, tuple | list | Mapping) and len(batch):
        parts = list(batch.values()) if isinstance(batch, Mapping) else batch
        return _count_bags(parts) or count_samples(parts[0])
    return 1


def _count_bags(parts: Sequence[Any]) -> int:
    """0 unless they are flat ids and then their offsets, as `nn.EmbeddingBag` takes them, and perhaps more columns."""
    ids, *rest = parts
    if not (isinstance(ids, Tensor) and ids.dim() == 1 and ids.dtype in _INDEX_TYPES):
        return 0
    for offsets in (
        size for size in rest if isinstance(size, Tensor) and size.dtype in _INDEX_TYPES and size.dim() == 1
    ):
        if not (0 < offsets.numel() != ids.numel() and offsets[0].item() == 0):
            continue
        starts = offsets.tolist()
        if starts == sorted(starts) and starts[-1] <= len(ids):
            lengths = [len(part) for part in rest if isinstance(part, Tensor) and part.dim() and part is not offsets]
            fitting = (length for length in lengths if length in (len(starts), len(starts) - 1))
            return next(fitting, len(starts) - (starts[-1] == len(ids)))  # the last offset may be the end
    return 0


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
                f"a batch has parts of {total} and of {len(batch)} rows. Put the samples along the first dimension"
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
