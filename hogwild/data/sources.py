"""Turns every form of `data` into a source of batches.

A source hands out *items*, which are cheap (a list of indices, say), and `load` makes a batch of one.
"""

from collections.abc import Callable, Collection, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torchdata

from hogwild.data.columns import Columns, columns_of, is_pandas, is_sparse_matrix
from hogwild.data.order import checksums
from hogwild.data.permutation import permuted
from hogwild.data.streams import IterableSource, LoaderSource, PerWorkerSource, StridedSource, length_of
from hogwild.ensemble import Ensemble
from hogwild.runtime.randomness import PrivateRNG, derive_seed
from hogwild.runtime.serialization import cloning

_COMPARED_SAMPLES = 16


class Samples:
    """Reads a map-style dataset as a DataLoader would."""

    def __init__(self, dataset: Any, collate: Callable) -> None:
        self.dataset = dataset
        self.collate = collate

    def __call__(self, rows: Any) -> Any:
        rows = rows.tolist() if isinstance(rows, np.ndarray) else rows
        read_many = getattr(self.dataset, "__getitems__", None)
        if read_many:
            return self.collate(read_many(rows))
        return self.collate([self.dataset[row] for row in rows])


class IndexedSource:
    """Data whose batches have numbers, which run on through the epochs. Any worker can load any of them."""

    _indices: np.ndarray | None = None
    runs_users_code = False
    computes_order = False
    """Whether a part of an epoch's order costs only its own length, and not a shuffle of all samples."""

    def __init__(self, load: Callable, size: int, batch_size: int, shuffle: bool, drop_last: bool = False) -> None:
        self._drop_last = drop_last
        self.load = load
        self.size = size
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.length = size // batch_size if drop_last else -(-size // batch_size)
        if not self.length:
            cause = f"drop_last leaves no batch of {batch_size} in {size} samples" if size else "it has no samples"
            raise ValueError(f"`data` is empty: {cause}.")

    def subset(self, indices: np.ndarray) -> "IndexedSource":
        part = IndexedSource(self.load, len(indices), self.batch_size, self.shuffle, self._drop_last)
        part._indices = indices
        return part

    def rebatched(self, options: Mapping[str, Any]) -> "IndexedSource":
        """With other values for some of `batching`."""
        source = IndexedSource(self.load, self.size, **{**self.batching(), **options})
        source._indices = self._indices
        return source

    def order(self, seed: int, member: int, epoch: int, start: int, stop: int) -> np.ndarray:
        """The samples at these places of an epoch."""
        order = self._order(seed, member, epoch, start, stop)
        return order if self._indices is None else self._indices[order]

    def _order(self, seed: int, member: int, epoch: int, start: int, stop: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(start, min(stop, self.size))
        if self.computes_order:
            indices = np.arange(start, min(stop, self.size))
            return permuted(indices, self.size, derive_seed(seed, "order", member, epoch))
        order = np.arange(self.size)
        # NumPy never changes RandomState's sequence, so a checkpoint's position outlives upgrades.
        np.random.RandomState(derive_seed(seed, "order", member, epoch)).shuffle(order)
        return order if start == 0 and stop >= self.size else order[start:stop].copy()

    def use_type_of(self, model: nn.Module, is_supervised: bool) -> None:
        """`is_supervised` says that the first column goes straight into the model."""
        columns = self.load.dataset if isinstance(self.load, Samples) else self.load
        if isinstance(columns, Columns):
            types = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
            columns.use_float_type(next(types, torch.get_default_dtype()), is_supervised and _takes_floats(model))

    def batching(self) -> dict[str, object]:
        """The options of `train` as they hold."""
        return {"batch_size": self.batch_size, "shuffle": self.shuffle, "drop_last": self._drop_last}

    def checksums(self) -> list[int] | None:
        """Of some samples from all over the data, unless they are others each time."""

        def read() -> list[int]:
            rows = np.linspace(0, self.size - 1, min(self.size, _COMPARED_SAMPLES)).astype(np.int64)
            [load] = cloning.copy_around(set(), [self.load])  # a copy, whose generators may move on
            with PrivateRNG(0).active():
                return [checksum for row in rows for checksum in checksums(load(row[None]))]

        first = read()
        return first if first == read() else None

    def sample_makers(self) -> list[Any]:
        """The user's objects whose random draws should differ between workers."""
        return [self.load]

    def describe(self) -> str:
        order = "shuffled" if self.shuffle else "in order"
        return f"{self.size} samples, {order}, in {self.length} batches of {self.batch_size}"


Source = IndexedSource | IterableSource


def source_of(
    data: Any,
    batch_size: int,
    shuffle: bool,
    collate: Callable | None,
    drop_last: bool = False,
    given: Collection[str] = (),
) -> Source:
    """`given` names the options that the user has set. Each of them holds, or is refused."""
    options = {"batch_size": batch_size, "shuffle": shuffle, "collate": collate, "drop_last": drop_last}
    wanted = {name: value for name, value in options.items() if name in given}
    if isinstance(data, torchdata.DataLoader):
        return _from_loader(data, wanted)
    if isinstance(data, torchdata.IterableDataset):
        _refuse_others(wanted, options | {"shuffle": False}, "an IterableDataset, which is read in its own order")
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
        _refuse_others(wanted, {"shuffle": False, "drop_last": False}, "a function that makes its own batches")
        return PerWorkerSource(data)
    raise TypeError(
        f"`data` cannot be a {type(data).__name__}. Pass a tuple or dict of tensors, a dataset, a list, a DataLoader, "
        "or a function data(worker) that builds the iterator or generator inside each worker."
    )


def _reader(dataset: Any, collate: Callable) -> Callable:
    whole = dataset
    indices = None
    while type(whole) is torchdata.Subset:
        subset_indices = np.asarray(whole.indices, np.int64)
        whole = whole.dataset
        indices = subset_indices if indices is None else subset_indices[indices]
    if collate is torchdata.default_collate and type(whole) is torchdata.TensorDataset:
        columns = Columns(whole.tensors, list)
        if indices is not None:
            columns.indices = np.arange(len(whole))[indices]  # torch's index_select takes no negative ones
        return columns
    if collate is torchdata.default_collate and isinstance(dataset, Tensor):
        return Columns([dataset], lambda columns: columns[0])
    return Samples(dataset, collate)


def _from_loader(loader: torchdata.DataLoader, wanted: dict[str, Any]) -> Source:
    sampler: Any = loader.sampler
    if isinstance(sampler, torchdata.DistributedSampler) and sampler.num_replicas > 1:
        raise ValueError("`data` has a DistributedSampler, but train() splits data over nodes itself. Remove it.")
    shufflers = [loader, loader.dataset, sampler, loader.batch_sampler]
    is_plain = type(loader).__iter__ is torchdata.DataLoader.__iter__ and not (
        loader.worker_init_fn and loader.num_workers
    )
    dataset: Any = loader.dataset
    is_random = isinstance(sampler, torchdata.RandomSampler | torchdata.WeightedRandomSampler)
    loader_options: dict[str, Any] = {
        "batch_size": loader.batch_size,
        "shuffle": is_random or isinstance(sampler, torchdata.SubsetRandomSampler),
        "collate": loader.collate_fn,
        "drop_last": loader.drop_last,
    }
    shuffled = type(sampler) is torchdata.RandomSampler and not sampler.replacement and sampler.generator is None
    has_plain_sampler = shuffled or type(sampler) is torchdata.SequentialSampler
    if is_plain and has_plain_sampler and loader.batch_size:
        if len(sampler) == len(sampler.data_source) == length_of(dataset):
            loader_options |= wanted
            load = _reader(dataset, loader_options["collate"])
            return IndexedSource(
                load, len(dataset), loader_options["batch_size"], loader_options["shuffle"], loader_options["drop_last"]
            )
    _refuse_others(wanted, loader_options, "a DataLoader that makes its batches in its own way")
    if isinstance(dataset, torchdata.IterableDataset) and is_plain:
        return LoaderSource(loader, shufflers)
    if loader.batch_sampler is None or not is_plain:
        return StridedSource(loader, None, shufflers=shufflers)
    shufflers = [sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    gives_numbers = type(loader.batch_sampler) is torchdata.BatchSampler and type(sampler) is not torchdata.BatchSampler
    load = _reader(dataset, loader.collate_fn) if gives_numbers else Samples(dataset, loader.collate_fn)
    return StridedSource(loader.batch_sampler, load, shufflers=shufflers)


def _looks_like_columns(data: list) -> bool:
    arrays = len(data) == 2 and all(isinstance(part, Tensor | np.ndarray) and part.ndim for part in data)
    return arrays and len(data[0]) == len(data[1]) and data[0].shape != data[1].shape


def _refuse_others(wanted: Mapping[str, object], actual: Mapping[str, object], kind: str) -> None:
    for name, value in wanted.items():
        if value != actual.get(name):
            raise ValueError(
                f"`{name}` cannot take effect, since `data` is {kind}. Set it there, and leave it out here."
            )


def _takes_floats(model: nn.Module) -> bool:
    """Whether its first layer is known to fail on any other type than that of its weights."""
    while type(model) is nn.Sequential or isinstance(model, Ensemble):
        layers = [layer for layer in model if type(layer) not in (nn.Flatten, nn.Dropout, nn.Identity)]
        if not layers:
            return False
        model = layers[0]
    return type(model) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.LayerNorm)
