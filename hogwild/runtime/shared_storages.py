"""Moves storages into shared memory in place, and back again, so that no view of them ever dangles."""

import mmap
import os
import resource
import shutil
import sys
from collections.abc import Iterable, Sequence

import torch
from torch import UntypedStorage

from hogwild.runtime import internals, memory
from hogwild.runtime.channel import Descriptor

Moved = tuple[UntypedStorage, UntypedStorage]
"""A storage that is now shared, and the memory that it gave up."""
_MOST_DESCRIPTORS = 128
_VIEWED = "_hogwild_viewed_memory"


def share(storages: Iterable[UntypedStorage]) -> list[Moved]:
    """Every tensor on these storages follows. One that the user has shared stays where it is."""
    movable = [storage for storage in storages if storage.nbytes() and not memory.is_shared(storage)]
    # Memory that was kept for a view after the last run is used again, so that runs leave no more of it behind.
    kept = [vars(storage).pop(_VIEWED, None) for storage in movable]
    fits = [old is not None and old.nbytes() == storage.nbytes() for storage, old in zip(movable, kept, strict=True)]
    fresh = iter(_allocate([storage.nbytes() for storage, fit in zip(movable, fits, strict=True) if not fit]))
    moved = [(storage, old if fit else next(fresh)) for storage, old, fit in zip(movable, kept, fits, strict=True)]
    for storage, shared in moved:
        # Only torch's own allocations are resizable; other memory may still be read through NumPy.
        memory.copy(storage, shared, release=mmap.MADV_DONTNEED if storage.resizable() else None)
        # Unlike `storage.share_memory_()`, this keeps the old memory, to which a NumPy view may point.
        internals.swap_memory(storage, shared)
        if memory.locate(storage):
            memory.announce(storage)
    return moved


def unshare(moved: Iterable[Moved]) -> None:
    """Undo `share`: each storage gets its own memory back, with the new values."""
    for storage, private in moved:
        if storage.nbytes() != private.nbytes():
            continue
        location = memory.locate(storage)
        exported = location[0].exported if location else internals.was_sent_to_a_process(storage)
        viewed = internals.tensors_on(storage) > 1  # a NumPy view holds a tensor of its own
        if (viewed or exported) and private.resizable() and storage.nbytes() >= memory.CHUNK:
            continue  # it stays shared, since moving it would leave two copies
        # Foreign memory may be read-only, as a frozen table mapped from a file is.
        if private.resizable() or memory.bytes_of(storage) != memory.bytes_of(private):
            memory.copy(storage, private, release=None if viewed or exported else getattr(mmap, "MADV_REMOVE", None))
        internals.swap_memory(storage, private)
        if viewed:
            vars(storage)[_VIEWED] = private


def _allocate(sizes: Sequence[int]) -> list[UntypedStorage]:
    """`share_memory_()` takes a descriptor for each storage. Where they would run out, one segment holds all."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    free = sys.maxsize if limit == resource.RLIM_INFINITY else limit - len(os.listdir("/dev/fd"))
    if len(sizes) > min(_MOST_DESCRIPTORS, free // 8):
        return memory.allocate(sizes)
    by_descriptor = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
    has_room = by_descriptor and os.access("/dev/shm", os.W_OK) and 2 * sum(sizes) < shutil.disk_usage("/dev/shm").free
    # `share_memory_()` would also fill all of a large storage at once, while the table that moves there still exists.
    return [
        UntypedStorage(size).share_memory_() if has_room and size < memory.CHUNK else _in_anonymous_file(size)
        for size in sizes
    ]


def _in_anonymous_file(size: int) -> UntypedStorage:
    file = Descriptor.anonymous(size)
    return internals.storage_from_file(file.number, size)
