"""Sees every kernel that torch runs, and writes it into a graph."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from hogwild.runtime import internals, operations
from hogwild.runtime.dispatch import DispatchMode, storage_id, written_arguments
from hogwild.speedups.graph.graph import Buffer, Graph, Operation, View, operands, substitute
from hogwild.speedups.graph.numbers import Position
from hogwild.verify.refusal import Refusal, users_line

aten = torch.ops.aten
MOST_BYTES = 64 << 20
MOST_OPERATIONS = 20_000
NEEDS_VALUE = "the step needs a tensor's value in Python, as a branch or .item() does"
_DEPENDS_ON_VALUES = ("_pack_padded_sequence", "_ctc_loss", "_nested_tensor_from_mask_left_aligned")
_RESIZES = ("resize_", "resize_as_", "set_")
# Only the shape of their first argument matters.
_SHAPE_ONLY = (
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
)
# They read a value only to raise an error if it is bad.
_VALIDATIONS = {
    ("torch.distributions.distribution", "__init__"),
    ("torch.distributions.distribution", "_validate_sample"),
    ("torch.nn.functional", "gaussian_nll_loss"),
}


class Recorder(DispatchMode):
    def __init__(self, position: Position, owners: Iterable[Tensor]) -> None:
        """`owners` are the tensors that a sandbox points elsewhere. Any other that outlasts the step stays put."""
        super().__init__()
        self.graph = Graph(position)
        self.refusal: Refusal | None = None
        """Kept, since the user's code may catch it."""
        self._owners = {storage_id(owner): owner for owner in owners}
        self._buffers: dict[int, int] = {}
        self._held: list[torch.UntypedStorage] = []
        self._bytes = 0
        self._is_paused = False

    def __torch_dispatch__(self, kernel: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or kernel.namespace == "profiler":
            return kernel(*args, **kwargs)
        if kernel is aten._local_scalar_dense.default:
            return self._read_value(args[0])
        self._refuse_unsuited(kernel, args)
        if kernel is aten.lift_fresh.default:  # torch.tensor(...), which the step may go on to change
            kernel = aten.clone.default
        view_args, view_kwargs = substitute((args, kwargs), self.view_of, Tensor)
        changed = substitute(written_arguments(kernel, args, kwargs), self.view_of, Tensor)
        returned = kernel(*args, **kwargs)
        is_plain = operations.is_plain(kernel, args)
        self._add(kernel, view_args, view_kwargs, returned, {view.buffer for view in _views_in(changed)}, is_plain)
        return returned

    def call(self, function: Callable, args: tuple, view_args: tuple) -> Any:
        """Run a function of ours, and record it as one operation."""
        with self.paused():
            returned = function(*args)
        self._add(function, view_args, {}, returned, set(), is_plain=False)
        return returned

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def view_of(self, tensor: Tensor, is_new: bool = False) -> View:
        """A tensor in unknown memory outlasts the step, unless it `is_new`."""
        if not _is_usual(tensor):
            self.refuse("the step uses a sparse, nested or subclassed tensor")
        number = self._buffers.setdefault(storage_id(tensor), len(self.graph.buffers))
        view = _view(number, tensor)
        if number < len(self.graph.buffers):
            return view
        self._held.append(tensor.untyped_storage())  # so that no later one gets its id, even if `.data` is rebound
        size = tensor.untyped_storage().nbytes()
        if is_new:
            self.graph.buffers.append(Buffer(size, view))
            self._bytes += size
        else:
            with self.paused():
                owner = self._owners.get(storage_id(tensor), tensor.data)
            self.graph.buffers.append(Buffer(size, _view(number, owner), owner))
        if self._bytes > MOST_BYTES:
            self.refuse(f"one step computes over {MOST_BYTES >> 20} MB, so little of its time goes into Python", False)
        return view

    def refuse(self, reason: str, with_line: bool = True) -> NoReturn:
        self.refusal = self.refusal or Refusal(reason + (users_line(sys._getframe()) if with_line else ""))
        raise self.refusal

    def _add(self, kernel: Any, args: tuple, kwargs: dict, returned: Any, changes: set[int], is_plain: bool) -> None:
        known = len(self.graph.buffers)
        flat = [part for own in _as_list(returned) for part in _as_list(own)] if returned is not None else []
        if not all(part is None or isinstance(part, Tensor) for part in flat):
            if any(isinstance(part, Tensor) for part in flat) or kernel is not aten.is_same_size.default:
                self.refuse(NEEDS_VALUE)
            return
        results = [None if part is None else self.view_of(part, is_new=True) for part in flat]
        created = set(range(known, len(self.graph.buffers)))
        operation = Operation(kernel, args, kwargs, results, set(), created | changes, changes, is_plain)
        read = (args[1:], kwargs) if operation.name in _SHAPE_ONLY else (args, kwargs)
        operation.reads = {view.buffer for view in _views_in(read)}
        if operation.is_torchs and torch.Tag.inplace_view in kernel.tags:
            operation.writes = operation.changes = set()
        if operation.writes or not results:
            self.graph.operations.append(operation)
        else:
            for view in _views_in(results):
                if view != args[0] and view != self.graph.buffers[view.buffer].whole:
                    self.graph.views.setdefault(view, operation)
        if len(self.graph.operations) > MOST_OPERATIONS:
            self.refuse(f"one step has over {MOST_OPERATIONS:,} operations", with_line=False)

    def _read_value(self, tensor: Tensor) -> Any:
        frame: FrameType | None = sys._getframe()
        while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _VALIDATIONS:
            frame = frame.f_back
        if frame is None or tensor.dtype != torch.bool:
            self.refuse(NEEDS_VALUE)
        value = aten._local_scalar_dense.default(tensor)
        self.call(expect, (tensor, value), (self.view_of(tensor), value))
        return value

    def _refuse_unsuited(self, kernel: Any, args: tuple) -> None:
        """Each of torch's own kernels raises its own errors in a replay. Only its shapes must stay the same."""
        name = operations.name_of(kernel)
        if kernel.namespace != "aten":
            self.refuse(f"{kernel} is not one of torch's own operations")
        if torch.Tag.data_dependent_output in kernel.tags:
            self.refuse(NEEDS_VALUE)
        depends = torch.Tag.dynamic_output_shape in kernel.tags or name in _DEPENDS_ON_VALUES
        if name == "index":
            depends = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        if depends:
            self.refuse(f"the shape that {name.strip('_')} gives depends on the values in a tensor")
        if name in _RESIZES:
            self.refuse(f"the step calls {name}()")


def expect(flag: Tensor, value: bool) -> None:
    if flag.item() != value:
        raise ValueError("a check of values has failed")


def _is_usual(tensor: Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and not (special or internals.is_wrapper_subclass(tensor))


def _view(buffer: int, tensor: Tensor) -> View:
    return View(buffer, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def _views_in(value: Any) -> list[View]:
    return [operand for operand in operands(value) if isinstance(operand, View)]


def _as_list(value: Any) -> list:
    return list(value) if isinstance(value, list | tuple) else [value]
