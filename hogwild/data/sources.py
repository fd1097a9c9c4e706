"""Turns every form of `data` into a source of batches.

A source hands out *items*, which are cheap (a list of indices, say), and `load` makes a batch of one.
"""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torchdata

from hogwild.context import Worker
from hogwild.data import batches
from hogwild.data.generators import map_style_datasets_in
from hogwild.data.order import reporting_order
from hogwild.runtime.randomness import PrivateRNG, derive_seed

DEFAULT_BATCH_SIZE = 64
_END = object()
_NUMPY_TYPES = (torch.int64, torch.int32, torch.float32, torch.float64)


class Columns:
    """Cuts batches straight from tensors or arrays, with no Python for each sample."""

    def __init__(self, columns: Sequence[Any], bundle: Callable[[list], Any]) -> None:
        self.columns, self.bundle = columns, bundle

    def __call__(self, rows: np.ndarray) -> Any:
        return self.bundle([_take(column, rows) for column in self.columns])


def _take(column: Any, rows: np.ndarray) -> Tensor:
    if not isinstance(column, Tensor):
        return torch.from_numpy(column[rows])
    if (
        column.dim() == 1
        and column.dtype in _NUMPY_TYPES
        and column.is_cpu
        and not (column.requires_grad or column.is_sparse)
    ):
        return torch.from_numpy(column.numpy().take(rows))  # several times as fast on single numbers
    return column.index_select(0, torch.from_numpy(rows).to(column.device))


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

    def __init__(self, load: Callable, size: int, batch_size: int, shuffle: bool, drop_last: bool = False) -> None:
        self.load, self.size, self.batch_size, self.shuffle = load, size, batch_size, shuffle
        self.length = size // batch_size if drop_last else -(-size // batch_size)
        if not self.length:
            cause = f"drop_last leaves no batch of {batch_size} in {size} samples" if size else "it has no samples"
            raise ValueError(f"`data` is empty: {cause}.")

    def order(self, seed: int, member: int, epoch: int, start: int, stop: int) -> np.ndarray:
        """The samples at these places of an epoch."""
        if not self.shuffle:
            return np.arange(start, min(stop, self.size))
        order = np.arange(self.size)
        # NumPy never changes RandomState's sequence, so a checkpoint's position outlives upgrades.
        np.random.RandomState(derive_seed(seed, "order", member, epoch)).shuffle(order)
        return order if start == 0 and stop >= self.size else order[start:stop].copy()

    def sample_makers(self) -> list[Any]:
        """The user's objects whose random draws should differ between workers."""
        return [self.load]

    def describe(self) -> str:
        order = "shuffled" if self.shuffle else "in order"
        return f"{self.size} samples, {order}, in {self.length} batches of {self.batch_size}"


class IterableSource:
    """Data that can only be read in order. Each worker opens its own iterator, once an epoch."""

    load: Callable | None = None
    """None where the items are batches already."""

    def open(self, worker: Worker, seed: int) -> tuple[Iterable, int | None]:
        """This worker's items of one epoch, and their number if it is known."""
        raise NotImplementedError

    def sample_makers(self) -> list[Any]:
        return [self.load]

    def describe(self) -> str:
        return "a stream"


class PerWorkerSource(IterableSource):
    def __init__(self, function: Callable[[Worker], Iterable]) -> None:
        self._function = function
        self._last: Iterable | None = None

    def open(self, worker: Worker, seed: int) -> tuple[Iterable, int | None]:
        items = self._function(worker)
        if items is None:
            raise TypeError("data(worker) returned None; it must return an iterable of batches, or yield them.")
        if isinstance(items, Iterator) and items is self._last:
            raise ValueError("data(worker) returned the iterator that the last epoch used up; build a new one.")
        self._last = items
        return _marking_columns(items, tuple), _length(items)

    def sample_makers(self) -> list[Any]:
        return [*map_style_datasets_in(self._function)]


