"""Breaks a kernel that has no lowering into simpler ones, by torch's own table."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hogwild.jit.capture.graph import Operation, View
from hogwild.jit.codegen.expressions import LeftToTorch, require
from hogwild.runtime import dispatch, nested, operations
from hogwild.runtime.console import without_warnings

aten = torch.ops.aten
_of_no_use: set[Any] = set()


def decomposed(operation: Operation, sizes: list[int]) -> list[Operation]:
    """The new buffers that they need are added to `sizes`."""
    kernel = dispatch.out_of_place(operation.kernel)
    function = dispatch.decomposition_of(kernel)
    # A decomposition does not raise torch's errors for bad values.
    if function is None or operation.can_fail or kernel in _of_no_use:
        raise LeftToTorch
    tracer = _Tracer(sizes)
    args, kwargs = nested.substitute((operation.args, operation.kwargs), View, tracer.zeros_for)
    try:
        with without_warnings(), dispatch.kernels_only(), torch.no_grad(), tracer:
            returned = nested.leaves(function(*args, **kwargs))
    except Exception:
        _of_no_use.add(kernel)
        raise LeftToTorch from None
    require(len(returned) == len(operation.results))
    parts = tracer.operations
    for result, tensor in zip(operation.results, returned, strict=True):
        if result is not None and 0 not in result.shape:
            require(isinstance(tensor, Tensor) and (tensor.shape, tensor.dtype) == (result.shape, result.dtype))
            parts.append(Operation.of(aten.clone.default, (tracer.view_of(tensor),), {}, [result], operation.changes))
    return parts


class _Tracer(dispatch.DispatchMode):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._sizes = sizes
        self._homes: dict[int, tuple[Tensor, int, int]] = {}
        """By storage: a tensor that keeps it alive, its buffer, and where in that it starts."""

    def zeros_for(self, view: View) -> Tensor:
        tensor = torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device="cpu")
        tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        self._homes[dispatch.storage_id(tensor)] = tensor, view.buffer, view.offset
        return tensor

    def view_of(self, tensor: Tensor) -> View:
        require(dispatch.storage_id(tensor) in self._homes)
        first, buffer, start = self._homes[dispatch.storage_id(tensor)]
        require(first.dtype == tensor.dtype)
        view = View.of(tensor, buffer)
        return replace(view, offset=view.offset + start)

    def __torch_dispatch__(self, kernel: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dispatch.schema_of(kernel).is_composite:
            with self:
                return kernel.decompose(*args, **kwargs)
        require(kernel.is_view or operations.is_plain(kernel, args))
        returned = kernel(*args, **kwargs)
        results = nested.instances(returned, Tensor)
        new = [tensor for tensor in results if dispatch.storage_id(tensor) not in self._homes]
        for tensor in new:
            self._homes[dispatch.storage_id(tensor)] = tensor, len(self._sizes), 0
            self._sizes.append(tensor.untyped_storage().nbytes())
        written = dispatch.written_arguments(kernel, args, kwargs)
        if (new or written) and not dispatch.schema_of(kernel).only_allocates:
            views, keyword_views, outputs = nested.substitute((args, kwargs, results), Tensor, self.view_of)
            changes = {self.view_of(tensor).buffer for tensor in written}
            self.operations.append(Operation.of(kernel, views, keyword_views, outputs, changes))
        return returned
