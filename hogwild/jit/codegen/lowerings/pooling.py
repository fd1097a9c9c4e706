"""Pooling in two dimensions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hogwild.jit.codegen.expressions import Load, Node, Position, require, scalar, where
from hogwild.jit.codegen.llvm.values import INT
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


def _numbers(x: Load) -> Position:
    """Each entry's index within its map."""
    return Position(0, x.shape, (0, x.shape[2], 1, 0))


def _max_pool(
    writer: Writer,
    out: Load,
    indices: Load,
    x: Load,
    window: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    ceil: bool,
) -> None:
    pooling = _Pooling.of(window, stride, padding, ceil)
    require(not any(padding) and max(dilation) == 1 and math.prod(pooling.window) <= _LARGEST_WINDOW)
    out, indices, x = map(_maps, (out, indices, x))
    taps = [(row, column) for row in range(pooling.window[0]) for column in range(pooling.window[1])]
    entries = [pooling.windows(x, out).select(4, column).select(3, row) for row, column in taps]
    numbers = [pooling.windows(_numbers(x), out).select(4, column).select(3, row).to(INT) for row, column in taps]
    best: Node = entries[0]
    chosen = numbers[0]
    for entry, number in zip(entries[1:], numbers[1:], strict=True):
        wins = (entry > best) | entry.differs(entry)  # as in torch, the last NaN wins
        best = where(wins, entry, best)
        chosen = where(wins, number, chosen)
    writer.assign(out, best)
    writer.assign(indices, chosen.to(indices.dtype))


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
    indices: Load,
) -> None:
    pooling = _Pooling.of(window, stride, padding, ceil)
    require(not any(padding) and max(dilation) == 1)
    out, gradient, indices = map(_maps, (out, gradient, indices))
    if out.strides[3] == 1:
        gradient = writer.with_unit_stride(gradient)
    is_chosen = pooling.windows(_numbers(out), gradient).equals(_spread(indices))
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
