"""Lets an iterable dataset that splits itself, by `get_worker_info()` or by rank, read only this worker's part."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from hogwild.runtime import internals


@dataclass
class WorkerInfo:
    """What `get_worker_info()` returns. A dataset that asks both who it is and how many there are splits itself."""

    place: int
    count: int
    seed: int
    dataset: Any
    node: tuple[int, int] | None
    """The rank and the number of nodes, if the dataset splits itself by them too."""
    _asked: set[str] = field(default_factory=set)

    @property
    def id(self) -> int:
        self._asked.add("id")
        return self.place

    @property
    def num_workers(self) -> int:
        self._asked.add("num_workers")
        return self.count

    @property
    def rng(self) -> None:
        return None

    @property
    def was_used_to_split(self) -> bool:
        return len(self._asked) == 2

    @contextmanager
    def active(self) -> Iterator[None]:
        with internals.as_loader_worker(self if self.count > 1 else None), internals.as_rank(self.node):
            yield


@contextmanager
def noting_rank() -> Iterator[set[int]]:
    """Gives a set that holds this node's rank if code in the block asks for it, from torch or the environment."""
    ranks: set[int] = set()
    reads_variable = type(os.environ).__getitem__.__code__

    def watch(frame: FrameType, event: str, _: object) -> None:
        asks_environment = frame.f_code is reads_variable and frame.f_locals.get("key") == "RANK"
        if event == "call" and (asks_environment or frame.f_code.co_name == "get_rank"):
            ranks.add(torch.distributed.get_rank())

    outer = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield ranks
    finally:
        sys.setprofile(outer)
