"""The caller's side of a pool: keeps the workers' model current, and spreads a call over them."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.modes.pool_worker import TICKET_BYTES, Call, PoolService
from hogwild.parts.bindings import Fingerprint
from hogwild.runtime import cloning, memory, randomness
from hogwild.runtime.channel import Descriptor
from hogwild.runtime.crew import Crew, Process, recipe
from hogwild.runtime.errors import WorkerError
from hogwild.runtime.letters import LetterWriter, Mailbox, collect
from hogwild.runtime.pickling import blaming, pack, pack_plain
from hogwild.runtime.usercode import ModuleGlobals

PRELOAD = ["hogwild.modes.pool_worker"]
MOST_CHUNKS = 1024
"""Their tickets are written before anyone reads, and the smallest pipe holds 4 KB."""


def shrinking_chunks(count: int, workers: int) -> list[range]:
    """Large chunks first and single items last, so that workers end together whatever an item costs."""
    chunks, start = [], 0
    while start < count:
        size = max(-(-(count - start) // (2 * workers)), -(-count // MOST_CHUNKS))
        chunks.append(range(start, min(count, start + size)))
        start = chunks[-1].stop
    return chunks


def add_up(gradients: Iterable[dict[int, Any]]) -> dict[int, Tensor]:
    """The sum for each leaf, in the order given and in memory of its own."""
    parts: dict[int, list[Tensor]] = {}
    for slips in gradients:
        for place, slip in slips.items():
            parts.setdefault(place, []).append(collect(slip))
    return {place: _sum(tensors) for place, tensors in parts.items()}


def _sum(tensors: list[Tensor]) -> Tensor:
    first, *rest = sorted(tensors, key=lambda each: each.is_sparse)  # sparse adds into dense, not the reverse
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
        """`extras` are sent once, as the model is. `check` is as for `Crew`."""
        self.model, self.count, self._extras = model, count, extras
        self.crew = Crew(threads, PRELOAD, check)
        self.workers: list[Process] = []
        self._moved: list[Any] = []
        self._fingerprint = Fingerprint(model)
        self._mailbox = Mailbox()
        self._inboxes: dict[Process, memory.Segment] = {}
        self._delivered: dict[Process, memory.Segment] = {}
        self._dropped: list[int] = []
        self._numbers = itertools.count()
        self._owner = os.getpid()

    def make_ready(self) -> None:
        """Start the workers, or send them the model again if the caller has changed more than its values."""
        if self.workers and self._fingerprint.matches():
            return
        self.crew.warm_up()
        storages = cloning.storages_of(self.model)
        current = set(map(id, storages))
        self._moved = [pair for pair in self._moved if id(pair[0]) in current] + memory.share(storages)
        self._residents = [self.model, *cloning.pieces_of(self.model)[1:], *self._extras]
        self._places = {id(resident): place for place, resident in enumerate(self._residents)}
        if self.workers:
            with blaming({"model": self.model}):
                self._exchange([(worker, pack(("settle", [self._residents]))) for worker in self.workers])
        else:
            self._start()
        self._fingerprint = Fingerprint(self.model)

    def write(self, function: Callable, items: Sequence[Any], chunks: list[range]) -> tuple[Call, list[Any]]:
        """A call, and the caller's own object for each of its leaves."""
        self.make_ready()
        self._mailbox.clear()
        writer = LetterWriter(self._places)
        letter = writer.write((function, items), self._mailbox)
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        settings = (ModuleGlobals.capture(names=writer.modules), torch.is_grad_enabled(), autocast)
        call = Call(next(self._numbers), letter, chunks, randomness.draw_seed(), *settings)
        return call, [*self._residents, *writer.attachments]

    def spread(self, method: str, call: Call, noun: str, keys: Sequence[Any] = ()) -> list[Any]:
        """The answer for each chunk, in order. An error names its item by `noun` and its key or place."""
        workers = self.workers[: len(call.chunks)]
        later = range(len(workers), len(call.chunks))  # each worker starts on the chunk of its rank
        os.write(self._tickets.number, b"".join(chunk.to_bytes(TICKET_BYTES) for chunk in later))
        return self._ask(workers, lambda place: f"{noun} {keys[place] if keys else place!r}", method, call)

    def backward(
        self, number: int, holders: Sequence[Process], gradients: dict[int, dict[int, Tensor]]
    ) -> dict[int, Tensor]:
        if not all(worker in self.workers for worker in holders):
            raise RuntimeError(
                "the graph of this pool.map was in workers that have ended. Call backward inside the `with` block."
            )
        self._mailbox.clear()
        slips = {
            chunk: {place: self._mailbox.put(each) for place, each in own.items()} for chunk, own in gradients.items()
        }
        return add_up(self._ask(holders, str, "backward", number, slips))

    def forget(self, number: int, holders: Sequence[Process], urgent: bool) -> None:
        """Free a graph. Unless it is `urgent`, word of that goes with the next call and wakes nobody."""
        if os.getpid() != self._owner:  # a fork of the caller drops its copies too
            return
        if not urgent:
            self._dropped.append(number)
            return
        for worker in holders:
            worker.notify(pack_plain(("forget", [[number]])))

    def close(self, gently: bool = True) -> None:
        try:
            self.crew.close() if gently else self.crew.kill()
        finally:
            self.workers = []
            self._inboxes, self._delivered = {}, {}
            memory.unshare(self._moved)
            self._moved = []

    def _start(self) -> None:
        tickets, self._tickets = map(Descriptor, os.pipe())
        os.set_blocking(tickets.number, False)
        self._tickets_end = tickets  # kept, so that writing a ticket never meets a closed pipe
        with blaming({"model": self.model}):
            parcel = recipe(PoolService, tickets, ModuleGlobals.capture(), self._residents, model=self.model)
        try:
            workers = [self.crew.start(f"worker {rank}", rank, parcel) for rank in range(self.count)]
            self.crew.wait(workers)
            for worker in workers:
                worker.notify(pack(("sit", [worker.rank])))
        except BaseException:
            self.crew.kill()
            raise
        self.workers = workers

    def _ask(self, workers: Sequence[Process], name_item: Callable[[int], str], *arguments: Any) -> list[Any]:
        dropped, self._dropped = self._dropped, []
        for bystander in self.workers[len(workers) :] if dropped else []:
            bystander.notify(pack_plain(("forget", [dropped])))
        segment = self._mailbox.segment
        held = all(self._delivered.get(worker) is segment for worker in workers)
        parcel = pack_plain(("answer", (segment, dropped, *arguments)), segment if held else None)
        replies = self._exchange([(worker, parcel) for worker in workers])
        answers: dict[int, Any] = {}
        failures = []
        for worker, (inbox, chunks, failure) in zip(workers, replies, strict=True):
            self._inboxes[worker], self._delivered[worker] = inbox, segment
            answers |= chunks
            if failure:
                item, text = failure
                where = "" if item is None else f" on {name_item(item)}"
                failures.append((item or 0, worker.rank, f"{worker.name} failed{where} with {text}"))
        if failures:
            _, rank, message = min(failures)
            raise WorkerError(message, rank)
        return [answers[chunk] for chunk in sorted(answers)]

    def _exchange(self, calls: Sequence[tuple[Process, Any]]) -> list[Any]:
        try:
            for worker, parcel in calls:
                worker.send(parcel)
            return self.crew.wait(worker for worker, _ in calls)
        except BaseException:
            # After a death or Ctrl-C the others are in mid-call. The next call starts fresh ones.
            self.workers = []
            self.crew.kill()
            raise
