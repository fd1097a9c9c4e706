"""Finds the cheapest call that leaves a kernel's results in the same buffers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hogwild.runtime import dispatch, nested
from hogwild.runtime.console import without_warnings

Call = Callable[[], object]
Way = Callable[[Any, tuple, dict, Sequence[Tensor | None]], Call | None]
"""From a kernel, its arguments and its buffers to a call, if this way applies."""
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_chosen: dict[tuple, Way] = {}


def bind(
    kernel: Any, args: tuple, kwargs: dict, results: Sequence[Tensor | None], replace: Callable[[Call], None]
) -> Call:
    """The first call of a new kind of kernel tries the ways in turn, and then hands the one that works to `replace`."""
    layouts = tuple(None if result is None else (result.dim(), result.is_contiguous()) for result in results)
    key = (kernel, tuple(map(type, args)), tuple(kwargs), layouts)
    known = _chosen[key](kernel, args, kwargs, results) if key in _chosen else None
    if known:
        return known

    def try_ways() -> None:
        for way in _WAYS:
            call = way(kernel, args, kwargs, results)
            if call and _works(call, [result for result in results if result is not None]):
                break
        else:
            way = _copying
            call = _copying(kernel, args, kwargs, results)
            call()
        _chosen[key] = way
        replace(call)

    return try_ways


def _works(call: Call, buffers: list[Tensor]) -> bool:
    """A way fails if the kernel takes no such arguments, or gives its `out` another shape."""
    before = list(map(_layout_of, buffers))
    with suppress(TypeError, RuntimeError), without_warnings():
        call()
        if before == list(map(_layout_of, buffers)):
            return True
    for buffer, layout in zip(buffers, before, strict=True):
        buffer.as_strided_(*layout)
    return False


def _layout_of(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def copy_results(results: Sequence[Tensor | None], returned: Any) -> None:
    for buffer, new in zip(results, nested.leaves(returned), strict=False):
        if buffer is not None and buffer is not new:
            if buffer.shape != new.shape:
                raise RuntimeError("a shape depends on the values in a tensor")
            buffer.copy_(new)


def _simpler(kernel: Any, args: tuple, kwargs: dict, results: Sequence[Tensor | None]) -> Call | None:
    """Torch's own `out=` of these makes a new tensor first."""
    name = kernel.overloadpacket.__name__
    result = results[0] if results else None
    if result is None:
        return None
    if name in _FILLS:
        return partial(result.fill_, _FILLS[name])
    if name == "embedding" and args[1].is_contiguous() and result.is_contiguous() and result.numel():
        return partial(torch.index_select, args[0], 0, args[1].view(-1), out=result.view(-1, result.shape[-1]))
    if name == "scalar_tensor":
        return partial(result.fill_, args[0])
    if kernel is torch.ops.aten.sum.default and not kwargs:
        return partial(torch.sum, args[0], list(range(args[0].dim())), out=result)
    if name in ("clone", "_to_copy"):
        return partial(result.copy_, args[0])
    return partial(torch.clamp_min, args[0], 0, out=result) if name == "relu" else None


def _method(kernel: Any, args: tuple, kwargs: dict, results: Sequence[Tensor | None]) -> Call | None:
    method = dispatch.tensor_method(kernel) if dispatch.changes_first_argument(kernel) else None
    return partial(method, *args, **kwargs) if method else None


def _binding(kernel: Any, args: tuple, kwargs: dict, results: Sequence[Tensor | None]) -> Call | None:
    """Torch's Python functions parse their arguments faster than its operators do."""
    function = dispatch.python_binding(kernel)
    if function is None or dispatch.out_variant(kernel) is None or any(result is None for result in results):
        return None
    return partial(function, *args, **kwargs, out=results[0] if len(results) == 1 else tuple(results))


def _out_variant(kernel: Any, args: tuple, kwargs: dict, results: Sequence[Tensor | None]) -> Call | None:
    variant = dispatch.out_variant(kernel)
    if variant is None or any(result is None for result in results):
        return None
    function, names = variant
    return partial(function, *args, **kwargs, **dict(zip(names, results, strict=True)))


def _copying(kernel: Any, args: tuple, kwargs: dict, results: Sequence[Tensor | None]) -> Call:
    function = dispatch.function_of(kernel)
    if dispatch.changes_first_argument(kernel):
        return partial(function, *args, **kwargs)
    if kernel.overloadpacket.__name__ == "mkldnn_rnn_layer":  # it keeps what its backward pass needs only then
        function = torch.enable_grad()(function)
    return lambda: copy_results(results, function(*args, **kwargs))


_WAYS: tuple[Way, ...] = (_simpler, _method, _binding, _out_variant)
