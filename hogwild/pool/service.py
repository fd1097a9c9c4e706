"""A pool's worker: it takes chunks of a call, and keeps the graphs that a backward pass may come for."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from hogwild.model.bindings import Bindings
from hogwild.runtime import internals, randomness
from hogwild.runtime.channel import Descriptor
from hogwild.runtime.memory import Segment
from hogwild.runtime.process.failures import describe_exception
from hogwild.runtime.process.service import Service
from hogwild.runtime.serialization.messages import Handles, MessageWriter, TensorBuffer, TensorMessage
from hogwild.runtime.serialization.module_state import ModuleGlobals
from hogwild.runtime.serialization.payload import Payload, pack_plain

T = TypeVar("T")
CHUNK_NUMBER_BYTES = 4


@dataclass
class Call:
    """The message holds a function and its items. Its leaves are the preloaded objects, then its own tensors."""

    number: int
    message: TensorMessage
    chunks: list[range]
    seed: int
    module_globals: ModuleGlobals
    grad_enabled: bool
    autocast: torch.dtype | None


@dataclass
class Answer(Generic[T]):
    segment: Segment
    """The worker's buffer, which holds the tensors of `chunks`."""
    chunks: dict[int, T]
    failure: tuple[int | None, str] | None
    """After an exception, the item at fault and the traceback."""
    written: Handles | None
    """The call's tensors that this worker has changed in place, by their place in its message."""


