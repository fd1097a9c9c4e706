"""The caller's side of a pool: keeps the workers' model current, and spreads a call over them."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.errors import WorkerError
from hogwild.jit.check.snapshot import Snapshot
from hogwild.pool.service import CHUNK_NUMBER_BYTES, Answer, Call, PoolService, T
from hogwild.runtime import internals, memory, randomness, shared_storages
from hogwild.runtime.channel import Descriptor
from hogwild.runtime.process.handles import Process
from hogwild.runtime.process.manager import ProcessManager
from hogwild.runtime.process.service import Constructor, R, Request
from hogwild.runtime.serialization import cloning, reachable
from hogwild.runtime.serialization.messages import Handles, MessageWriter, TensorBuffer
from hogwild.runtime.serialization.module_state import ModuleGlobals
from hogwild.runtime.serialization.payload import naming_unpicklable, pack, pack_plain

PRELOAD = ["hogwild.pool.service"]
MOST_CHUNKS = 1024
"""Their numbers are queued before anyone reads, and the smallest pipe holds 4 KB."""
_SHRINKING = 1.5
"""Each chunk costs a backward pass and a copy of the gradient, so the first takes two thirds of a worker's share."""


def shrinking_chunks(count: int, workers: int) -> list[range]:
    """Large chunks first and small ones last, so that workers end together whatever an item costs."""
    chunks = []
    start = 0
    while start < count:
        size = max(math.ceil((count - start) / (_SHRINKING * workers)), math.ceil(count / MOST_CHUNKS))
        chunks.append(range(start, min(count, start + size)))
        start = chunks[-1].stop
    return chunks


def add_up(gradients: Iterable[Handles]) -> dict[int, Tensor]:
    """The sum for each leaf, in the order given and in memory of its own."""
    parts: dict[int, list[Tensor]] = {}
    for handles in gradients:
        for index, tensor in handles.read(copy=False).items():
            parts.setdefault(index, []).append(tensor)
    return {index: _sum(tensors) for index, tensors in parts.items()}


def _sum(tensors: list[Tensor]) -> Tensor:
    if len(tensors) > 1 and all(
        tensor.is_sparse and tensor.sparse_dim() == tensors[0].sparse_dim() for tensor in tensors
    ):
        indices, values = zip(*map(internals.sparse_parts, tensors), strict=True)  # adding would copy all at each part
        return torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), tensors[0].shape, check_invariants=False, device="cpu"
        )
    first, *rest = sorted(tensors, key=lambda gradient: gradient.is_sparse)  # sparse adds into dense, not the reverse
    total = first.clone()
    for tensor in rest:
        total += tensor
    return total


