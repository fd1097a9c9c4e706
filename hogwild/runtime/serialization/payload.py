"""Carries objects to other processes: one pickler for functions, tensors and open files."""

import io
import mmap
import os
import pickle
import socket
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np
import torch
from torch import Tensor, UntypedStorage

from hogwild.runtime import channel, internals, memory
from hogwild.runtime.channel import BorrowedDescriptor, Descriptor
from hogwild.runtime.forks import ForkSafeLock
from hogwild.runtime.serialization import arrays, functions, usercode
from hogwild.runtime.serialization.module_state import NamedValues
from hogwild.runtime.serialization.reducers import ModelPickler, Unpickler, attachment, reduce_by_handle

T = TypeVar("T")
_LARGEST_INLINE = 256
_BLOCK = 1 << 16
_registry_lock = ForkSafeLock()


class CopyOnWriteArena:
    """One copy of all tensors and arrays that are not shared, for any number of readers.

    A reader maps it copy-on-write: reading costs no memory, and what it writes stays private.
    """

    def __init__(self) -> None:
        self._file: Descriptor | None = None
        self._end = 0
        self._placed: dict[int, tuple[object, int, set[int]]] = {}
        self.on_gpu: list[Tensor] = []
        """Tensors that readers open where they are. Keep the arena until the readers have ended."""

    def place(self, owner: object, content: memoryview, used: range | None = None) -> int:
        """Where the content starts. With `used`, only the blocks around those bytes are written and take memory."""
        self._file = self._file or Descriptor.anonymous()
        if id(owner) not in self._placed:
            self._placed[id(owner)] = owner, self._end, set()  # holding the owner keeps its id unique
            self._end += memory.aligned(len(content))
        _, offset, written = self._placed[id(owner)]
        used = used or range(len(content))
        for start in range(used.start - used.start % _BLOCK, used.stop, _BLOCK):
            if start not in written:
                written.add(start)
                self._file.write_at(offset + start, content[start : start + _BLOCK])
        return offset

    def __reduce__(self) -> tuple:
        return _map_privately, (self._file,)


@dataclass
class Payload(Generic[T]):
    """A pickled object, which may be opened in many processes. A long one lies in its last file."""

    content: bytes
    files: list[Descriptor]

    def open(self) -> T:
        if not self.files:
            return pickle.loads(self.content)
        return Unpickler(self.content or _map_privately(self.files[-1]), self.files.__getitem__).load()

    def send(self, connection: socket.socket, kind: bytes = channel.MESSAGE) -> None:
        channel.send(connection, kind, self.content, [file.number for file in self.files])

    @classmethod
    def receive(cls, connection: socket.socket) -> "Payload":
        return cls(*channel.receive(connection)[1:])


class CodePickler(ModelPickler):
    """Sends code by value wherever the reader could not import it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._by_value: list[types.ModuleType] = []
        self.code: list[Any] = []

    @contextmanager
    def dumping(self) -> Iterator[None]:
        with _registry_lock:  # cloudpickle's registry is one for all threads
            try:
                yield
            finally:
                while self._by_value:
                    cloudpickle.unregister_pickle_by_value(self._by_value.pop())

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.FunctionType | functions.CachedFunction | type | types.ModuleType):
            self.code.append(obj)
            module = obj if isinstance(obj, types.ModuleType) else sys.modules.get(obj.__module__)
            if (
                type(module) is types.ModuleType
                and usercode.cannot_be_imported(module)
                and module.__name__ in sys.modules
                and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(module)
                self._by_value.append(module)
        return super().reducer_override(obj)


class _Probe(CodePickler):
    """Tells whether a value can travel, and which code it holds, without copying its memory."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, UntypedStorage) or (isinstance(obj, np.ndarray) and not obj.dtype.hasobject):
            return self.attach(obj)
        return super().reducer_override(obj)


def _code_in(value: object) -> list[Any] | None:
    probe = _Probe(io.BytesIO())
    try:
        with probe.dumping():
            probe.dump(value)
    except Exception:
        return None
    return probe.code


