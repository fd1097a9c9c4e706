"""Data that can only be read in order."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils import data as torchdata

from hogwild.context import Worker
from hogwild.data import batches
from hogwild.data.generators import map_style_datasets_in
from hogwild.data.order import checksums, checksums_of_state, reporting_order
from hogwild.data.sharding import WorkerInfo, noting_rank
from hogwild.runtime.randomness import PrivateRNG, derive_seed
from hogwild.runtime.serialization import cloning

_END = object()
_PROBED_ITEMS = 4


class Pass(Iterator):
    """One run through a sequence of which each of `count` workers keeps a share. Read it while it is `active`."""

    def __init__(self, worker: Worker, first_rank: int, length: int | None, common: PrivateRNG, info: WorkerInfo):
        """`worker` is counted among those that share the sequence, of which the first has `first_rank` in the run."""
        self.epoch = worker.epoch
        self.rank = worker.rank
        self.count = worker.count
        self._first_rank = first_rank
        self._length = length
        self._common = common
        self._info = info
        self.items: Iterator = iter(())
        self.position = 0
        self.is_settled = False
        """Whether its further items need no random numbers. Swapping the generators takes longer than a small step."""
        self.is_split = False
        """Whether the dataset gives only this worker's share."""
        self.finish: Callable[[Any], Any] = lambda item: item
        """For an item that is trained."""

    def __next__(self) -> Any:
        item = next(self.items)
        self.position += 1
        return item

    def active(self) -> AbstractContextManager:
        return nullcontext() if self.is_settled else self._with_common_draws()

    @contextmanager
    def _with_common_draws(self) -> Iterator[None]:
        with self._common.active(), self._info.active():
            yield

    def number_of(self, rank: int, index: int) -> int:
        """Where an item of a worker's share stands in the sequence."""
        return index * self.count + rank - self._first_rank

    def length_of(self, rank: int) -> int | None:
        return self._length and len(range(rank - self._first_rank, self._length, self.count))


class IterableSource:
    """Data that can only be read in order. Each worker opens its own iterator, once an epoch."""

    load: Callable | None = None
    """None where the items are batches already."""

    @property
    def runs_users_code(self) -> bool:
        """For making its items."""
        return True

    def open(self, worker: Worker, seed: int) -> tuple[Iterable, int | None]:
        """This worker's items of one epoch, and their number if it is known."""
        raise NotImplementedError

    def begin_pass(self, worker: Worker, seed: int) -> Pass:
        """For a worker that reads several shares. Data that is no single sequence has none."""
        raise NotImplementedError

    def sample_makers(self) -> list[Any]:
        return [self.load]

    @property
    def length(self) -> int | None:
        """The batches in an epoch of all workers, if that is known before it starts."""
        return None

    def describe(self) -> str:
        return "a stream"

    def use_type_of(self, model: nn.Module, is_supervised: bool) -> None:
        """Its batches are used as they come."""

    def batching(self) -> dict[str, object]:
        """The options of `train` as they hold. None for those that the data settles itself."""
        return {"batch_size": None, "shuffle": None, "drop_last": None}

    def checksums(self) -> list[int] | None:
        """If it is one dataset: numbers that are the same on all nodes that hold the same samples."""
        return None

    def split_by_node(self, node: int, workers: Sequence[int]) -> None:
        """Each node has a part of its own, which only its workers share. `workers` has their numbers."""

    def close(self) -> None:
        """Let go of the last iterator."""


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
        return _marking_columns(items, tuple), length_of(items)

    def close(self) -> None:
        self._last = None

    def sample_makers(self) -> list[Any]:
        return [*map_style_datasets_in(self._function)]


def is_torchs_sampler(items: object) -> bool:
    """These make all their draws from the global generators when they give their first item."""
    samplers = (
        torchdata.SequentialSampler,
        torchdata.RandomSampler,
        torchdata.SubsetRandomSampler,
        torchdata.WeightedRandomSampler,
    )
    return type(items) is torchdata.BatchSampler and type(items.sampler) in samplers


