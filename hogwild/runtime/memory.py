"""Nameless shared files, each of which holds any number of tensors."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from hogwild.runtime import internals
from hogwild.runtime.channel import Descriptor

_CACHE_LINE = 64
_POPULATE = 22  # MADV_POPULATE_READ, which Linux before 5.14 refuses without harm
CHUNK = 8 << 20
_segments: "weakref.WeakValueDictionary[tuple[int, int], Segment]" = weakref.WeakValueDictionary()


class Segment(mmap.mmap):
    """Memory that every process can write. It is freed with its last tensor in the last process."""

    file: Descriptor
    address: int
    key: tuple[int, int]
    exported = False
    """Whether the user has sent a tensor in it to a process of their own."""

    @classmethod
    def create(cls, size: int) -> "Segment":
        """Zeros, which take no memory until they are written."""
        return cls.attach(Descriptor.anonymous(max(size, 1)), populate=False)

    @classmethod
    def attach(cls, file: Descriptor, populate: bool = True) -> "Segment":
        status = os.fstat(file.number)
        segment = _segments.get((status.st_dev, status.st_ino))
        if segment is None:
            # Mapping all pages now spares a large table one page fault for each row that it first meets.
            flags = mmap.MAP_SHARED | (getattr(mmap, "MAP_POPULATE", 0) if populate else 0)
            segment = _segments[status.st_dev, status.st_ino] = cls(file.number, status.st_size, flags)
            segment.file = file
            segment.key = (status.st_dev, status.st_ino)
            segment.address = ctypes.addressof(ctypes.c_char.from_buffer(segment))
        return segment

    def __reduce__(self) -> tuple:
        return _attach, (self.file,)


def _attach(file: Descriptor) -> Segment:
    """Cloudpickle would send the class method by value."""
    return Segment.attach(file)


def held_segment(key: tuple[int, int]) -> Segment:
    """One that this process has mapped already."""
    return _segments[key]


def aligned(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


def storage_in(buffer: mmap.mmap, offset: int, size: int) -> UntypedStorage:
    if size == 0:
        return UntypedStorage(0)
    storage = torch.frombuffer(buffer, dtype=torch.uint8, count=size, offset=offset).untyped_storage()
    if isinstance(buffer, Segment):
        announce(storage)
    return storage


def untouched_zeros(size: int) -> UntypedStorage:
    """Private zeros, of which only the pages that are written take memory."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return storage_in(pages, 0, size)


def announce(storage: UntypedStorage) -> None:
    """Make torch treat a storage as shared while it lies in a segment, or torch would move it away from the workers."""
    reference = weakref.ref(storage)

    def is_shared() -> bool:
        this = reference()
        return this is not None and (locate(this) is not None or UntypedStorage.is_shared(this))

    def share_memory_() -> UntypedStorage | None:
        this = reference()
        return this if this is None or locate(this) else UntypedStorage.share_memory_(this)

    vars(storage).update(is_shared=is_shared, share_memory_=share_memory_)
    ForkingPickler.register(UntypedStorage, _reduce_for_multiprocessing)


def _reduce_for_multiprocessing(storage: UntypedStorage) -> tuple:
    location = locate(storage) if storage.device.type == "cpu" else None
    if location is None:
        return reduce_storage(storage)
    segment, offset = location
    segment.exported = True
    return _rebuild_for_multiprocessing, (DupFd(segment.file.number), offset, storage.nbytes())


def _rebuild_for_multiprocessing(file: Any, offset: int, size: int) -> UntypedStorage:
    return storage_in(Segment.attach(Descriptor(file.detach())), offset, size)


def bytes_of(storage: UntypedStorage) -> memoryview:
    """A view that is valid while the storage keeps its memory."""
    return memoryview((ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def locate(storage: UntypedStorage) -> tuple[Segment, int] | None:
    """The segment that holds a storage, and where."""
    address = storage.data_ptr()
    for segment in list(_segments.values()):
        if 0 <= address - segment.address < len(segment):
            return segment, address - segment.address
    return None


def is_shared(storage: UntypedStorage) -> bool:
    """Torch's own method is also true of a private mapping of a file."""
    if storage.device.type != "cpu" or not storage.is_shared():
        return storage.device.type != "cpu"
    in_file = storage.filename is not None or internals.shared_file(storage) is not None
    return in_file or internals.is_shared_by_name(storage) or locate(storage) is not None


def populate(storage: UntypedStorage) -> None:
    """Map all pages of a large storage now, which spares it a page fault for each row that it first meets."""
    if storage.nbytes() >= CHUNK and sys.platform == "linux":
        ctypes.CDLL(None).madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), _POPULATE)


def shared_zeros(likes: Sequence[tuple[tuple[int, ...], torch.dtype]]) -> list[Tensor]:
    """A tensor for each shape and type, all in one new segment."""
    sizes = [torch.Size(shape).numel() * dtype.itemsize for shape, dtype in likes]
    return [
        torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape)
        for (shape, dtype), storage in zip(likes, allocate(sizes), strict=True)
    ]


def allocate(sizes: Sequence[int]) -> list[UntypedStorage]:
    segment = Segment.create(sum(map(aligned, sizes)))
    storages = []
    offset = 0
    for size in sizes:
        storages.append(storage_in(segment, offset, size))
        offset += aligned(size)
    return storages


def copy(source: UntypedStorage, target: UntypedStorage, release: int | None = None) -> None:
    """Unlike `copy_`, it wakes no thread pool to compete with the workers.

    With `release`, a kind of `madvise`, each chunk of the source is freed once it is copied, so that a large table
    never exists twice.
    """
    if source.device.type != "cpu":
        target.copy_(source)
        return
    for start in range(0, source.nbytes(), CHUNK):
        size = min(CHUNK, source.nbytes() - start)
        address = source.data_ptr() + start
        ctypes.memmove(target.data_ptr() + start, address, size)
        if release is not None and size == CHUNK and sys.platform == "linux":
            # Whole pages only: the first and the last may hold a neighbour's bytes.
            first_page = address + -address % mmap.PAGESIZE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first_page), ctypes.c_size_t(size - mmap.PAGESIZE), release)
