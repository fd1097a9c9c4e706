"""Frequent calls at low cost: the object is pickled, and its tensors go through reused shared memory."""

import ctypes
import functools
import io
import marshal
import math
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hogwild.runtime import internals, memory
from hogwild.runtime.serialization.functions import fill_cell, fill_function, new_cell, new_function
from hogwild.runtime.serialization.payload import CodePickler
from hogwild.runtime.serialization.reducers import Unpickler, attachment, is_plain_tensor

_SMALLEST_BUFFER = 1 << 20
# Nearly every message names these, so it pays not to ask each time whether they can be imported.
_IMPORTABLE = set(
    map(id, (new_function, fill_function, new_cell, fill_cell, attachment, functools.partial, marshal.loads))
)


class Handles(NamedTuple):
    """Where numbered tensors lie in a buffer. Those of one shape and type share an entry, to keep messages short."""

    stacks: list[tuple[memory.Segment, int, torch.dtype, tuple[int, ...], list[int]]]
    """Each with its offset, the type and shape of its tensors, and their numbers."""
    sparse: dict[int, tuple["Handles", tuple[int, ...], bool]]
    """The indices and values, the shape, and whether it is coalesced."""
    others: dict[int, Tensor]
    """An empty or unusual tensor travels as itself."""

    def read(self, copy: bool) -> dict[int, Tensor]:
        """Without `copy` they are views of the buffer, which are valid until its writer's next message."""
        tensors = dict(self.others)
        for segment, offset, dtype, shape, numbers in self.stacks:
            size = math.prod(shape)
            for index, number in enumerate(numbers):
                start = offset + index * size * dtype.itemsize
                if copy:  # one operation of torch's, where a view and its clone would be three
                    tensors[number] = tensor = torch.empty(shape, dtype=dtype, device="cpu")
                    ctypes.memmove(tensor.data_ptr(), segment.address + start, size * dtype.itemsize)
                else:
                    flat = torch.frombuffer(segment, dtype=dtype, count=size, offset=start)
                    tensors[number] = flat if len(shape) == 1 else flat.view(shape)
        for number, (handles, shape, coalesced) in self.sparse.items():
            parts = handles.read(copy)
            tensors[number] = torch.sparse_coo_tensor(
                parts[0], parts[1], shape, is_coalesced=coalesced, check_invariants=False, device="cpu"
            )
        return tensors


class TensorBuffer:
    """Memory that one process writes and others read. Fresh memory would cost a page fault every 4 KB.

    Its segment is named in each message, and a reader holds on to it so that the next finds it mapped.
    """

    def __init__(self) -> None:
        self.segment = memory.Segment.create(_SMALLEST_BUFFER)
        self._end = 0

    def clear(self) -> None:
        """Call it only once the readers are done."""
        self._end = 0

    def put(self, numbered: Iterable[tuple[int, Tensor]]) -> Handles:
        handles = Handles([], {}, {})
        alike = dict[tuple, dict[int, Tensor]]()
        for number, tensor in numbered:
            if not tensor.is_cpu:
                raise TypeError(f"a Pool works on the CPU, but got a tensor on {tensor.device}")
            if type(tensor) is not Tensor:  # a subclass may give a plain tensor
                tensor = tensor.detach()
            if tensor.is_sparse:
                parts = self.put(enumerate(internals.sparse_parts(tensor.detach())))
                handles.sparse[number] = parts, tuple(tensor.shape), tensor.is_coalesced()
            elif is_plain_tensor(tensor) and tensor.numel():
                alike.setdefault((tensor.dtype, tensor.shape), {})[number] = tensor
            else:
                handles.others[number] = tensor.detach().resolve_conj().resolve_neg()
        for (dtype, shape), like_tensors in alike.items():
            offset = self._reserve(len(like_tensors) * shape.numel() * dtype.itemsize)
            for index, tensor in enumerate(like_tensors.values()):
                tensor = tensor.contiguous()
                ctypes.memmove(self.segment.address + offset + index * tensor.nbytes, tensor.data_ptr(), tensor.nbytes)
            handles.stacks.append((self.segment, offset, dtype, tuple(shape), list(like_tensors)))
        return handles

    def _reserve(self, size: int) -> int:
        if self._end + size > len(self.segment):  # earlier handles keep the old segment alive
            self.segment = memory.Segment.create(2 * (self._end + size))
            self._end = 0
        offset = self._end
        self._end = self._end + memory.aligned(size)
        return offset


@dataclass
class TensorMessage:
    """An object without its tensors, which the reader puts back in any form that it likes."""

    content: bytes | None
    """None if the object is just the list of its tensors."""
    handles: Handles
    kinds: list[tuple[bool, bool, bool]]
    """For each tensor: whether it needs a gradient, is a leaf, is a parameter."""

    @classmethod
    def of(cls, content: bytes | None, tensors: Sequence[Tensor], buffer: TensorBuffer) -> "TensorMessage":
        kinds = [(tensor.requires_grad, tensor.is_leaf, isinstance(tensor, nn.Parameter)) for tensor in tensors]
        return cls(content, buffer.put(enumerate(tensors)), kinds)

    def copy_tensors(self) -> list[Tensor]:
        tensors = self.handles.read(copy=True)
        return [tensors[index] for index in range(len(tensors))]

    def open(self, tensors: Sequence[Tensor], preloaded: Sequence[Any] = ()) -> Any:
        if self.content is None:
            return tensors
        return Unpickler(self.content, lambda index: tensors[index] if index >= 0 else preloaded[~index]).load()


class MessageWriter(CodePickler):
    """`attachments` are the tensors that it met, and `modules` name where the code that it met is from."""

    def __init__(self, preloaded: Mapping[int, int], reply: bool = False) -> None:
        """`preloaded` gives, by id, the place of each object that the reader holds already."""
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._preloaded = preloaded
        self._reply = reply
        self.modules: set[str] = set()

    def write(self, obj: Any, buffer: TensorBuffer) -> TensorMessage:
        with self.dumping():
            self.dump(obj)
        return TensorMessage.of(self._file.getvalue(), self.attachments, buffer)

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in _IMPORTABLE:
            return NotImplemented
        if id(obj) in self._preloaded:
            return attachment, (~self._preloaded[id(obj)],)
        if isinstance(obj, Tensor):
            return self.attach(obj)
        if isinstance(obj, type | types.FunctionType):
            self.modules.add(obj.__module__)
        # Sent back by value, a class would replace the methods of its own original with copies.
        if self._reply and isinstance(obj, type) and (ticket := internals.class_id(obj)):
            return internals.class_by_id, (ticket,)
        return super().reducer_override(obj)