class StridedSource(IterableSource):
    """One sequence that every worker runs through, keeping each `count`-th item, unless it splits itself."""

    def __init__(
        self, items: Iterable, load: Callable | None, group: int = 0, shufflers: Sequence = (), drop_last: bool = False
    ) -> None:
        """With `group`, that many items make one. `shufflers` may have `set_epoch` or a `generator`."""
        self._items = items
        self.load = load
        self._group = group
        self._shufflers = shufflers
        self._drop_last = drop_last
        generators = [getattr(shuffler, "generator", None) for shuffler in shufflers]
        self._generators = [
            (generator, generator.initial_seed()) for generator in generators if isinstance(generator, torch.Generator)
        ]
        self._node: tuple[int, Sequence[int]] | None = None
        self._epochs_begun = 0
        self._unread: Pass | None = None

    @property
    def runs_users_code(self) -> bool:
        return not is_torchs_sampler(self._items)

    def batching(self) -> dict[str, object]:
        grouping = {"batch_size": self._group, "drop_last": self._drop_last} if self._group else {}
        return super().batching() | grouping

    def checksums(self) -> list[int] | None:
        if not isinstance(self._items, torchdata.IterableDataset):
            return None

        def read() -> list[int]:
            with PrivateRNG(0).active():
                [copy] = cloning.copy_around(set(), [self._items])
                return list(checksums(list(itertools.islice(copy, _PROBED_ITEMS))))

        first = read()
        if first == read():
            return first
        # It shuffles without a seed, so only what it holds, and whether it asks for its rank, can tell.
        with noting_rank() as ranks:
            read()
        return [*sorted(ranks), *checksums_of_state(self._items)]

    def split_by_node(self, node: int, workers: Sequence[int]) -> None:
        self._node = node, workers

    @property
    def length(self) -> int | None:
        items = length_of(self._items)
        if items is None:
            return None
        whole, rest = divmod(items, self._group or 1)
        return whole + bool(rest and not self._drop_last)

    def open(self, worker: Worker, seed: int) -> tuple[Iterable, int | None]:
        local = self._among_sharers(worker)
        length = self.length
        if length is not None:
            length = len(range(local.rank, length, local.count))
        return self._own_items(worker, seed), length

    def begin_pass(self, worker: Worker, seed: int) -> Pass:
        # A dataset may count its epochs to shuffle by, so a worker that starts late begins those that it has missed.
        for epoch in range(self._epochs_begun, worker.epoch):
            before = list(checksums_of_state(self._items))
            self._begin(replace(worker, epoch=epoch), seed)
            if before == list(checksums_of_state(self._items)):
                break
        self._epochs_begun = worker.epoch + 1
        begun = self._begin(worker, seed)
        self._unread = begun if begun.is_split else None
        return begun

    def _among_sharers(self, worker: Worker) -> Worker:
        if self._node is None:
            return worker
        node, workers = self._node
        return replace(worker, rank=worker.rank - sum(workers[:node]), count=workers[node])

    def _own_items(self, worker: Worker, seed: int) -> Iterator:
        begun = self._unread
        if begun and (begun.epoch, begun.rank) == (worker.epoch, self._among_sharers(worker).rank):
            self._unread = None
        else:
            begun = self._begin(worker, seed)
        mine = begun if begun.is_split else itertools.islice(begun, begun.rank, None, begun.count)
        while True:
            with begun.active():
                item = next(mine, _END)
            if item is _END:
                return
            yield item

    def _begin(self, in_run: Worker, seed: int) -> Pass:
        worker = self._among_sharers(in_run)
        # A sequence that shuffles must shuffle alike in all workers, or they would repeat and miss samples.
        common = PrivateRNG(derive_seed(seed, "order", worker.member or 0, worker.epoch))
        for generator, own_seed in self._generators:
            generator.manual_seed(derive_seed(own_seed, worker.member or 0, worker.epoch))
        # As in a DataLoader, the workers' seeds less their ids are equal.
        base_seed = derive_seed(seed, "loader", worker.epoch)
        node = self._node and (self._node[0], len(self._node[1]))
        count = worker.count if isinstance(self._items, torchdata.IterableDataset) else 1
        info = WorkerInfo(worker.rank, count, base_seed + worker.rank, self._items, node or None)
        begun = Pass(worker, in_run.rank - worker.rank, self.length, common, info)
        with begun.active():
            for shuffler in self._shufflers:
                if hasattr(shuffler, "set_epoch"):
                    shuffler.set_epoch(worker.epoch)
            items = iter(_marking_columns(self._items, batches.ColumnList))
            first = list(itertools.islice(items, 1))
        begun.is_split = info.was_used_to_split
        begun.is_settled = is_torchs_sampler(self._items)
        if not (first or begun.is_split):
            raise ValueError(f"`data` is empty in epoch {worker.epoch}. Its __iter__ must start afresh on every call.")
        whole = items = reporting_order(itertools.chain(first, items), worker, node[0] if node else 0, begun.is_split)
        if self._group:
            items = iter(lambda: list(itertools.islice(whole, self._group)), [])
            items = (item for item in items if len(item) == self._group or not self._drop_last)
        begun.items = items
        return begun


class LoaderSource(IterableSource):
    """A DataLoader over an iterable dataset. Several workers take the place of its own processes."""

    def __init__(self, loader: torchdata.DataLoader, shufflers: Sequence) -> None:
        self._whole = StridedSource(loader, None, shufflers=shufflers)
        self._collate = loader.collate_fn
        self._shared = StridedSource(loader.dataset, None, loader.batch_size or 0, shufflers, loader.drop_last)  # type: ignore[arg-type]

    def open(self, worker: Worker, seed: int) -> tuple[Iterable, int | None]:
        if worker.count == 1:
            return self._whole.open(worker, seed)
        items, length = self._shared.open(worker, seed)
        return map(self._batch_of, items), length

    def begin_pass(self, worker: Worker, seed: int) -> Pass:
        begun = self._shared.begin_pass(worker, seed)
        begun.finish = self._batch_of
        return begun

    @property
    def length(self) -> int | None:
        return self._shared.length

    def _batch_of(self, samples: Any) -> Any:
        batch = self._collate(samples)
        is_columns = self._collate is torchdata.default_collate and type(batch) is list
        return batches.ColumnList(batch) if is_columns else batch

    def checksums(self) -> list[int] | None:
        return self._shared.checksums()

    def split_by_node(self, node: int, workers: Sequence[int]) -> None:
        self._shared.split_by_node(node, workers)


def _marking_columns(items: Iterable, kind: type) -> Iterable:
    """The lists that a DataLoader makes by default hold columns, though they look like lists of samples."""
    if not (isinstance(items, torchdata.DataLoader) and items.collate_fn is torchdata.default_collate):
        return items
    return (kind(batch) if type(batch) is list else batch for batch in items)


def length_of(items: Any) -> int | None:
    try:
        return len(items)
    except (TypeError, NotImplementedError):
        return None
