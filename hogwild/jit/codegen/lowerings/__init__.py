"""Torch's kernels as statements. A lowering gets the writer, the results, and then all arguments of the kernel."""

from collections.abc import Callable

from hogwild.jit.codegen.lowerings import (
    attention,
    convolutions,
    copies,
    draws,
    indexing,
    lists,
    losses,
    normalizations,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
)

_MODULES = (
    attention,
    convolutions,
    copies,
    draws,
    indexing,
    lists,
    losses,
    normalizations,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
)
LOWERINGS: dict[str, Callable[..., object]] = {
    name: lowering for module in _MODULES for names, lowering in module.LOWERINGS.items() for name in names.split()
}
