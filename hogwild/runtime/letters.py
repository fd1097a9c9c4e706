"""Frequent calls at low cost: the object is pickled, and its tensors go through reused shared memory."""

import ctypes
import functools
import io
import marshal
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.runtime import internals, memory
from hogwild.runtime.pickling import TravelPickler
from hogwild.runtime.reducers import Unpickler, attachment, is_plain_tensor

_SMALLEST_MAILBOX = 1 << 20
# Nearly every letter names these, so it pays not to ask each time whether they can be imported.
_IMPORTABLE = set(map(id, (*internals.FUNCTION_BUILDERS, attachment, functools.partial, marshal.loads)))


class Mailbox:
    """Memory that one process writes and others read. Fresh memory would cost a page fault every 4 KB.

    Its segment is named in each message, and a reader holds on to it so that the next finds it mapped.
    """

    def __init__(self) -> None:
        self.segment = memory.Segment.create(_SMALLEST_MAILBOX)
        self._end = 0

    def clear(self) -> None:
        """Call it only once the readers are done."""
        self._end = 0

    def put(self, tensor: Tensor) -> Any:
        """A slip that `collect` turns back into the tensor's values."""
        if not tensor.is_cpu:
            raise TypeError(f"a Pool works on the CPU, but got a tensor on {tensor.device}")
        tensor = tensor.detach()
        if tensor.is_sparse:
            return [
                *map(self.put, internals.sparse_parts(tensor)),
                tuple(tensor.shape),
                tensor.is_coalesced(),
            ]
        tensor = tensor.resolve_conj().resolve_neg()
        if not is_plain_tensor(tensor) or not tensor.numel():
            return tensor
        tensor = tensor.contiguous()
        if self._end + tensor.nbytes > len(self.segment):  # earlier slips keep the old segment alive
            self.segment, self._end = memory.Segment.create(2 * (self._end + tensor.nbytes)), 0
        offset, self._end = self._end, self._end + memory.aligned(tensor.nbytes)
        ctypes.memmove(self.segment.address + offset, tensor.data_ptr(), tensor.nbytes)
        return self.segment, offset, tensor.dtype, tuple(tensor.shape)


def collect(slip: Any) -> Tensor:
    """A view of the mailbox, valid until its writer's next letter."""
    if isinstance(slip, Tensor):
        return slip
    if isinstance(slip, list):
        indices, values, shape, coalesced = slip
        return torch.sparse_coo_tensor(
            collect(indices), collect(values), shape, is_coalesced=coalesced, check_invariants=False
        )
    segment, offset, dtype, shape = slip
    return torch.frombuffer(segment, dtype=dtype, count=torch.Size(shape).numel(), offset=offset).view(shape)


@dataclass
class Letter:
    """An object without its tensors, which the reader puts back in any form that it likes."""

    content: bytes
    slips: list[Any]
    kinds: list[tuple[bool, bool, bool]]
    """For each tensor: whether it needs a gradient, is a leaf, is a parameter."""

    def open(self, tensors: Sequence[Tensor], residents: Sequence[Any] = ()) -> Any:
        return Unpickler(self.content, lambda place: tensors[place] if place >= 0 else residents[~place]).load()


class LetterWriter(TravelPickler):
    """`attachments` are the tensors that it met, and `modules` name where the code that it met is from."""

    def __init__(self, residents: Mapping[int, int], reply: bool = False) -> None:
        """`residents` gives, by id, the place of each object that the reader holds already."""
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._residents, self._reply = residents, reply
        self.modules: set[str] = set()

    def write(self, obj: Any, mailbox: Mailbox) -> Letter:
        with self.session():
            self.dump(obj)
        kinds = [(each.requires_grad, each.is_leaf, isinstance(each, nn.Parameter)) for each in self.attachments]
        return Letter(self._file.getvalue(), [mailbox.put(each) for each in self.attachments], kinds)

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in _IMPORTABLE:
            return NotImplemented
        if id(obj) in self._residents:
            return attachment, (~self._residents[id(obj)],)
        if isinstance(obj, Tensor):
            return self.attach(obj)
        if isinstance(obj, type | types.FunctionType):
            self.modules.add(obj.__module__)
        # Sent back by value, a class would replace the methods of its own original with copies.
        if self._reply and isinstance(obj, type) and (ticket := internals.class_ticket(obj)):
            return internals.class_by_ticket, (ticket,)
        return super().reducer_override(obj)
