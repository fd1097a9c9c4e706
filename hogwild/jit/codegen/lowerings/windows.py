"""Views for convolutions and pooling. Maps go by sample, row, column and channel. Vectors run along channels."""

from collections.abc import Sequence
from typing import TypeVar

from hogwild.jit.codegen.expressions import Load, Strided
from hogwild.jit.codegen.writer import Writer

Pair = Sequence[int]
Maps = TypeVar("Maps", bound=Strided)


def channels_last(maps: Maps) -> Maps:
    """One dimension counts as a single row."""
    return maps.permute(0, 2, 3, 1) if len(maps.shape) == 4 else maps.permute(0, None, 2, 1)


def stored_channels_last(writer: Writer, result: Load) -> Load:
    """Later kernels follow that layout, until one needs torch's."""
    return channels_last(writer.store_as(result, [0, *range(2, len(result.shape)), 1]))


def with_margins(writer: Writer, like: Load, padding: Pair, value: float = 0) -> tuple[Load, Load]:
    """A temporary with the shape of the padded maps, filled with a value, and the part where the maps belong."""
    count, height, width, channels = like.shape
    above, left = padding
    whole = writer.assign(writer.temporary((count, height + 2 * above, width + 2 * left, channels), like.dtype), value)
    return whole, whole.narrow(1, above, height).narrow(2, left, width)


def padded(writer: Writer, maps: Load, padding: Pair, value: float = 0) -> Load:
    if not any(padding):
        return maps
    whole, inside = with_margins(writer, maps, padding, value)
    writer.assign(inside, maps)
    return whole


def windows_of(maps: Maps, counts: Pair, window: Pair, stride: Pair, dilation: Pair) -> Maps:
    """By sample, the window's row and column, the row and column inside it, and channel."""
    sample, row, column, channel = maps.strides
    strides = (sample, row * stride[0], column * stride[1], row * dilation[0], column * dilation[1], channel)
    return maps.as_strided((maps.shape[0], *counts, *window, maps.shape[3]), strides)
