"""Turns every form of `data` into a source of batches.

A source hands out *items*, which are cheap (a list of indices, say), and `load` makes a batch of one.
"""

import warnings
from collections.abc import Callable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torchdata

from hogwild.data.columns import Columns, columns_of, is_pandas, is_sparse_matrix
from hogwild.data.streams import IterableSource, LoaderSource, PerWorkerSource, StridedSource, length_of
from hogwild.runtime.randomness import derive_seed

DEFAULT_BATCH_SIZE = 64


class Samples:
    """Reads a map-style dataset as a DataLoader would."""

    def __init__(self, dataset: Any, collate: Callable) -> None:
        self.dataset, self.collate = dataset, collate

    def __call__(self, rows: Any) -> Any:
        rows = rows.tolist() if isinstance(rows, np.ndarray) else rows
        if read_many := getattr(self.dataset, "__getitems__", None):
            return self.collate(read_many(rows))
        return self.collate([self.dataset[row] for row in rows])


class IndexedSource:
    """Data whose batches have numbers, which run on through the epochs. Any worker can load any of them."""

    _indices: np.ndarray | None = None

    def __init__(self, load: Callable, size: int, batch_size: int, shuffle: bool, drop_last: bool = False) -> None:
        self._drop_last = drop_last
        self.load, self.size, self.batch_size, self.shuffle = load, size, batch_size, shuffle
        self.length = size // batch_size if drop_last else -(-size // batch_size)
        if not self.length:
            cause = f"drop_last leaves no batch of {batch_size} in {size} samples" if size else "it has no samples"
            raise ValueError(f"`data` is empty: {cause}.")

    def subset(self, indices: np.ndarray) -> "IndexedSource":
        part = IndexedSource(self.load, len(indices), self.batch_size, self.shuffle, self._drop_last)
        part._indices = indices
        return part

    def order(self, seed: int, member: int, epoch: int, start: int, stop: int) -> np.ndarray:
        """The samples at these places of an epoch."""
        order = self._order(seed, member, epoch, start, stop)
        return order if self._indices is None else self._indices[order]

    def _order(self, seed: int, member: int, epoch: int, start: int, stop: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(start, min(stop, self.size))
        order = np.arange(self.size)
        # NumPy never changes RandomState's sequence, so a checkpoint's position outlives upgrades.
        np.random.RandomState(derive_seed(seed, "order", member, epoch)).shuffle(order)
        return order if start == 0 and stop >= self.size else order[start:stop].copy()

    def use_type_of(self, model: nn.Module) -> None:
        """Floating-point columns from pandas and sparse matrices get the type of the model's weights."""
        columns = self.load.dataset if isinstance(self.load, Samples) else self.load
        if isinstance(columns, Columns):
            types = (each.dtype for each in model.parameters() if each.is_floating_point())
            columns.float_type = next(types, torch.get_default_dtype())

    def sample_makers(self) -> list[Any]:
        """The user's objects whose random draws should differ between workers."""
        return [self.load]

    def describe(self) -> str:
        order = "shuffled" if self.shuffle else "in order"
        return f"{self.size} samples, {order}, in {self.length} batches of {self.batch_size}"


Source = IndexedSource | IterableSource


def source_of(data: Any, batch_size: int, shuffle: bool, collate: Callable | None, drop_last: bool = False) -> Source:
    if isinstance(data, torchdata.DataLoader):
        other_size = batch_size not in (DEFAULT_BATCH_SIZE, data.batch_size)
        _warn_unused("a DataLoader", collate=collate, batch_size=other_size, drop_last=drop_last and not data.drop_last)
        return _from_loader(data)
    if isinstance(data, torchdata.IterableDataset):
        return StridedSource(data, collate or torchdata.default_collate, batch_size, [data], drop_last)
    if isinstance(data, tuple | Mapping):
        columns, size = columns_of(data, collate is not None)
        return IndexedSource(Samples(columns, collate) if collate else columns, size, batch_size, shuffle, drop_last)
    if is_pandas(data, "DataFrame") or (is_sparse_matrix(data) and not isinstance(data, Tensor)):
        raise TypeError("`data` is one table. Pass its parts as a tuple, (inputs, targets), or as a dict.")
    if is_pandas(data, "Series"):
        data = list(data.to_numpy())  # by position
    if isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, str | bytes):
        if collate is None and isinstance(data, list) and _looks_like_columns(data):
            raise TypeError("`data` is a list, which holds samples. For columns, pass a tuple: (inputs, targets).")
        return IndexedSource(
            _reader(data, collate or torchdata.default_collate), len(data), batch_size, shuffle, drop_last
        )
    if callable(data):
        _warn_unused("a function", collate=collate, batch_size=batch_size != DEFAULT_BATCH_SIZE, drop_last=drop_last)
        return PerWorkerSource(data)
    raise TypeError(
        f"`data` cannot be a {type(data).__name__}. Pass a tuple or dict of tensors, a dataset, a list, a DataLoader, "
        "or a function data(worker) that builds the iterator or generator inside each worker."
    )


def _reader(dataset: Any, collate: Callable) -> Callable:
    whole, indices = dataset, None
    while type(whole) is torchdata.Subset:
        own = np.asarray(whole.indices, np.int64)
        whole, indices = whole.dataset, own if indices is None else own[indices]
    if collate is torchdata.default_collate and type(whole) is torchdata.TensorDataset:
        columns = Columns(whole.tensors, list)
        if indices is not None:
            columns.indices = np.arange(len(whole))[indices]  # torch's index_select takes no negative ones
        return columns
    if collate is torchdata.default_collate and isinstance(dataset, Tensor):
        return Columns([dataset], lambda columns: columns[0])
    return Samples(dataset, collate)


def _from_loader(loader: torchdata.DataLoader) -> Source:
    sampler: Any = loader.sampler
    if isinstance(sampler, torchdata.DistributedSampler) and sampler.num_replicas > 1:
        raise ValueError("`data` has a DistributedSampler, but train() splits data over nodes itself. Remove it.")
    shufflers = [loader, loader.dataset, sampler, loader.batch_sampler]
    is_plain = type(loader).__iter__ is torchdata.DataLoader.__iter__ and not (
        loader.worker_init_fn and loader.num_workers
    )
    if isinstance(loader.dataset, torchdata.IterableDataset) and is_plain:
        return LoaderSource(loader, shufflers)
    if loader.batch_sampler is None or not is_plain:
        return StridedSource(loader, None, shufflers=shufflers)
    dataset: Any = loader.dataset
    shuffled = type(sampler) is torchdata.RandomSampler and not sampler.replacement and sampler.generator is None
    plain = shuffled or type(sampler) is torchdata.SequentialSampler
    if plain and loader.batch_size and len(sampler) == len(sampler.data_source) == length_of(dataset):
        load = _reader(dataset, loader.collate_fn)
        return IndexedSource(load, len(dataset), loader.batch_size, shuffled, loader.drop_last)
    shufflers = [sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    return StridedSource(loader.batch_sampler, Samples(dataset, loader.collate_fn), shufflers=shufflers)


def _looks_like_columns(data: list) -> bool:
    arrays = len(data) == 2 and all(isinstance(part, Tensor | np.ndarray) and part.ndim for part in data)
    return arrays and len(data[0]) == len(data[1]) and data[0].shape != data[1].shape


def _warn_unused(kind: str, **given: object) -> None:
    for name in filter(given.get, given):
        warnings.warn(f"`{name}` has no effect, since `data` is {kind} that makes its own batches.", stacklevel=2)
