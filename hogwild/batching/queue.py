"""Each thread's waiting calls."""

import threading
import weakref
from operator import attrgetter
from types import CodeType
from typing import Any

from torch import Tensor

from hogwild.batching.group import CallGroup
from hogwild.batching.signature import Signature

_LARGEST_GROUP = 1 << 16
"""Dropped calls keep their places in a group, so one that is never run must not grow for ever."""
_PRUNE_EVERY = 4096


class Queue:
    """It holds groups and signatures weakly, so they go with their last placeholder."""

    def __init__(self) -> None:
        self.signatures: dict[Any, weakref.ref[Signature]] = {}
        self._groups: list[weakref.ref[CallGroup]] = []
        self._open: dict[tuple[int, int], weakref.ref[CallGroup]] = {}
        """The groups that take further calls, by their signature's id and their depth."""
        self._prune_at = _PRUNE_EVERY
        self._lock = threading.Lock()  # another thread may use a placeholder
        self.is_running_here = False
        """Whether this queue's own thread is inside a batched function, whichever queue that came from."""

    def add(
        self,
        signature: Signature,
        depth: int,
        inputs: list[Tensor],
        writes: list[int | None],
        code: CodeType,
        line: int,
    ) -> tuple[CallGroup, int]:
        """The call's group, and its number there."""
        with self._lock:
            known = self._open.get((id(signature), depth))
            group = known() if known else None
            if group is None or group.size == _LARGEST_GROUP:
                group = self._open_group(signature, depth, len(inputs))
            elif group.dropped:
                group.release_dropped()
            # Python takes a Ctrl-C only at calls and loops, so it cannot leave these at different lengths.
            group.inputs += inputs
            group.writes += writes
            group.sites += code, line
            group.size += 1
            return group, group.size - 1

    def run(self) -> None:
        if local.queue.is_running_here:
            raise RuntimeError("a batched function uses a placeholder that is none of its arguments. Pass it as one.")
        with self._lock:
            self._open = {}
            groups = [group for reference in self._groups if (group := reference()) and not group.outputs]
            groups.sort(key=attrgetter("depth"))
            groups.reverse()
            for group in groups:  # the deepest first, since a dropped call may hold the last placeholder of another
                group.release_dropped()
            local.queue.is_running_here = True
            errors = []
            try:
                while groups:
                    errors += groups.pop().run()
            finally:
                local.queue.is_running_here = False
            self._groups = []
            self.signatures = {}
        if errors:
            raise errors[0]

    def _open_group(self, signature: Signature, depth: int, width: int) -> CallGroup:
        if len(self._groups) > self._prune_at:
            self._groups = [group for group in self._groups if group()]
            self._open = {key: still_open for key, still_open in self._open.items() if still_open()}
            self.signatures = {key: reference for key, reference in self.signatures.items() if reference()}
            self._prune_at = _PRUNE_EVERY + 2 * len(self._groups)
        group = CallGroup(signature, depth, width, self)
        self._groups.append(weakref.ref(group))
        self._open[id(signature), depth] = self._groups[-1]
        return group


class _Local(threading.local):
    def __init__(self) -> None:
        self.queue = Queue()


local = _Local()
