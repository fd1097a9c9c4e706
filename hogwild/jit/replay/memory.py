"""Gives each buffer of a plan an address. All plans of a thread use one block, since only one runs at a time."""

import bisect
import contextlib
import mmap
import threading
import weakref
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from hogwild.jit.capture.graph import View
from hogwild.jit.codegen.plan import Plan
from hogwild.runtime.memory import aligned

_HUGE_PAGE = 1 << 21
_LARGE_BLOCK = 1 << 25
_SLACK = 64
"""Behind each buffer. A tile may read that far, and buffers of one size then fall into different sets of the cache."""
_thread = threading.local()


class _Block:
    """Only the pages that are touched take memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self._pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # a kernel may be built without them
                self._pages.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(self._pages, np.uint8)
        self.bytes = whole[-whole.ctypes.data % _HUGE_PAGE :]
        self.address = self.bytes.ctypes.data

    def release(self) -> None:
        if self.used >= _LARGE_BLOCK:
            self._pages.madvise(mmap.MADV_DONTNEED)


def release_block() -> None:
    """Before an eager call, which would otherwise double the peak of a large step."""
    block = _thread.block() if hasattr(_thread, "block") else None
    if block:
        block.release()


def _block_of(size: int) -> _Block:
    """A plan that needs more gets a new one with room to spare, so all together take under twice the largest."""
    block = _thread.block() if hasattr(_thread, "block") else None
    if block is None or block.size < size:
        release_block()
        block = _Block(max(_HUGE_PAGE, 2 << size.bit_length()))
        _thread.block = weakref.ref(block)
    block.used = max(block.used, size)
    return block


class Layout:
    """Each buffer's offset in the block. A buffer makes way once nothing reads it, which keeps a step in the cache."""

    def __init__(self, plan: Plan) -> None:
        graph = plan.graph
        uses = [{view.buffer for view in graph.inputs if view} | graph.kept]
        uses += [(step.reads | step.writes) - graph.outside.keys() for step in plan.steps]
        last_use = {buffer: index for index, used in enumerate(uses) for buffer in used}
        self.offsets: dict[int, int] = {}
        self.size = 0
        self._free: list[tuple[int, int]] = []
        for index, used in enumerate(uses):
            sizes = {buffer: aligned(plan.sizes[buffer]) + _SLACK for buffer in sorted(used)}
            for buffer, size in sizes.items():
                if buffer not in self.offsets:
                    self.offsets[buffer] = self._take(size)
            for buffer, size in sizes.items():
                if last_use[buffer] == index and buffer not in graph.kept:
                    self._give_back(self.offsets[buffer], size)

    def _take(self, size: int) -> int:
        """The smallest gap that fits."""
        fitting = [(end - start, index) for index, (start, end) in enumerate(self._free) if end - start >= size]
        if not fitting:
            start = self._free.pop()[0] if self._free and self._free[-1][1] == self.size else self.size
            self.size = start + size
            return start
        index = min(fitting)[1]
        start, end = self._free[index]
        self._free[index : index + 1] = [(start + size, end)] if start + size < end else []
        return start

    def _give_back(self, start: int, size: int) -> None:
        end = start + size
        first = last = bisect.bisect(self._free, (start, end))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, end)]


class Memory:
    def __init__(self, plan: Plan, layout: Layout, outside: Mapping[int, UntypedStorage]) -> None:
        self._sizes = plan.sizes
        self._offsets = layout.offsets
        self._block = _block_of(layout.size)
        self._outside = outside
        self._storages = dict(outside)
        self._tensors: dict[View, Tensor] = {}

    def tensor(self, view: View) -> Tensor:
        if view not in self._tensors:
            self._tensors[view] = view.on(self._storage(view.buffer))
        return self._tensors[view]

    def address(self, buffer: int) -> int:
        return (
            self._outside[buffer].data_ptr() if buffer in self._outside else self._block.address + self._offsets[buffer]
        )

    def _storage(self, buffer: int) -> UntypedStorage:
        """It cannot be resized, so a kernel that wants more room raises and does not move away in silence."""
        if buffer not in self._storages:
            start = self._offsets.get(buffer, 0)  # of one that no step uses, only the shape matters
            part = self._block.bytes[start : start + self._sizes[buffer]]
            is_whole = len(part) == self._sizes[buffer]
            self._storages[buffer] = (
                torch.from_numpy(part).untyped_storage() if is_whole else UntypedStorage(self._sizes[buffer])
            )
        return self._storages[buffer]