class _Packer(CodePickler):
    def __init__(self, file: io.BytesIO, arena: CopyOnWriteArena) -> None:
        super().__init__(file)
        self._arena = arena
        self._mappings = arrays.FileMappings()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Descriptor):
            return self.attach(obj)
        if isinstance(obj, Tensor) and obj.is_cuda:
            self._arena.on_gpu.append(obj)
            return reduce_by_handle(obj)
        if isinstance(obj, UntypedStorage):
            return self._reduce_storage(obj)
        if isinstance(obj, NamedValues):  # it comes last, when all of the job's code has been met
            return NamedValues, tuple(vars(NamedValues.capture(self.code, _code_in)).values())
        if _maps_a_file(obj):
            order = "C" if obj.flags.c_contiguous else "F"
            mode = "r" if obj.mode == "r" else "r+"
            return np.memmap, (obj.filename, obj.dtype, mode, obj.offset, obj.shape, order)
        if type(obj) in (np.ndarray, np.memmap) and obj.nbytes > _LARGEST_INLINE and not obj.dtype.hasobject:
            return np.ndarray, (obj.shape, obj.dtype, *self._place_array(obj))
        return super().reducer_override(obj)

    def _place_array(self, array: np.ndarray) -> tuple:
        """The buffer, offset and strides of the array that arrives."""
        (start, end) = arrays.bounds(array)
        address = array.ctypes.data
        root = arrays.root_of(array)
        if not root.flags.owndata and (mapping := self._mappings.find(start, end)):
            return mapping, address - mapping.start, array.strides
        if end - start > 2 * array.nbytes:  # a few columns of a wide table
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            return self._arena, self._arena.place(array, content)
        first, last = arrays.bounds(root)
        if not first <= start <= end <= last:
            root = array
            first = start
            last = end
        offset = self._arena.place(root, arrays.bytes_between(first, last), range(start - first, end - first))
        return self._arena, offset + address - first, array.strides

    def _reduce_storage(self, storage: UntypedStorage) -> tuple:
        size = storage.nbytes()
        address = storage.data_ptr()
        if storage.device.type != "cpu":
            raise TypeError(f"a tensor on {storage.device} cannot be shared; move it to the CPU")
        location = memory.locate(storage)
        if location:
            return memory.storage_in, (*location, size)
        if size and storage.is_shared():
            number = internals.shared_file(storage)
            if number is not None:
                return _storage_from_file, (BorrowedDescriptor(number, storage), size)
            if storage.filename is not None:
                return _storage_from_path, (storage.filename, size)
            if internals.is_shared_by_name(storage):
                return internals.storage_from_name, internals.shared_name(storage)
        if size <= _LARGEST_INLINE:
            return _storage_from_bytes, (bytes(memory.bytes_of(storage)) if size else b"",)
        if not storage.resizable() and (mapping := self._mappings.find(address, address + size)):
            return memory.storage_in, (mapping, address - mapping.start, size)
        return memory.storage_in, (self._arena, self._arena.place(storage, memory.bytes_of(storage)), size)


def pack(obj: T, arena: CopyOnWriteArena | None = None) -> Payload[T]:
    """Shared tensors travel by reference. Others are copied into `arena`, once for all its payloads."""
    file = io.BytesIO()
    packer = _Packer(file, arena or CopyOnWriteArena())
    with packer.dumping():
        packer.dump(obj)
    return _payload(file, packer.attachments)


def pack_plain(obj: T, held: memory.Segment | None = None) -> Payload[T]:
    """Several times as fast as `pack`, for importable classes, plain values and shared segments.

    `held` is a segment that the reader has mapped, so that its file need not travel.
    """
    file = io.BytesIO()
    files = []

    def attach(descriptor: Descriptor) -> tuple:
        files.append(descriptor)
        return attachment, (len(files) - 1,)

    def name_or_attach(segment: memory.Segment) -> tuple:
        return (memory.held_segment, (segment.key,)) if segment is held else segment.__reduce__()

    pickler = pickle.Pickler(file, protocol=5)
    pickler.dispatch_table = {Descriptor: attach, memory.Segment: name_or_attach}
    pickler.dump(obj)
    return _payload(file, files)


def _payload(file: io.BytesIO, files: list[Descriptor]) -> Payload:
    if file.tell() <= channel.LONGEST_PAYLOAD:
        return Payload(file.getvalue(), files)
    overflow = Descriptor.anonymous()
    overflow.write_at(0, file.getbuffer())
    return Payload(b"", [*files, overflow])


@contextmanager
def naming_unpicklable(arguments: dict[str, Any]) -> Iterator[None]:
    """Turn a failure to pickle into an error that names the argument at fault."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception:
        for name, value in arguments.items():
            try:
                pack(value)
            except Exception as cause:
                raise TypeError(
                    f"`{name}` cannot be sent to another process: {cause}. Create locks, open files and "
                    "generators inside the function that uses them, or pass workers=0 to stay in this process."
                ) from cause
        raise


def _maps_a_file(obj: Any) -> bool:
    """An array that is a whole mapping, which a child can open for itself."""
    whole = isinstance(obj, np.memmap) and isinstance(obj.base, mmap.mmap) and obj.mode in ("r", "r+", "w+")
    return whole and bool(obj.filename) and os.path.exists(obj.filename)


def _map_privately(file: Descriptor) -> mmap.mmap:
    return mmap.mmap(file.number, file.size(), access=mmap.ACCESS_COPY)


def _storage_from_file(file: Descriptor, size: int) -> UntypedStorage:
    storage = internals.storage_from_file(file.number, size)
    memory.populate(storage)
    return storage


def _storage_from_path(path: str, size: int) -> UntypedStorage:
    return UntypedStorage.from_file(path, True, size)  # type: ignore[return-value]


def _storage_from_bytes(content: bytes) -> UntypedStorage:
    return torch.UntypedStorage.from_buffer(content, dtype=torch.uint8) if content else UntypedStorage(0)
