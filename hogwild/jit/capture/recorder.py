"""Sees every kernel that torch runs, and writes it into a graph."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hogwild.jit.capture.graph import Call, Graph, Miss, Operation, Variable, View
from hogwild.jit.capture.numbers import Number
from hogwild.jit.check.sandbox import Sandbox
from hogwild.jit.refusal import Causes, users_line
from hogwild.runtime import dispatch, internals, nested, operations

aten = torch.ops.aten
MOST_OPERATIONS = 20_000
_MOST_GUARDED_VALUES = 4096
_SHAPED_BY_VALUES = ("_pack_padded_sequence", "_ctc_loss")
_RESIZES = ("resize_", "resize_as_", "set_")


class Unwatched:
    """Inside it, what this package does is not taken for a part of the user's call."""

    def __enter__(self) -> None:
        self._hook = sys.getprofile()
        sys.setprofile(None)
        self._guards = dispatch.without_function_modes(), dispatch.without_dispatch_modes()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        sys.setprofile(self._hook)


class SandboxMode(dispatch.DispatchMode):
    """Runs each kernel in a sandbox."""

    supports_higher_order_operators = True

    def __init__(self, sandbox: Sandbox, causes: Causes) -> None:
        super().__init__()
        self.causes = causes
        self.sandbox = sandbox
        self.count = 0

    def __torch_dispatch__(self, kernel: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        hook = sys.getprofile()
        sys.setprofile(None)  # it would see each call below, which takes longer than they do
        try:
            kwargs = kwargs or {}
            schema = dispatch.schema_of(kernel) if dispatch.is_plain_kernel(kernel) else None
            if schema and schema.namespace == "profiler":
                return kernel(*args, **kwargs)
            if schema and schema.is_composite:
                with self:
                    return kernel.decompose(*args, **kwargs)
            if not schema or schema.namespace not in ("aten", "hogwild"):
                self.causes.abort(f"{kernel} is not one of torch's own operations", "compute it outside the step")
            self.count += 1
            with dispatch.without_function_modes():
                return self.handle(kernel, args, kwargs, nested.instances((args, kwargs) if kwargs else args, Tensor))
        finally:
            sys.setprofile(hook)

    def handle(self, kernel: Any, args: tuple, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        return self.sandbox.run(kernel, args, kwargs, operands)


class Recorder(SandboxMode):
    def __init__(self, sandbox: Sandbox, causes: Causes) -> None:
        super().__init__(sandbox, causes)
        self.graph = Graph()
        self.thread: int | None = threading.get_ident()
        self.given_to_kernels: set[int] = set()
        """Storages. `FunctionWatch` empties it."""
        self.constants: set[int] = set()
        """Buffers that the call has filled from Python's values."""
        self._arrays: set[int] = set()
        self._unwritten: set[int] = set()
        self._buffers: dict[int, tuple[int, object]] = {}
        self._fixed: set[Variable] = set()

    @property
    def is_listening(self) -> bool:
        return self.thread == threading.get_ident()

    def handle(self, kernel: Any, args: tuple, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        schema = dispatch.schema_of(kernel)
        if schema.name == "lift_fresh":
            return self._lift(args[0])
        if self._unwritten and not (schema.is_view or schema.only_allocates):
            self._keep_contents(operands, dispatch.written_arguments(kernel, args, kwargs))
        try:
            returned = self.sandbox.run(kernel, args, kwargs, operands)
        except Exception as error:  # the function may catch it, and go a way that other calls do not
            self.causes.note(f"{schema.name} raised {type(error).__name__}")
            raise
        results = [returned] if type(returned) is Tensor else nested.instances(returned, Tensor)
        are_usual = all(map(_is_usual, operands + results))
        self.given_to_kernels.update(
            map(dispatch.storage_id, operands if are_usual else filter(internals.has_values, operands))
        )
        if schema.name in _RESIZES:
            self.causes.note(f"the step calls {schema.name}()")
        elif not are_usual:
            self._add_unusual(kernel, args, kwargs, returned)
        elif schema.only_allocates:
            self._unwritten.add(dispatch.storage_id(returned))
        elif not schema.is_view:
            self._add(kernel, args, kwargs, returned)
        return returned

    def view_of(self, tensor: Tensor) -> View:
        if not _is_usual(tensor):
            self.causes.abort("the step keeps a tensor that is sparse, nested, subclassed or not on the CPU")
        return self._view_of_usual(tensor)

    def _view_of_usual(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self._buffers:
            buffer = self.graph.new_buffer(0)
            self._buffers[key] = buffer, self.sandbox.made.get(key) or StorageWeakRef(storage)
            if key not in self.sandbox.made:
                self.graph.outside[buffer] = storage
        buffer = self._buffers[key][0]
        self.graph.sizes[buffer] = max(self.graph.sizes[buffer], storage.nbytes())  # an `out` may have grown
        return View.of(tensor, buffer)

    def call(self, function: Callable, *args: Any, **kind: Any) -> Variable:
        """Add a Python call. `kind` are further fields of `Call`."""
        result = self.graph.new_variable()
        self.graph.steps.append(Call(function, args, result, **kind))
        return result

    def compute(self, function: Callable, operands: tuple, can_fail: bool) -> Variable:
        return self.call(function, *operands, can_fail=can_fail, is_pure=not can_fail)

    def item(self, tensor: Tensor) -> Number:
        with Unwatched():
            value = self.sandbox.current(tensor).item()
            return Number(value, self.call(Tensor.item, self.view_of(tensor), is_pure=True), self)

    def expect(self, variable: Variable, value: Any) -> None:
        if variable not in self._fixed:
            self._fixed.add(variable)
            self._guard(_expect, variable, value)

    def expect_values(self, tensor: Tensor) -> None:
        """Python, or torch on its behalf, has read them where they lie."""
        with Unwatched():
            if not _is_usual(tensor) or tensor.numel() > _MOST_GUARDED_VALUES:
                self.causes.note("the step needs a large tensor's values in Python", "compute with tensors")
            elif dispatch.storage_id(tensor) in self.sandbox.written:
                self.causes.note("the step changes a tensor and then reads it in Python", "use .item()")
            else:
                self._guard(_expect_values, self.view_of(tensor), tensor.tolist())

    def _guard(self, function: Callable, operand: Any, value: Any, *more: Any, writes: Sequence[int] = ()) -> None:
        call = Call(function, (len(self.graph.guards), value, operand, *more), writes=set(writes), can_fail=True)
        self.graph.guards.append((value, users_line(sys._getframe())))
        self.graph.steps.append(call)

    def _lift(self, tensor: Tensor) -> Tensor:
        """What `torch.tensor(...)` gives is copied, since the call may go on to change it."""
        if not _is_usual(tensor):
            return tensor
        source = tensor.clone()
        copy = self.handle(aten.clone.default, (source,), {}, [source])
        self.constants.add(self.view_of(source).buffer)
        if not tensor.untyped_storage().resizable():
            self._arrays.add(self.view_of(copy).buffer)
        return copy

    def _keep_contents(self, operands: list[Tensor], written: list[Tensor]) -> None:
        """Torch's C++ code fills some small tensors from numbers with no kernel, as it does for CTC's lengths."""
        self._unwritten.difference_update(dispatch.storage_id(tensor) for tensor in written if _is_usual(tensor))
        for tensor in filter(_is_usual, operands):
            if dispatch.storage_id(tensor) in self._unwritten and tensor.numel() <= _MOST_GUARDED_VALUES:
                self._unwritten.remove(dispatch.storage_id(tensor))
                whole = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage())
                source = whole.clone()
                self.constants.add(self.view_of(source).buffer)
                self._add(aten.copy_.default, (whole, source), {}, whole)

    def _add(self, kernel: Any, args: tuple, kwargs: dict[str, Any], returned: Any) -> None:
        views = nested.substitute(args, Tensor, self._operand)
        keyword_views = nested.substitute(kwargs, Tensor, self._operand) if kwargs else {}
        flat = [returned] if type(returned) is Tensor else nested.leaves(returned) if returned is not None else []
        if type(returned) is not Tensor and not all(part is None or isinstance(part, Tensor) for part in flat):
            if kernel is aten._local_scalar_dense.default:
                self._guard(_expect_item, views[0], returned)
            elif nested.instances(returned, Tensor):
                self.causes.note(f"{operations.name_of(kernel)} gives both tensors and numbers")
            elif kernel is not aten.is_same_size.default:
                self._guard(_expect_answer, partial(_call, kernel), returned, views, keyword_views)
            return
        results = [None if part is None else self._view_of_usual(part) for part in flat]
        changed = {self.view_of(tensor).buffer for tensor in dispatch.written_arguments(kernel, args, kwargs)}
        operation = Operation.of(kernel, views, keyword_views, results, changed)
        operation.can_fail = operations.can_fail(kernel, args)
        if not operation.changes and results and operation.writes <= operation.reads:
            return  # a view, though its schema does not say so
        if not operation.changes.isdisjoint(self._arrays):
            self.causes.note("the step changes a NumPy array through a tensor", "keep a tensor in its place")
        if _is_shaped_by_values(kernel, args):
            shapes = [tuple(part.shape) for part in flat]
            self._guard(
                _expect_shapes,
                partial(_call, kernel),
                shapes,
                views,
                keyword_views,
                results,
                writes=list(operation.writes),
            )
        else:
            self.graph.steps.append(operation)
        if len(self.graph.steps) > MOST_OPERATIONS:
            self.causes.abort(f"one step has over {MOST_OPERATIONS:,} operations", with_line=False)

    def _add_unusual(self, kernel: Any, args: tuple, kwargs: dict[str, Any], returned: Any) -> None:
        """A sparse matrix that stays the same, such as a graph's edges, is a constant of the recording."""
        operands = nested.instances((args, kwargs), Tensor)
        results = nested.instances(returned, Tensor)
        is_constant = [_is_sparse_constant(tensor) for tensor in operands]
        if (
            operands
            and all(is_constant)
            and all(map(_is_sparse_constant, results))
            and not operations.is_random(kernel)
        ):
            return
        is_readable = all(flag or _is_usual(tensor) for flag, tensor in zip(is_constant, operands, strict=True))
        if is_readable and all(map(_is_usual, results)) and not dispatch.schema_of(kernel).is_view:
            self._add(kernel, args, kwargs, returned)
        elif not all(tensor.is_cpu for tensor in [*operands, *results]):
            self.causes.abort("the step computes on another device than the CPU", with_line=False)
        else:
            self.causes.note("the step computes with a sparse, nested or subclassed tensor", "use a dense one")

    def _operand(self, tensor: Tensor) -> View | Tensor:
        return self._view_of_usual(tensor) if tensor.layout is torch.strided else tensor


def _call(kernel: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return dispatch.function_of(kernel)(*args, **kwargs)


def _expect(guard: int, expected: Any, value: Any) -> None:
    if value != expected:
        raise Miss(guard, value)


def _expect_item(guard: int, expected: Any, tensor: Tensor) -> None:
    if tensor.item() != expected:
        raise Miss(guard, tensor.item())


def _expect_values(guard: int, expected: Any, tensor: Tensor) -> None:
    _expect(guard, expected, tensor.tolist())


def _expect_answer(guard: int, expected: Any, call: Callable, args: tuple, kwargs: dict) -> None:
    _expect(guard, expected, call(args, kwargs))


def _expect_shapes(guard: int, expected: Any, call: Callable, args: tuple, kwargs: dict, results: list[Tensor]) -> None:
    returned = nested.leaves(call(args, kwargs))
    _expect(guard, expected, [tuple(tensor.shape) for tensor in returned])
    for result, tensor in zip(results, returned, strict=True):
        result.copy_(tensor)


def _is_shaped_by_values(kernel: Any, args: tuple) -> bool:
    schema = dispatch.schema_of(kernel)
    if schema.name == "index":
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return schema.is_shaped_by_values or schema.name in _SHAPED_BY_VALUES


def _is_usual(tensor: Tensor) -> bool:
    return (
        tensor.is_cpu
        and internals.has_values(tensor)
        and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def _is_sparse_constant(tensor: Tensor) -> bool:
    is_sparse = tensor.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
    return is_sparse and tensor.is_cpu and not tensor.requires_grad and not hasattr(tensor, "rows_of_lookups")
