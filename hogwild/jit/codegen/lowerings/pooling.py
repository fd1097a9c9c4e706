"""Pooling in two dimensions."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hogwild.jit.codegen.expressions import Constant, Load, Node, Position, indices, require, scalar, where
from hogwild.jit.codegen.llvm.values import INT, LONG
from hogwild.jit.codegen.lowerings.windows import Maps, Pair, channels_last, padded, windows_of, with_margins
from hogwild.jit.codegen.writer import Writer

_LARGEST_WINDOW = 9


class _Pooling(NamedTuple):
    window: Pair
    stride: Pair
    padding: Pair

    @classmethod
    def of(cls, window: Pair, stride: Pair, padding: Pair, ceil: bool) -> "_Pooling":
        require(not ceil)
        return cls(*[(given[0], given[-1]) for given in (window, stride or window, padding)])

    def windows(self, maps: Maps, pooled: Load) -> Maps:
        return windows_of(maps, pooled.shape[1:3], self.window, self.stride, (1, 1))


def _maps(load: Load) -> Load:
    return channels_last(load if len(load.shape) == 4 else load.unsqueeze(0))


def _spread(pooled: Load) -> Load:
    return pooled.permute(0, 1, 2, None, None, 3)


def _numbers(maps: Load, padding: Pair) -> tuple[Position, Position, Position]:
    """For each entry of the padded maps: its index within its map, its row and its column."""
    count, height, width, channels = maps.shape
    above, left = padding
    shape = count, height + 2 * above, width + 2 * left, channels
    return Position(-above * width - left, shape, (0, width, 1, 0)), indices(shape, 1, -above), indices(shape, 2, -left)


def _max_pool(
    writer: Writer,
    out: Load,
    chosen_indices: Load,
    x: Load,
    window: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    ceil: bool,
) -> None:
    pooling = _Pooling.of(window, stride, padding, ceil)
    require(max(dilation) == 1 and math.prod(pooling.window) <= _LARGEST_WINDOW)
    out, chosen_indices, x = map(_maps, (out, chosen_indices, x))
    maps = [padded(writer, x, pooling.padding, -math.inf), *_numbers(x, pooling.padding)]
    best: Node = Constant(x.dtype, -math.inf)
    chosen: Node = Constant(INT, -1)
    for row, column in itertools.product(*map(range, pooling.window)):
        entry, number, *coordinates = (pooling.windows(part, out).select(4, column).select(3, row) for part in maps)
        wins = (entry > best) | entry.differs(entry)  # as in torch, the last NaN wins
        if any(pooling.padding):
            is_inside = [
                index.is_index_in(scalar(size, LONG)) for index, size in zip(coordinates, x.shape[1:3], strict=True)
            ]
            wins |= (chosen < 0) & is_inside[0] & is_inside[1]
        is_first = not (row or column or any(pooling.padding))
        best = entry if is_first else where(wins, entry, best)
        chosen = number.to(INT) if is_first else where(wins, number.to(INT), chosen)
    writer.assign(out, best)
    writer.assign(chosen_indices, chosen.to(LONG))


def _max_pool_backward(
    writer: Writer,
    out: Load,
    gradient: Load,
    _: Load,
    window: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    ceil: bool,
    chosen_indices: Load,
) -> None:
    pooling = _Pooling.of(window, stride, padding, ceil)
    require(max(dilation) == 1)
    out, gradient, chosen_indices = map(_maps, (out, gradient, chosen_indices))
    if out.strides[3] == 1:
        gradient = writer.with_unit_stride(gradient)
    is_chosen = pooling.windows(_numbers(out, pooling.padding)[0], gradient).equals(_spread(chosen_indices))
    _add_to_windows(writer, pooling, out, gradient, where(is_chosen, _spread(gradient), 0))


def _add_to_windows(writer: Writer, pooling: _Pooling, out: Load, gradient: Load, value: Node) -> None:
    windows = pooling.windows(out, gradient)
    if pooling.stride == pooling.window and windows.numel == out.numel and not any(pooling.padding):
        writer.assign(windows, value)
        return
    whole, inside = with_margins(writer, out, pooling.padding)
    windows = pooling.windows(whole, gradient)
    writer.assign(windows, windows + value)
    writer.assign(out, inside)


def _average_of(
    window: Pair, stride: Pair, padding: Pair, ceil: bool, counts_padding: bool, divisor: int | None
) -> tuple[_Pooling, int]:
    require(counts_padding or not any(padding))
    pooling = _Pooling.of(window, stride, padding, ceil)
    return pooling, divisor or math.prod(pooling.window)


def _average_pool(writer: Writer, out: Load, x: Load, *settings: Any) -> None:
    pooling, divisor = _average_of(*settings)
    out = _maps(out)
    windows = pooling.windows(padded(writer, _maps(x), pooling.padding), out)
    writer.assign(_spread(out), windows.sum() / scalar(divisor, out.dtype))


def _average_pool_backward(writer: Writer, out: Load, gradient: Load, _: Load, *settings: Any) -> None:
    pooling, divisor = _average_of(*settings)
    gradient = _maps(gradient)
    _add_to_windows(writer, pooling, _maps(out), gradient, _spread(gradient) / scalar(divisor, out.dtype))


LOWERINGS: dict[str, Callable] = {
    "max_pool2d_with_indices.default": _max_pool,
    "max_pool2d_with_indices_backward.default": _max_pool_backward,
    "avg_pool2d.default": _average_pool,
    "avg_pool2d_backward.default": _average_pool_backward,
}