class StridedSource(IterableSource):
    """One sequence that every worker runs through, keeping each `count`-th item."""

    def __init__(self, items: Iterable, load: Callable | None, group: int = 0, shufflers: Sequence = ()) -> None:
        """With `group`, that many items make one. `shufflers` may have `set_epoch` or a `generator`."""
        self._items, self.load, self._group, self._shufflers = items, load, group, shufflers
        generators = [getattr(shuffler, "generator", None) for shuffler in shufflers]
        self._generators = [(each, each.initial_seed()) for each in generators if isinstance(each, torch.Generator)]

    def open(self, worker: Worker, seed: int) -> tuple[Iterable, int | None]:
        length = _length(self._items)
        if length is not None:
            length = len(range(worker.rank, -(-length // (self._group or 1)), worker.count))
        return self._stride(worker, seed), length

    def _stride(self, worker: Worker, seed: int) -> Iterator:
        # A sequence that shuffles must shuffle alike in all workers, or they would repeat and miss samples.
        common = PrivateRNG(derive_seed(seed, "order", worker.member or 0, worker.epoch))
        for generator, own_seed in self._generators:
            generator.manual_seed(derive_seed(own_seed, worker.member or 0, worker.epoch))
        with common.active():
            for shuffler in self._shufflers:
                if hasattr(shuffler, "set_epoch"):
                    shuffler.set_epoch(worker.epoch)
            items = reporting_order(_marking_columns(self._items, batches.ColumnList), worker)
            if (first := next(items, _END)) is _END:
                raise ValueError(
                    f"`data` is empty in epoch {worker.epoch}. Its __iter__ must start afresh on every call."
                )
        whole = items = itertools.chain([first], items)
        if self._group:
            items = iter(lambda: list(itertools.islice(whole, self._group)), [])
        mine = itertools.islice(items, worker.rank, None, worker.count)
        while True:
            with common.active():
                item = next(mine, _END)
            if item is _END:
                return
            yield item


Source = IndexedSource | IterableSource


def source_of(data: Any, batch_size: int, shuffle: bool, collate: Callable | None) -> Source:
    if isinstance(data, torchdata.DataLoader):
        _warn_unused(collate, batch_size not in (DEFAULT_BATCH_SIZE, data.batch_size), "a DataLoader")
        return _from_loader(data)
    if isinstance(data, torchdata.IterableDataset):
        return StridedSource(data, collate or torchdata.default_collate, batch_size, [data])
    if isinstance(data, tuple):
        size = _check_columns(data, collate)
        load = Samples(_Rows(data), collate) if collate else Columns(data, tuple)
        return IndexedSource(load, size, batch_size, shuffle)
    if isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, str | bytes | Mapping):
        if collate is None and isinstance(data, list) and _looks_like_columns(data):
            raise TypeError("`data` is a list, which holds samples. For columns, pass a tuple: (inputs, targets).")
        return IndexedSource(_reader(data, collate or torchdata.default_collate), len(data), batch_size, shuffle)
    if callable(data):
        _warn_unused(collate, batch_size != DEFAULT_BATCH_SIZE, "a function")
        return PerWorkerSource(data)
    raise TypeError(
        f"`data` cannot be a {type(data).__name__}. Pass a tuple of tensors, a dataset, a list, a DataLoader, "
        "or a function data(worker) that builds the iterator or generator inside each worker."
    )


class _Rows:
    def __init__(self, columns: tuple) -> None:
        self._columns = columns

    def __getitem__(self, row: int) -> tuple:
        return tuple(column[row] for column in self._columns)


def _reader(dataset: Any, collate: Callable) -> Callable:
    if collate is torchdata.default_collate and type(dataset) is torchdata.TensorDataset:
        return Columns(dataset.tensors, list)
    if collate is torchdata.default_collate and isinstance(dataset, Tensor):
        return Columns([dataset], lambda columns: columns[0])
    return Samples(dataset, collate)


def _from_loader(loader: torchdata.DataLoader) -> Source:
    sampler: Any = loader.sampler
    if isinstance(sampler, torchdata.DistributedSampler) and sampler.num_replicas > 1:
        raise ValueError("`data` has a DistributedSampler, but train() splits data over nodes itself. Remove it.")
    shufflers = [loader, loader.dataset, sampler, loader.batch_sampler]
    if (
        isinstance(loader.dataset, torchdata.IterableDataset)
        or loader.batch_sampler is None
        or type(loader).__iter__ is not torchdata.DataLoader.__iter__
        or (loader.worker_init_fn and loader.num_workers)
    ):
        return StridedSource(loader, None, shufflers=shufflers)
    dataset: Any = loader.dataset
    shuffled = type(sampler) is torchdata.RandomSampler and not sampler.replacement and sampler.generator is None
    plain = shuffled or type(sampler) is torchdata.SequentialSampler
    if plain and loader.batch_size and len(sampler) == len(sampler.data_source) == _length(dataset):
        load = _reader(dataset, loader.collate_fn)
        return IndexedSource(load, len(dataset), loader.batch_size, shuffled, loader.drop_last)
    shufflers = [sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    return StridedSource(loader.batch_sampler, Samples(dataset, loader.collate_fn), shufflers=shufflers)


def _check_columns(columns: tuple, collate: Callable | None) -> int:
    for place, column in enumerate(columns):
        if not isinstance(column, Tensor | np.ndarray) or not column.ndim:
            raise TypeError(
                f"`data[{place}]` is a {type(column).__name__} with no rows to cut. A tuple holds tensors or "
                "arrays with a row for each sample; pass other samples as a list."
            )
        if (
            isinstance(column, np.ndarray)
            and not collate
            and not (column.dtype.kind in "biufc" and column.dtype.isnative)
        ):
            raise TypeError(f"`data[{place}]` is an array of {column.dtype}. Convert it to numbers, or pass `collate`.")
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise ValueError(f"the tensors in `data` must have equal lengths, but they have {lengths}.")
    return lengths[0] if lengths else 0


def _looks_like_columns(data: list) -> bool:
    arrays = len(data) == 2 and all(isinstance(part, Tensor | np.ndarray) and part.ndim for part in data)
    return arrays and len(data[0]) == len(data[1]) and data[0].shape != data[1].shape


def _warn_unused(collate: Callable | None, other_batch_size: bool, kind: str) -> None:
    if collate or other_batch_size:
        name = "collate" if collate else "batch_size"
        warnings.warn(f"`{name}` has no effect, since `data` is {kind} that makes its own batches.", stacklevel=2)


def _marking_columns(items: Iterable, kind: type) -> Iterable:
    """The lists that a DataLoader makes by default hold columns, though they look like lists of samples."""
    if not (isinstance(items, torchdata.DataLoader) and items.collate_fn is torchdata.default_collate):
        return items
    return (kind(batch) if type(batch) is list else batch for batch in items)


def _length(items: Any) -> int | None:
    try:
        return len(items)
    except (TypeError, NotImplementedError):
        return None
