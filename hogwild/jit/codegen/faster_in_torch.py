"""The few large calls that torch's libraries compute faster than generated code.

Shapes and the processor decide, and never a clock, so that a seeded run repeats.
"""

import math

import torch

from hogwild.jit.capture.graph import Operation, View
from hogwild.jit.codegen.llvm.values import FLOAT
from hogwild.jit.codegen.target import Target

_ATEN = torch.ops.aten
_BEYOND_THE_CACHE = 1 << 20
"""Entries of a matrix. BLAS then gains by copying blocks of it, which the tiles do not."""
_SHORTEST_SIDE = 128
_LARGE_CONVOLUTION = 1 << 19
"""Multiply-adds of vectors. Below that, torch's fixed cost and its other layout outweigh the gain."""


def is_faster_in_torch(operation: Operation, target: Target) -> bool:
    args = operation.args
    if operation.kernel is _ATEN.mm.default:
        return _is_product_faster(args[0], args[1], target)
    if operation.kernel is _ATEN.addmm.default:
        return _is_product_faster(args[1], args[2], target)
    if operation.kernel is _ATEN.convolution.default:
        return _is_convolution_faster(operation.results[0], args[1], args[6], args[8], target)
    if operation.kernel is _ATEN.convolution_backward.default:
        return _is_convolution_faster(args[0], args[2], args[7], args[9], target)
    return False


def _is_product_faster(left: View, right: View, target: Target) -> bool:
    rows, terms = left.shape
    columns = right.shape[1]
    if max(rows * terms, terms * columns, rows * columns) < _BEYOND_THE_CACHE:
        return False
    if rows == 1:  # a generated loop would go down the columns
        return terms > 1 and right.strides[1] == 1
    return target.has_fast_blas and min(rows, terms, columns) >= _SHORTEST_SIDE


def _is_convolution_faster(
    outputs: View | None, filters: View, is_transposed: bool, groups: int, target: Target
) -> bool:
    """Vectors run along a group's channels, or along all of a depthwise convolution. Few channels waste most lanes."""
    if outputs is None or groups == 1 or is_transposed or filters.dtype != torch.float32:
        return False
    lanes = target.lanes(FLOAT)
    is_depthwise = filters.shape[:2] == (groups, 1)
    channels = groups if is_depthwise else filters.shape[0] // groups
    if channels > (lanes // 4 if is_depthwise else lanes):
        return False
    return math.prod(outputs.shape) * math.prod(filters.shape[1:]) >= _LARGE_CONVOLUTION * channels
