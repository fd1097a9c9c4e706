"""Frequent calls at low cost: the object is pickled, and its tensors go through reused shared memory."""

import ctypes
import functools
import io
import marshal
import types
from collections.abc import Mapping, Sequence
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


class DenseHandle(NamedTuple):
    segment: memory.Segment
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class SparseHandle(NamedTuple):
    indices: "TensorHandle"
    values: "TensorHandle"
    shape: tuple[int, ...]
    is_coalesced: bool


TensorHandle = DenseHandle | SparseHandle | Tensor
"""Where a tensor lies in a buffer. An empty or unusual tensor travels as itself."""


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

    def put(self, tensor: Tensor) -> TensorHandle:
        """A handle that `read_tensor` turns back into the tensor's values."""
        if not tensor.is_cpu:
            raise TypeError(f"a Pool works on the CPU, but got a tensor on {tensor.device}")
        tensor = tensor.detach()
        if tensor.is_sparse:
            indices, values = map(self.put, internals.sparse_parts(tensor))
            return SparseHandle(indices, values, tuple(tensor.shape), tensor.is_coalesced())
        tensor = tensor.resolve_conj().resolve_neg()
        if not is_plain_tensor(tensor) or not tensor.numel():
            return tensor
        tensor = tensor.contiguous()
        if self._end + tensor.nbytes > len(self.segment):  # earlier handles keep the old segment alive
            self.segment, self._end = memory.Segment.create(2 * (self._end + tensor.nbytes)), 0
        offset, self._end = self._end, self._end + memory.aligned(tensor.nbytes)
        ctypes.memmove(self.segment.address + offset, tensor.data_ptr(), tensor.nbytes)
        return DenseHandle(self.segment, offset, tensor.dtype, tuple(tensor.shape))


def read_tensor(handle: TensorHandle) -> Tensor:
    """A view of the buffer, valid until its writer's next message."""
    if isinstance(handle, Tensor):
        return handle
    if isinstance(handle, SparseHandle):
        indices, values, shape, coalesced = handle
        return torch.sparse_coo_tensor(
            read_tensor(indices), read_tensor(values), shape, is_coalesced=coalesced, check_invariants=False
        )
    segment, offset, dtype, shape = handle
    return torch.frombuffer(segment, dtype=dtype, count=torch.Size(shape).numel(), offset=offset).view(shape)


@dataclass
class TensorMessage:
    """An object without its tensors, which the reader puts back in any form that it likes."""

    content: bytes
    handles: list[TensorHandle]
    kinds: list[tuple[bool, bool, bool]]
    """For each tensor: whether it needs a gradient, is a leaf, is a parameter."""

    def open(self, tensors: Sequence[Tensor], preloaded: Sequence[Any] = ()) -> Any:
        return Unpickler(self.content, lambda place: tensors[place] if place >= 0 else preloaded[~place]).load()


class MessageWriter(CodePickler):
    """`attachments` are the tensors that it met, and `modules` name where the code that it met is from."""

    def __init__(self, preloaded: Mapping[int, int], reply: bool = False) -> None:
        """`preloaded` gives, by id, the place of each object that the reader holds already."""
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._preloaded, self._reply = preloaded, reply
        self.modules: set[str] = set()

    def write(self, obj: Any, buffer: TensorBuffer) -> TensorMessage:
        with self.dumping():
            self.dump(obj)
        kinds = [(each.requires_grad, each.is_leaf, isinstance(each, nn.Parameter)) for each in self.attachments]
        return TensorMessage(self._file.getvalue(), [buffer.put(each) for each in self.attachments], kinds)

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
