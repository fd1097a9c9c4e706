"""The other nodes of a run under torchrun, or the lack of them."""

import functools
import io
import os
import pickle
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from hogwild.runtime.process.cpus import available_cpus

T = TypeVar("T")
SILENCE_SECONDS = 120.0
"""A node that dies closes its sockets and is missed at once. One that falls silent is given this long."""
_ARRIVAL = timedelta(minutes=30)


class Nodes:
    """A single node. Every call that spans nodes must be made by all of them, in the same order.

    They exchange only tensors and plain values.
    """

    rank = 0
    count = 1

    def gather(self, value: T) -> list[T]:
        return [value]

    def from_leader(self, value: T) -> T:
        return value

    def add(self, tensor: Tensor) -> None:
        """Replace a tensor with its sum over all nodes."""

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Replace a tensor with that of one node."""

    def cpus(self) -> int:
        return available_cpus()


class _Cluster(Nodes):
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.rank = dist.get_rank(group)
        self.count = dist.get_world_size(group)

    def gather(self, value: T) -> list[T]:
        message = _pack(value)
        sizes = torch.zeros(self.count, dtype=torch.int64, device="cpu")
        sizes[self.rank] = len(message)
        self.add(sizes)
        padded = functional.pad(message, (0, int(sizes.max()) - len(message)))
        messages = [torch.empty_like(padded) for _ in range(self.count)]
        with self._naming_loss():
            dist.all_gather(messages, padded, self._group)
        return [_unpack(message[:size]) for message, size in zip(messages, sizes.tolist(), strict=True)]

    def from_leader(self, value: T) -> T:
        message = _pack(value if self.rank == 0 else None)
        size = torch.tensor(len(message), device="cpu")
        self.broadcast(size, 0)
        if self.rank:
            message = message.new_empty(int(size))
        self.broadcast(message, 0)
        return _unpack(message) if self.rank else value

    def add(self, tensor: Tensor) -> None:
        with self._naming_loss():
            dist.all_reduce(tensor, group=self._group)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if not tensor.numel():
            return
        whole = tensor.detach().cpu().contiguous()
        with self._naming_loss():
            dist.broadcast(whole.view(-1).view(torch.uint8), source, self._group)
        if self.rank != source and whole.data_ptr() != tensor.data_ptr() and 0 not in tensor.stride():
            tensor.detach().copy_(whole)

    def cpus(self) -> int:
        """Ranks on one host divide its CPUs, unless each is pinned to its own."""
        host_and_cpus = (
            socket.gethostname(),
            sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
        )
        return max(1, available_cpus() // self.gather(host_and_cpus).count(host_and_cpus))

    @contextmanager
    def _naming_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ConnectionError(
                f"node {self.rank} lost contact with another node, which failed or was silent for "
                f"{SILENCE_SECONDS:.0f} s. Its own output has the cause; `resume` goes on from the last checkpoint."
            ) from error


def _pack(value: object) -> Tensor:
    file = io.BytesIO()
    torch.save(value, file)
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def _unpack(message: Tensor) -> Any:
    """Unlike torch's own exchange of objects, it lets no peer run code here."""
    try:
        return torch.load(io.BytesIO(message.numpy().tobytes()), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TypeError(
            "a node sent more than tensors and plain values. Keep the state of the model and optimizer to those, "
            "or allow a class with torch.serialization.add_safe_globals."
        ) from error


def is_launched() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size() > 1
    return {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys() and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def joined() -> Iterator[Nodes]:
    """A gloo group of its own for the block, so that leaving it by an error tells the others."""
    if not is_launched():
        yield Nodes()
        return
    timeout = timedelta(seconds=SILENCE_SECONDS)
    hook = sys.excepthook
    if dist.is_initialized():
        group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))  # every rank is a member
    else:
        store, rank, count = _launcher_store()
        store = dist.PrefixStore(_agree_on_name(store, rank, count), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
        group = None
        sys.excepthook = hook  # torch wraps the hook each time
    nodes = _Cluster(group)
    try:
        yield nodes
    finally:
        dist.destroy_process_group(group)
        nodes._group = group = None  # the sockets close with the last reference, and a traceback holds `nodes`


@functools.cache
def _launcher_store() -> tuple[dist.Store, int, int]:
    return next(dist.rendezvous("env://", timeout=_ARRIVAL))


def _agree_on_name(store: dist.Store, rank: int, count: int) -> str:
    """A new name for the group's keys. The store outlives a restart, and gloo would dial dead addresses."""
    node_id = uuid.uuid4().hex
    if rank:
        store.set(f"hogwild/asks/{rank}", node_id)
        name = store.get(f"hogwild/answer/{node_id}").decode()
        store.set(f"hogwild/{name}/heard/{rank}", "")
        return f"hogwild/{name}"
    deadline = time.monotonic() + _ARRIVAL.total_seconds()
    for other in range(1, count):
        while not store.check([f"hogwild/{node_id}/heard/{other}"]):  # the first question may be a dead node's
            store.set(f"hogwild/answer/{store.get(f'hogwild/asks/{other}').decode()}", node_id)
            if time.monotonic() > deadline:
                raise TimeoutError(f"node {other} did not call train() within {_ARRIVAL}.")
            time.sleep(0.01)
    return f"hogwild/{node_id}"
