"""Attention over short sequences. The weights of the forward pass are kept for the backward pass."""

import math
from collections.abc import Callable

from hogwild.jit.codegen.expressions import Load, Node, Position, log, require, scalar, where
from hogwild.jit.codegen.lowerings.products import matmul, transposed
from hogwild.jit.codegen.lowerings.reductions import softmax
from hogwild.jit.codegen.writer import Writer

_MOST_KEYS_FOR_A_FEATURE = 8
"""Beyond it the weights would take much more memory than torch's kernel, which keeps none."""


def _scale_of(queries: Load, scale: float | None) -> Node:
    return scalar(1 / math.sqrt(queries.shape[-1]) if scale is None else scale, queries.dtype)


def _attention(
    writer: Writer,
    out: Load,
    logarithms: Load,
    queries: Load,
    keys: Load,
    values: Load,
    dropout: float,
    is_causal: bool,
    mask: Load | None,
    scale: float | None,
) -> None:
    require(not dropout and queries.shape[:2] == keys.shape[:2] == values.shape[:2])
    require(keys.shape[2] <= _MOST_KEYS_FOR_A_FEATURE * keys.shape[3])
    weights = writer.temporary((*queries.shape[:3], keys.shape[2]), out.dtype)
    matmul(writer, weights, queries, transposed(keys))
    scores = weights * _scale_of(queries, scale)
    if mask:
        scores = scores + mask
    if is_causal:
        scores = where(Position(0, weights.shape[2:], (1, -1)) >= 0, scores, -math.inf)
    writer.assign(weights, scores)
    peak, sums = softmax(writer, weights, weights, -1, is_safe=True)
    writer.assign(logarithms.unsqueeze(-1), peak + log(sums))
    matmul(writer, out, weights, values)
    writer.saved[logarithms.buffer] = [weights]


def _attention_backward(
    writer: Writer,
    to_queries: Load,
    to_keys: Load,
    to_values: Load,
    gradient: Load,
    queries: Load,
    keys: Load,
    values: Load,
    out: Load,
    logarithms: Load,
    *settings: float | None,
) -> None:
    require(logarithms.buffer in writer.saved)
    [weights] = writer.saved[logarithms.buffer]
    matmul(writer, to_values, transposed(weights), gradient)
    to_scores = matmul(writer, writer.temporary(weights.shape, out.dtype), gradient, transposed(values))
    sums = writer.reduced((gradient * out).sum(), weights, [3])
    writer.assign(to_scores, weights * (to_scores - sums) * _scale_of(queries, settings[-1]))
    matmul(writer, to_queries, to_scores, keys)
    matmul(writer, to_keys, transposed(to_scores), queries)


LOWERINGS: dict[str, Callable] = {
    "_scaled_dot_product_flash_attention_for_cpu.default": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward.default": _attention_backward,
}
