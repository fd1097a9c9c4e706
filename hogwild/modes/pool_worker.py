"""A pool's worker: it takes chunks of a call, and keeps the graphs that a backward pass may come for."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.parts.bindings import Bindings
from hogwild.runtime import internals, randomness
from hogwild.runtime.channel import Descriptor
from hogwild.runtime.errors import describe_exception
from hogwild.runtime.letters import Letter, LetterWriter, Mailbox, collect
from hogwild.runtime.memory import Segment
from hogwild.runtime.pickling import Parcel, pack_plain
from hogwild.runtime.usercode import ModuleGlobals

TICKET_BYTES = 4


@dataclass
class Call:
    """The letter holds a function and its items. A *leaf* is a resident or one of the letter's tensors."""

    number: int
    letter: Letter
    chunks: list[range]
    seed: int
    module_globals: ModuleGlobals
    grad_enabled: bool
    autocast: torch.dtype | None


class PoolService:
    def __init__(self, tickets: Descriptor, module_globals: ModuleGlobals, residents: list[Any]) -> None:
        self._rank = 0
        self._tickets, self._module_globals, self._module_count = tickets, module_globals, 0
        self._mailbox = Mailbox()
        self._delivered: Segment | None = None
        self._graphs: dict[int, tuple[dict[int, Tensor], dict[int, list[Tensor]]]] = {}
        self._item: int | None = None
        self.settle(residents)

    def sit(self, rank: int) -> None:
        self._rank = rank

    def settle(self, residents: list[Any]) -> None:
        """Take in the model, first of all, and the objects that letters will only point to."""
        self._residents = residents
        self._bindings = Bindings(residents[0])
        for resident in residents:
            if isinstance(resident, Tensor):
                internals.drop_tensor_hooks(resident)  # the caller runs them, once, on the whole gradient

    def answer(self, inbox: Segment, dropped: list[int], method: str, *arguments: Any) -> Parcel:
        """The mailbox, an answer for each chunk, and after an exception the item at fault and the traceback."""
        self._inbox, self._item, chunks, failure = inbox, None, {}, None
        self.forget(dropped)
        self._mailbox.clear()
        try:
            chunks = dict(getattr(self, f"_{method}")(*arguments))
            self._item = None
            self._bindings.keep_shared(sole_writer=False)
        except Exception as error:
            failure = self._item, describe_exception(error)
            while _next_ticket(self._tickets) is not None:  # spare the others the rest of a failed call
                pass
        held, self._delivered = self._delivered, self._mailbox.segment
        return pack_plain((self._mailbox.segment, chunks, failure), held)

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self._graphs.pop(number, None)

    def close(self) -> None:
        self._graphs.clear()

    def _gradients(self, call: Call) -> Iterator[tuple[int, Any]]:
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
            yield chunk, (notes, self._harvest(leaves))

    def _forward(self, call: Call) -> Iterator[tuple[int, Any]]:
        function, items, leaves = self._open(call)
        outputs: dict[int, list[Tensor]] = {}
        if call.grad_enabled:
            self._graphs[call.number] = leaves, outputs
        for chunk in self._my_chunks(call):
            results = []
            with torch.set_grad_enabled(call.grad_enabled), _autocast(call):
                for self._item in call.chunks[chunk]:
                    results.append(function(items[self._item]))
            writer = LetterWriter({}, reply=True)
            yield chunk, writer.write(results, self._mailbox)
            outputs[chunk] = writer.attachments

    def _backward(self, number: int, gradients: dict[int, dict[int, Any]]) -> Iterator[tuple[int, Any]]:
        leaves, outputs = self._graphs[number]
        for leaf in leaves.values():
            leaf.grad = None
        for chunk in outputs.keys() & gradients.keys():
            roots = [outputs[chunk][place] for place in gradients[chunk]]
            # The graph is kept: only the caller knows whether it will be asked for again.
            torch.autograd.backward(roots, [collect(slip) for slip in gradients[chunk].values()], retain_graph=True)
            yield chunk, self._harvest(leaves)

    def _open(self, call: Call) -> tuple[Any, Sequence[Any], dict[int, Tensor]]:
        leaves = {place: each for place, each in enumerate(self._residents) if needs_gradient(each)}
        tensors: list[Tensor] = []
        for slip, (tracked, is_leaf, is_parameter) in zip(call.letter.slips, call.letter.kinds, strict=True):
            tensor = collect(slip).clone()
            tensor = nn.Parameter(tensor, tracked) if is_parameter else tensor.requires_grad_(tracked)
            if tracked:
                leaves[len(self._residents) + len(tensors)] = tensor
            tensors.append(tensor if is_leaf else tensor.clone())  # autograd forbids writing into a leaf
        for leaf in leaves.values():
            leaf.grad = None
        function, items = call.letter.open(tensors, self._residents)
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self._module_globals.apply()
        call.module_globals.apply()
        return function, items, leaves

    def _my_chunks(self, call: Call) -> Iterator[int]:
        chunk: int | None = self._rank
        while chunk is not None:
            # Draws and sums go by chunk, so it does not matter which worker was free to take it.
            randomness.seed_all(randomness.derive_seed(call.seed, chunk))
            yield chunk
            chunk = _next_ticket(self._tickets)

    def _harvest(self, leaves: dict[int, Tensor]) -> dict[int, Any]:
        slips = {}
        for place, leaf in leaves.items():
            if leaf.grad is not None:
                slips[place], leaf.grad = self._mailbox.put(leaf.grad), None
        return slips


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _next_ticket(tickets: Descriptor) -> int | None:
    """A pipe gives each ticket to one reader, and a reader that dies holds no lock."""
    try:
        ticket = os.read(tickets.number, TICKET_BYTES)
    except BlockingIOError:
        return None
    return int.from_bytes(ticket) if ticket else None


def _autocast(call: Call) -> Any:
    return torch.autocast("cpu", call.autocast) if call.autocast else nullcontext()
