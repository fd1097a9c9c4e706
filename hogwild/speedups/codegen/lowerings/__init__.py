"""Torch's kernels as statements. A lowering gets the writer, the results, and then all arguments of the kernel."""

from collections.abc import Callable

from hogwild.speedups.codegen.lowerings import (
    convolutions,
    copies,
    losses,
    normalizations,
    pointwise,
    products,
    reductions,
)

LOWERINGS: dict[str, Callable[..., object]] = {
    name: lowering
    for module in (convolutions, copies, losses, normalizations, pointwise, products, reductions)
    for name, lowering in module.LOWERINGS.items()
}