class PoolService(Service):
    def __init__(self, queue: Descriptor, module_globals: ModuleGlobals, preloaded: list[Any]) -> None:
        self._rank = 0
        self._queue = queue
        self._module_globals = module_globals
        self._module_count = 0
        self._buffer = TensorBuffer()
        self._delivered: Segment | None = None
        self._graphs: dict[int, tuple[dict[int, Tensor], dict[int, list[Tensor]]]] = {}
        self._item: int | None = None
        self._inbox: Segment | None = None
        self._preloaded, self._bindings = _take_in(preloaded)
        self._copies: list[Tensor] = []

    def set_rank(self, rank: int) -> None:
        self._rank = rank

    def preload(self, preloaded: list[Any]) -> None:
        self._preloaded, self._bindings = _take_in(preloaded)

    def answer(
        self, inbox: Segment, dropped: list[int], work: "Callable[[PoolService], Iterator[tuple[int, T]]]"
    ) -> Answer[T]:
        """`work` is `gradients`, `forward` or `backward` with its arguments. `inbox` is kept, to stay mapped."""
        self._inbox = inbox
        self._item = None
        chunks = {}
        failure = None
        self.forget(dropped)
        self._buffer.clear()
        self._copies = []
        written = None
        try:
            chunks = dict(work(self))
            self._item = None
            self._bindings.keep_shared(sole_writer=False)
            changed = [(index, copy) for index, copy in enumerate(self._copies) if internals.write_count(copy)]
            if changed:
                written = self._buffer.put((index, copy.detach()) for index, copy in changed)
        except Exception as error:
            failure = self._item, describe_exception(error)
            while _next_chunk(self._queue) is not None:  # spare the others the rest of a failed call
                pass
        return Answer(self._buffer.segment, chunks, failure, written)

    def pack_reply(self, reply: object) -> Payload:
        if not isinstance(reply, Answer):
            return pack_plain(reply)
        held = self._delivered
        self._delivered = reply.segment
        return pack_plain(reply, held)

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self._graphs.pop(number, None)

    def close(self) -> None:
        self._graphs.clear()

    def gradients(self, call: Call) -> Iterator[tuple[int, tuple[list, Handles]]]:
        """For each chunk: what the function noted of each item, and the sum of its losses' gradients."""
        function, items, leaves = self._open(call)
        for chunk in self._my_chunks(call):
            notes = []
            for self._item in call.chunks[chunk]:
                with _autocast(call):
                    loss, note = function(items[self._item])
                notes.append(note)
                if loss is not None and loss.requires_grad:
                    loss.backward()
            yield chunk, (notes, self._take_gradients(leaves))

    def forward(self, call: Call) -> Iterator[tuple[int, TensorMessage]]:
        function, items, leaves = self._open(call)
        outputs: dict[int, list[Tensor]] = {}
        if call.grad_enabled:
            self._graphs[call.number] = leaves, outputs
        for chunk in self._my_chunks(call):
            results = []
            with torch.set_grad_enabled(call.grad_enabled), _autocast(call):
                for self._item in call.chunks[chunk]:
                    results.append(function(items[self._item]))
            if all(type(result) is Tensor for result in results):  # the usual results need no pickler
                message = TensorMessage.of(None, results, self._buffer)
                outputs[chunk] = results
            else:
                writer = MessageWriter({}, reply=True)
                message = writer.write(results, self._buffer)
                outputs[chunk] = writer.attachments
            yield chunk, message

    def backward(self, number: int, gradients: dict[int, Handles]) -> Iterator[tuple[int, Handles]]:
        leaves, outputs = self._graphs[number]
        for leaf in leaves.values():
            leaf.grad = None
        for chunk in outputs.keys() & gradients.keys():
            chunk_gradients = gradients[chunk].read(copy=False)
            # The graph is kept: only the caller knows whether it will be asked for again.
            torch.autograd.backward(
                [outputs[chunk][index] for index in chunk_gradients], list(chunk_gradients.values()), retain_graph=True
            )
            yield chunk, self._take_gradients(leaves)

    def _open(self, call: Call) -> tuple[Any, Sequence[Any], dict[int, Tensor]]:
        leaves = {index: known for index, known in enumerate(self._preloaded) if needs_gradient(known)}
        tensors: list[Tensor] = []
        for tensor, (tracked, is_leaf, is_parameter) in zip(
            call.message.copy_tensors(), call.message.kinds, strict=True
        ):
            tensor = nn.Parameter(tensor, tracked) if is_parameter else tensor.requires_grad_(tracked)
            if tracked:
                leaves[len(self._preloaded) + len(tensors)] = tensor
            tensors.append(tensor if is_leaf else tensor.clone())  # autograd forbids writing into a leaf
        for leaf in leaves.values():
            leaf.grad = None
        self._copies = tensors
        function, items = call.message.open(tensors, self._preloaded)
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self._module_globals.apply()
        call.module_globals.apply()
        return function, items, leaves

    def _my_chunks(self, call: Call) -> Iterator[int]:
        chunk: int | None = self._rank
        while chunk is not None:
            # Draws and sums go by chunk, so it does not matter which worker was free to take it.
            randomness.seed_started(randomness.derive_seed(call.seed, chunk))
            yield chunk
            chunk = _next_chunk(self._queue)

    def _take_gradients(self, leaves: dict[int, Tensor]) -> Handles:
        found = [(index, leaf.grad) for index, leaf in leaves.items() if leaf.grad is not None]
        for index, _ in found:
            leaves[index].grad = None
        return self._buffer.put(found)


def _take_in(preloaded: list[Any]) -> tuple[list[Any], Bindings]:
    """The model comes first, then the other objects that messages will only point to."""
    for known in preloaded:
        if isinstance(known, Tensor):
            internals.drop_tensor_hooks(known)  # the caller runs them, once, on the whole gradient
    return preloaded, Bindings(preloaded[0])


def needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _next_chunk(queue: Descriptor) -> int | None:
    """A pipe gives each chunk's number to one reader, and a reader that dies holds no lock."""
    try:
        number = os.read(queue.number, CHUNK_NUMBER_BYTES)
    except BlockingIOError:
        return None
    return int.from_bytes(number) if number else None


def _autocast(call: Call) -> AbstractContextManager:
    return torch.autocast("cpu", call.autocast) if call.autocast else nullcontext()
