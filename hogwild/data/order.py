"""Checks that workers which each keep a part of one sequence all see the same sequence."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.context import Worker
from hogwild.runtime import randomness
from hogwild.runtime.internals import has_values
from hogwild.runtime.process.child import notify_caller
from hogwild.runtime.serialization import reachable

_FIRST_ITEMS = 256
_LATER_STRIDE = 31
_MOST_ITEMS = 4096


@dataclass
class OrderSample:
    """What one worker has read of an epoch: a checksum for each field of some of the items."""

    epoch: int
    items: list[tuple[int, ...]]
    length: int | None
    """None if the epoch has not ended."""
    part: int
    """The node, if each has data of its own."""
    own_shard: int | None
    """The worker, if the dataset has split itself."""


def reporting_order(items: Iterable, worker: Worker, part: int, is_split: bool) -> Iterator:
    """The same items. Samples of them go to the caller, in the first epochs and ever more rarely after them."""
    if worker.count == 1 or worker.epoch & (worker.epoch - 1):
        yield from items
        return
    sums: list[tuple[int, ...]] = []
    length = 0
    shard = worker.rank if is_split else None
    for length, item in enumerate(items, 1):
        if length <= _FIRST_ITEMS or (length % _LATER_STRIDE == 0 and len(sums) < _MOST_ITEMS):
            sums.append(tuple(checksums(item)))
            if len(sums) in (_FIRST_ITEMS, _MOST_ITEMS):
                notify_caller(OrderSample(worker.epoch, sums, None, part, shard))
        yield item
    notify_caller(OrderSample(worker.epoch, sums, length, part, shard))


class OrderCheck:
    """In the caller. It compares each sample with the first of its kind."""

    def __init__(self) -> None:
        self.samples: dict[tuple[int, int, int | None], OrderSample] = {}

    def add(self, sample: OrderSample) -> None:
        first = self.samples.setdefault(
            (sample.part, sample.epoch, len(sample.items) if sample.length is None else None), sample
        )
        if sample.own_shard is not None:
            if first.own_shard != sample.own_shard and first.items == sample.items and len(set(sample.items)) > 8:
                raise ValueError(
                    "`data` reads `id` and `num_workers` from get_worker_info(), but gave all workers the same. "
                    "Let it keep only that worker's part, or not read them."
                )
            return
        if first.length != sample.length or not _same_order(first.items, sample.items, sample.length is not None):
            raise ValueError(
                f"`data` came in another order in each worker in epoch {sample.epoch}, so some samples would be "
                "trained twice and others never. Shuffle with the global generators of torch, NumPy or `random`, or "
                "with a fixed seed; or pass a function data(worker) that gives each worker its own part."
            )


def _same_order(first: list[tuple[int, ...]], second: list[tuple[int, ...]], ended: bool) -> bool:
    """Items that only differ, as after an unseeded augmentation or in an endless synthetic stream, are no fault."""
    if first == second:
        return True
    distinct = [{item for item, count in Counter(order).items() if count == 1} for order in (first, second)]
    moved = sum(
        ours != theirs and ours in distinct[0] and ours in distinct[1]
        for ours, theirs in zip(first, second, strict=True)
    )
    if moved and (ended or len(distinct[0]) == len(first)):
        return False
    fields = zip(zip(*first, strict=False), zip(*second, strict=False), strict=False)
    # A field that agrees shows the order to be the same, unless it is constant but for a shorter last batch.
    return not ended or any(ours == theirs and len(set(ours[:-1])) > 1 for ours, theirs in fields)


def checksums(item: Any) -> Iterator[int]:
    if isinstance(item, Tensor) and item.layout == torch.sparse_csr:
        item = item.col_indices()
    if isinstance(item, Tensor) and has_values(item):
        item = item.detach().reshape(-1)[:: item.numel() // 1024 | 1].cpu().tolist()
    elif isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
        item = np.asarray(item).flat[:: item.size // 1024 | 1].tobytes()
    if isinstance(item, bytes):
        yield zlib.crc32(item)
    elif isinstance(item, int | float | str) or (
        type(item) is list and all(type(part) in (int, float) for part in item)
    ):
        yield zlib.crc32(ascii(item).encode())
    elif isinstance(item, tuple | list | Mapping):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from checksums(part)
    elif hasattr(item, "__dict__"):
        yield from checksums(
            [
                attribute
                for attribute in vars(item).values()
                if not hasattr(attribute, "__dict__") or isinstance(attribute, Tensor)
            ]
        )


def checksums_of_state(dataset: object) -> Iterator[int]:
    """Of the plain values that it holds, such as its rank or the names of its files."""
    for node in reachable.walk({"": dataset}, _FIRST_ITEMS, skip=_is_no_setting):
        for _, value in islice(reachable.contents(node.value), _FIRST_ITEMS):
            if isinstance(value, int | str | Tensor | np.ndarray):
                yield from checksums(value)


def _is_no_setting(value: object) -> bool:
    return isinstance(value, randomness.Generator | type)
