"""The `_foreach` kernels that clipping and weight averages use."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hogwild.jit.codegen.expressions import Load, require
from hogwild.jit.codegen.lowerings import copies, pointwise, reductions
from hogwild.jit.codegen.writer import Writer


def _each(lowering: Callable, writer: Writer, *arguments: Any) -> None:
    """One result for each tensor comes first, unless the kernel works in place."""
    count = next(index for index, argument in enumerate(arguments) if not isinstance(argument, Load))
    operands = arguments[count:]
    results: Sequence[Load] = arguments[:count] or operands[0]
    require(len(results) == len(operands[0]))
    for index, result in enumerate(results):
        lowering(writer, result, *[part[index] if isinstance(part, list | tuple) else part for part in operands])


def _norm(writer: Writer, out: Load, x: Load, order: float, *_: object) -> None:
    reductions.norm(writer, out, x, order, None)


LOWERINGS: dict[str, Callable] = {
    "_foreach_norm.Scalar": partial(_each, _norm),
    "_foreach_mul.Tensor _foreach_mul.Scalar _foreach_mul.List": partial(_each, pointwise.multiply),
    "_foreach_add.List _foreach_add.Tensor": partial(_each, pointwise.add),
    "_foreach_lerp.Scalar": partial(_each, pointwise.LOWERINGS["lerp.Scalar lerp.Tensor"]),
    "_foreach_copy.default": partial(_each, lambda writer, out, _, source, *__: copies.copy(writer, out, source)),
    "_foreach_zero.default": partial(_each, lambda writer, out, _: writer.assign(out, 0)),
}