class Dispatcher:
    def __init__(
        self,
        model: nn.Module,
        count: int,
        threads: int = 1,
        extras: Sequence[Any] = (),
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`extras` are sent once, as the model is. `check` is as for `ProcessManager`."""
        self.model = model
        self.count = count
        self._extras = extras
        self.manager = ProcessManager(threads, PRELOAD, check)
        self.workers: list[Process[PoolService]] = []
        self._moved: list[shared_storages.Moved] = []
        self._preloaded: list[Any] = []
        self._places: dict[int, int] = {}
        # The reading end is kept, so that queueing a chunk never meets a closed pipe.
        self._queue_reader, self._queue = _pipe()
        self._fingerprint = Snapshot([], _is_private)
        self._buffer = TensorBuffer()
        self._inboxes: dict[Process, memory.Segment] = {}
        self._delivered: dict[Process, memory.Segment] = {}
        self._dropped: list[int] = []
        self._numbers = itertools.count()
        self._owner = os.getpid()
        self.models_sent = 0
        """How often the caller has changed more of the model than its values."""
        self._sent: list[Tensor] = []

    def make_ready(self) -> None:
        """Start the workers, or send them the model again if the caller has changed more than its values."""
        if self.workers and not self._fingerprint.changed():
            return
        self.manager.warm_up()
        self.models_sent += bool(self.workers)
        storages = cloning.storages_of(self.model)
        current = set(map(id, storages))
        self._moved = [pair for pair in self._moved if id(pair[0]) in current] + shared_storages.share(storages)
        self._preloaded = [self.model, *cloning.pieces_of(self.model)[1:], *self._extras]
        self._places = {id(known): index for index, known in enumerate(self._preloaded)}
        if self.workers:
            with naming_unpicklable({"model": self.model}):
                self._exchange(self.workers, Request(PoolService.preload, self._preloaded).packed(pack))
        else:
            self._start()
        self._fingerprint = Snapshot(reachable.walk({"model": self.model}), _is_private)

    def write(self, function: Callable, items: Sequence[Any], chunks: list[range]) -> tuple[Call, list[Any]]:
        """A call, and the caller's own object for each of its leaves."""
        self.make_ready()
        self._buffer.clear()
        writer = MessageWriter(self._places)
        message = writer.write((function, items), self._buffer)
        self._sent = writer.attachments
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        settings = (ModuleGlobals.capture(names=writer.modules), torch.is_grad_enabled(), autocast)
        call = Call(next(self._numbers), message, chunks, randomness.draw_seed(), *settings)
        return call, [*self._preloaded, *writer.attachments]

    def spread(
        self, method: Callable[[PoolService, Call], Iterator[tuple[int, T]]], call: Call, noun: str, keys: Sequence = ()
    ) -> list[T]:
        """The answer for each chunk, in order. An error names its item by `noun` and its key or place."""
        workers = self.workers[: len(call.chunks)]
        later = range(len(workers), len(call.chunks))  # each worker starts on the chunk of its rank
        os.write(self._queue.number, b"".join(chunk.to_bytes(CHUNK_NUMBER_BYTES) for chunk in later))
        return self._ask(
            workers, lambda index: f"{noun} {keys[index] if keys else index!r}", partial(_with_call, method, call)
        )

    def backward(
        self, number: int, holders: Sequence[Process], gradients: dict[int, dict[int, Tensor]]
    ) -> dict[int, Tensor]:
        if not all(worker in self.workers for worker in holders):
            raise RuntimeError(
                "the graph of this pool.map was in workers that have ended. Call backward inside the `with` block."
            )
        self._buffer.clear()
        handles = {chunk: self._buffer.put(chunk_gradients.items()) for chunk, chunk_gradients in gradients.items()}
        return add_up(self._ask(holders, str, partial(PoolService.backward, number=number, gradients=handles)))

    def forget(self, number: int, holders: Sequence[Process], urgent: bool) -> None:
        """Free a graph. Unless it is `urgent`, word of that goes with the next call and wakes nobody."""
        if os.getpid() != self._owner:  # a fork of the caller drops its copies too
            return
        if not urgent:
            self._dropped.append(number)
            return
        for worker in holders:
            worker.notify(Request(PoolService.forget, [number]).packed(pack_plain))

    def close(self, gently: bool = True) -> None:
        try:
            self.manager.close() if gently else self.manager.kill()
        finally:
            self.workers = []
            self._inboxes = {}
            self._delivered = {}
            shared_storages.unshare(self._moved)
            self._moved = []

    def _start(self) -> None:
        self._queue_reader, self._queue = _pipe()  # workers that were killed may have left chunks in the last
        constructor = Constructor(PoolService, self._queue_reader, ModuleGlobals.capture(), self._preloaded)
        with naming_unpicklable({"model": self.model}):
            payload = constructor.pack()
        try:
            workers = [self.manager.start(f"worker {rank}", rank, payload) for rank in range(self.count)]
            self.manager.wait(workers)
            for rank, worker in enumerate(workers):
                worker.notify(Request(PoolService.set_rank, rank))
        except BaseException:
            self.manager.kill()
            raise
        self.workers = workers

    def _ask(
        self,
        workers: Sequence[Process],
        name_item: Callable[[int], str],
        work: Callable[[PoolService], Iterator[tuple[int, T]]],
    ) -> list[T]:
        dropped = self._dropped
        self._dropped = []
        for bystander in self.workers[len(workers) :] if dropped else []:
            bystander.notify(Request(PoolService.forget, dropped).packed(pack_plain))
        segment = self._buffer.segment
        held = all(self._delivered.get(worker) is segment for worker in workers)
        request: Request[PoolService, Answer] = Request(PoolService.answer, segment, dropped, work)
        request.packed(partial(pack_plain, held=segment if held else None))
        answers: dict[int, T] = {}
        failures = []
        written: list[Handles] = []
        for worker, answer in zip(workers, self._exchange(workers, request), strict=True):
            self._inboxes[worker] = answer.segment
            self._delivered[worker] = segment
            answers |= answer.chunks
            if answer.written:
                written.append(answer.written)
            if answer.failure:
                item, text = answer.failure
                where = "" if item is None else f" on {name_item(item)}"
                failures.append((item or 0, worker.rank, f"{worker.name} failed{where} with {text}"))
        sent = self._sent
        self._sent = []
        if failures:
            _, rank, message = min(failures)
            raise WorkerError(message, rank)
        _copy_back(written, sent)
        return [answers[chunk] for chunk in sorted(answers)]

    def _exchange(self, workers: Sequence[Process], request: Request[PoolService, R]) -> list[R]:
        try:
            futures = [worker.call(request) for worker in workers]
            self.manager.wait(workers)
            return [future.value for future in futures]
        except BaseException:
            # After a death or Ctrl-C the others are in mid-call. The next call starts fresh ones.
            self.workers = []
            self.manager.kill()
            raise


def _copy_back(written: list[Handles], originals: list[Tensor]) -> None:
    """Give the caller's tensors the entries that workers have changed in their copies."""
    copies: dict[int, list[Tensor]] = {}
    for handles in written:
        for index, tensor in handles.read(copy=False).items():
            copies.setdefault(index, []).append(tensor)
    for index, written_copies in copies.items():
        original = originals[index]
        if original.grad_fn is not None or original.layout != torch.strided:  # part of a graph, as after relu_()
            continue
        masks = [copy.ne(original) & ~(copy.isnan() & original.isnan()) for copy in written_copies]
        if torch.stack(masks).sum(0).gt(1).any():
            raise RuntimeError(
                f"several workers changed the same entries of a tensor of shape {tuple(original.shape)} that came "
                "with the call, each in a copy of its own. Return the values, or make it a buffer of the model."
            )
        for copy, mask in zip(written_copies, masks, strict=True):
            original.detach().copy_(copy.where(mask, original.detach()))


def _pipe() -> tuple[Descriptor, Descriptor]:
    reader, writer = map(Descriptor, os.pipe())
    os.set_blocking(reader.number, False)
    return reader, writer


def _with_call(method: Callable[[PoolService, Call], T], call: Call, service: PoolService) -> T:
    return method(service, call)


def _is_private(tensor: Tensor) -> bool:
    return not memory.is_shared(tensor.untyped_storage())
