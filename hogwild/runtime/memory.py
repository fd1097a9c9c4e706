"""Shared memory: many tensors in one nameless file, so that one descriptor carries a whole model."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage

from hogwild.runtime import internals
from hogwild.runtime.channel import Descriptor

_CACHE_LINE = 64
_CHUNK = 8 << 20
Moved = tuple[UntypedStorage, UntypedStorage]
"""A storage that is now shared, and the memory that it gave up."""
_segments: "weakref.WeakValueDictionary[tuple[int, int], Segment]" = weakref.WeakValueDictionary()


class Segment(mmap.mmap):
    """Memory that every process can write. It is freed with its last tensor in the last process."""

    file: Descriptor
    address: int
    key: tuple[int, int]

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
            segment.file, segment.key = file, (status.st_dev, status.st_ino)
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
    return torch.frombuffer(buffer, dtype=torch.uint8, count=size, offset=offset).untyped_storage()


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


def shared_zeros(likes: Sequence[tuple[tuple[int, ...], torch.dtype]]) -> list[Tensor]:
    """A tensor for each shape and type, all in one new segment."""
    sizes = [torch.Size(shape).numel() * dtype.itemsize for shape, dtype in likes]
    return [
        torch.empty(0, dtype=dtype).set_(storage).view(shape)
        for (shape, dtype), storage in zip(likes, _allocate(sizes), strict=True)
    ]


def share(storages: Iterable[UntypedStorage]) -> list[Moved]:
    """Move storages into one segment, in place."""
    movable = [each for each in storages if each.device.type == "cpu" and each.nbytes() and not locate(each)]
    moved = list(zip(movable, _allocate([storage.nbytes() for storage in movable]), strict=True))
    for storage, shared in moved:
        # Only torch's own allocations are resizable; other memory may still be read through NumPy.
        _copy(storage, shared, release=mmap.MADV_DONTNEED if storage.resizable() else None)
        internals.swap_memory(storage, shared)
    return moved


def unshare(moved: Iterable[Moved]) -> None:
    """Undo `share`: each storage gets its own memory back, with the new values."""
    for storage, own in moved:
        if storage.nbytes() != own.nbytes():
            continue
        # Foreign memory may be read-only, as a frozen table mapped from a file is.
        if own.resizable() or not torch.equal(_as_bytes(storage), _as_bytes(own)):
            _copy(storage, own, release=getattr(mmap, "MADV_REMOVE", None))
        internals.swap_memory(storage, own)


def copy(source: UntypedStorage, target: UntypedStorage) -> None:
    """Unlike `copy_`, it wakes no thread pool to compete with the workers."""
    if source.device.type == "cpu":
        _copy(source, target, release=None)
    else:
        target.copy_(source)


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _allocate(sizes: Sequence[int]) -> list[UntypedStorage]:
    segment = Segment.create(sum(map(aligned, sizes)))
    storages, offset = [], 0
    for size in sizes:
        storages.append(storage_in(segment, offset, size))
        offset += aligned(size)
    return storages


def _copy(source: UntypedStorage, target: UntypedStorage, release: int | None) -> None:
    """Give back each chunk of the source once it is copied, so that a large table never exists twice."""
    for start in range(0, source.nbytes(), _CHUNK):
        size, address = min(_CHUNK, source.nbytes() - start), source.data_ptr() + start
        ctypes.memmove(target.data_ptr() + start, address, size)
        if release is not None and size == _CHUNK and sys.platform == "linux":
            # Whole pages only: the first and the last may hold a neighbour's bytes.
            first_page = address + -address % mmap.PAGESIZE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first_page), ctypes.c_size_t(size - mmap.PAGESIZE), release)
