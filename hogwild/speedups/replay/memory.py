"""Gives each buffer of a graph a place. All graphs of a process use one block, since only one runs at a time."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hogwild.runtime.memory import aligned
from hogwild.speedups.codegen.plan import Generated
from hogwild.speedups.graph.graph import Graph, Operation, View
from hogwild.verify.refusal import Refusal

_SMALLEST_BLOCK = 1 << 20
_blocks: list[weakref.ref[Tensor]] = []


class Memory:
    def __init__(self, graph: Graph, operations: Sequence[Operation | Generated], kept: Iterable[View]) -> None:
        """The buffers of `kept` last for the whole step. Any other makes way once nothing reads it any more."""
        self._graph = graph
        self._offsets, size = _plan(graph, operations, {view.buffer for view in kept})
        self._block = _block_of(size)
        self._bytes = self._block.numpy()
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._tensors: dict[View, Tensor] = {}

    def tensor(self, view: View) -> Tensor:
        if view not in self._tensors:
            buffer = self._graph.buffers[view.buffer]
            offset = view.offset
            if buffer.owner is None:
                storage = self._storage(view.buffer)
            else:
                if buffer.owner.stride() != buffer.whole.strides:
                    raise Refusal("a tensor of the model has an unusual layout")
                storage = buffer.owner.untyped_storage()
                shift = int(buffer.owner.storage_offset()) - buffer.whole.offset
                offset += shift * buffer.whole.dtype.itemsize // view.dtype.itemsize
            empty = torch.empty(0, dtype=view.dtype, device="cpu")
            self._tensors[view] = empty.set_(storage, offset, view.shape, view.strides)
        return self._tensors[view]

    def address(self, buffer: int) -> int:
        """Of its first byte."""
        whole = self._graph.buffers[buffer].whole
        if self._graph.buffers[buffer].owner is None:
            return self._block.data_ptr() + self._offsets[buffer]
        return self.tensor(whole).data_ptr() - whole.offset * whole.dtype.itemsize

    def _storage(self, buffer: int) -> torch.UntypedStorage:
        """It cannot be resized, so a kernel that wants more room raises and does not move away in silence."""
        if buffer not in self._storages:
            start = self._offsets[buffer]
            size = self._graph.buffers[buffer].size
            self._storages[buffer] = torch.from_numpy(self._bytes[start : start + size]).untyped_storage()
        return self._storages[buffer]


def _plan(graph: Graph, operations: Sequence[Operation | Generated], kept: set[int]) -> tuple[dict[int, int], int]:
    """Each buffer's offset, and the size of all. Reuse keeps a step in the processor's cache."""
    last_use = {buffer: place for place, own in enumerate(operations) for buffer in own.reads | own.writes}
    offsets: dict[int, int] = defaultdict(int)
    free: dict[int, list[int]] = defaultdict(list)
    end = 0
    for place, used in enumerate([kept, *(own.reads | own.writes for own in operations)], -1):
        sizes = {buffer: aligned(graph.buffers[buffer].size) for buffer in used if graph.buffers[buffer].owner is None}
        for buffer, size in sizes.items():
            if buffer not in offsets and free[size]:
                offsets[buffer] = free[size].pop()
            elif buffer not in offsets:
                offsets[buffer] = end
                end += size
        for buffer, size in sizes.items():
            if buffer not in kept and last_use[buffer] == place:
                free[size].append(offsets[buffer])
    return offsets, end


def _block_of(size: int) -> Tensor:
    """A graph that needs more gets a new one of a power of two, so all together take under twice the largest."""
    block = _blocks[0]() if _blocks else None
    if block is None or len(block) < size:
        block = torch.empty(max(_SMALLEST_BLOCK, 1 << size.bit_length()), dtype=torch.uint8, device="cpu")
        _blocks[:] = [weakref.ref(block)]
    return block
