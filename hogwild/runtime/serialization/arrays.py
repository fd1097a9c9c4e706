"""Finds where an array's memory really lies, so that a view or a mapped file is not expanded into a copy."""

import ctypes
import functools
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_MAP_NORESERVE = 0x4000  # Linux's, which the mmap module names only from Python 3.13 on


@dataclass(frozen=True)
class FileMapping:
    """Part of a file that this process has mapped. Unpickling it maps the same part."""

    start: int
    end: int
    permissions: str
    offset: int
    path: str

    def __reduce__(self) -> tuple:
        return _map_file, (self.path, self.offset, self.end - self.start, self.permissions[1::2] == "ws")


class FileMappings:
    """Those of this process. Only Linux tells them."""

    def __init__(self) -> None:
        self._unchanged: dict[int, bool] = {}

    def find(self, start: int, end: int) -> FileMapping | None:
        """The mapping that holds these addresses, if its file has the same bytes."""
        mapping = next((shared for shared in self._all if shared.start <= start and end <= shared.end), None)
        if mapping and mapping.start not in self._unchanged:
            self._unchanged[mapping.start] = mapping.permissions.endswith("s") or not _has_private_pages(mapping)
        return mapping if mapping and self._unchanged[mapping.start] else None

    @functools.cached_property
    def _all(self) -> list[FileMapping]:
        mappings = []
        with suppress(OSError):
            for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
                addresses, permissions, offset, _, inode, *path = line.split(maxsplit=5)
                with suppress(OSError):  # it has been deleted
                    if path and ".so" not in Path(path[0]).suffixes and os.stat(path[0]).st_ino == int(inode):
                        start, end = (int(address, 16) for address in addresses.split("-"))
                        mappings.append(FileMapping(start, end, permissions, int(offset, 16), path[0]))
        return mappings


def bounds(array: np.ndarray) -> tuple[int, int]:
    """The addresses of its first byte, and of the one after its last."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(reache for reache in reaches if reache < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def root_of(array: np.ndarray) -> np.ndarray:
    """The widest array of which this one is a view."""
    root = array
    base = array.base
    while base is not None:  # a sliding window's base is not an array, but has a base
        root = base if isinstance(base, np.ndarray) else root
        base = getattr(base, "base", None)
    return root


def bytes_between(start: int, end: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * (end - start)).from_address(start)).cast("B")


def _has_private_pages(mapping: FileMapping) -> bool:
    """Pages that this process has written, as it may with `np.memmap(mode="c")`."""
    details = Path("/proc/self/smaps").read_bytes().partition(b"%08x-%08x " % (mapping.start, mapping.end))[2]
    return any(details.partition(name)[2].split(maxsplit=1)[:1] != [b"0"] for name in (b"\nAnonymous:", b"\nSwap:"))


def _map_file(path: str, offset: int, length: int, writes_through: bool) -> mmap.mmap:
    with open(path, "r+b" if writes_through else "rb") as file:
        length = min(length, os.fstat(file.fileno()).st_size - offset)
        if writes_through:
            return mmap.mmap(file.fileno(), length, offset=offset)
        # A private mapping would otherwise count against the memory in full, though hardly a page of it is written.
        return mmap.mmap(file.fileno(), length, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE, offset=offset)
