"""Small convolutions and max pooling in two dimensions. Their vectors run along the channels."""

from collections.abc import Callable, Sequence

from hogwild.runtime.jit.values import Value, where
from hogwild.speedups.codegen.lowerings.copies import fill
from hogwild.speedups.codegen.lowerings.products import add_product
from hogwild.speedups.codegen.statements import Load, apply, position, total
from hogwild.speedups.codegen.writer import Writer, has_unit_stride, require, require_floats
from hogwild.speedups.convolution.sizes import LARGEST_FILTERS

_LARGEST_WINDOW = 9
_SHORTEST_ROW = 6
Pair = Sequence[int]


def _channels_last(maps: Load) -> Load:
    return maps.permute(0, 2, 3, 1)


def _pair(given: Pair) -> tuple[int, int]:
    return given[0], given[-1]


def _zeros_around(writer: Writer, maps: Load, padding: Pair) -> tuple[Load, Load]:
    """Zeros with the shape of the padded maps, and the part where the maps belong."""
    count, height, width, channels = maps.shape
    above, left = _pair(padding)
    whole = writer.temporary((count, height + 2 * above, width + 2 * left, channels))
    fill(writer, whole, 0)
    return whole, whole.narrow(1, above, height).narrow(2, left, width)


def _padded(writer: Writer, maps: Load, padding: Pair) -> Load:
    if not any(padding):
        return maps
    whole, inside = _zeros_around(writer, maps, padding)
    writer.assign(inside, maps)
    return whole


def _windows(maps: Load, places: Pair, window: Pair, stride: Pair) -> Load:
    """By sample, the window's row and column, the row and column inside it, and channel."""
    sample, row, column, channel = maps.strides
    down, across = _pair(stride)
    return maps.as_strided(
        (maps.shape[0], *places, *window, maps.shape[3]), (sample, row * down, column * across, row, column, channel)
    )


def _require_usual(x: Load, filters: Load, dilation: Pair, transposed: bool, groups: int) -> None:
    require_floats(x, filters)
    require(len(x.shape) == 4 and filters.numel <= LARGEST_FILTERS and max(dilation) == groups == 1 and not transposed)


def _convolution(
    writer: Writer,
    out: Load,
    x: Load,
    filters: Load,
    bias: Load | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    transposed: bool,
    _: object,
    groups: int,
) -> None:
    _require_usual(x, filters, dilation, transposed, groups)
    out = _channels_last(out)
    target = out if has_unit_stride(out) else writer.temporary(out.shape)
    windows = _windows(_padded(writer, _channels_last(x), padding), out.shape[1:3], filters.shape[2:], stride)
    by_output = writer.with_unit_stride(filters.permute(2, 3, 1, 0))
    places = (0, 1, 2) if out.shape[2] >= _SHORTEST_ROW else (1, 2, 0)
    add_product(
        writer,
        (*target.permute(*places, 3).shape, *by_output.shape[:3]),
        3,
        target.permute(*places, 3, None, None, None),
        windows.permute(*places, None, 3, 4, 5),
        by_output.permute(3, 0, 1, 2),
        bias and writer.with_unit_stride(bias).permute(0, None, None, None),
    )
    if target is not out:
        writer.assign(out, target)


def _convolution_backward(
    writer: Writer,
    to_x: Load | None,
    to_filters: Load | None,
    to_bias: Load | None,
    gradient: Load,
    x: Load,
    filters: Load,
    _: object,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    transposed: bool,
    __: object,
    groups: int,
    ___: object,
) -> None:
    _require_usual(x, filters, dilation, transposed, groups)
    gradient = writer.with_unit_stride(_channels_last(gradient))
    if to_x:
        whole, inside = _zeros_around(writer, _channels_last(x), padding)
        _spread(writer, _windows(whole, gradient.shape[1:3], filters.shape[2:], stride), gradient, filters)
        writer.assign(_channels_last(to_x), inside)
    if to_filters:
        windows = _windows(_padded(writer, _channels_last(x), padding), gradient.shape[1:3], filters.shape[2:], stride)
        _filter_gradient(writer, to_filters.permute(2, 3, 1, 0), gradient, windows)
    if to_bias:
        by_sample = writer.assign(writer.temporary((gradient.shape[0], 1, 1, gradient.shape[3])), total(gradient))
        writer.assign(to_bias, total(by_sample))


def _spread(writer: Writer, windows: Load, gradient: Load, filters: Load) -> None:
    """Adds to each window. The rows of a tile are samples, since the windows of one sample overlap."""
    filters = _channels_last(filters)
    contiguous = writer.assign(writer.temporary(filters.shape), filters)
    outputs, height, width, channels = filters.shape
    run = width * channels
    right = contiguous.as_strided((outputs, height, run), (height * run, run, 1))
    target = windows.as_strided((*windows.shape[:4], run), (*windows.strides[:4], 1)).permute(1, 2, 3, 0, 4, None)
    shape = (*target.shape[:5], outputs)
    add_product(
        writer, shape, 1, target, gradient.permute(1, 2, None, 0, None, 3), right.permute(1, None, 2, 0), target
    )


def _filter_gradient(writer: Writer, out: Load, gradient: Load, windows: Load) -> None:
    sums = writer.temporary(out.shape)
    fill(writer, sums, 0)
    dims = sorted(range(3), key=lambda dim: out.shape[dim])  # the longest gives the rows
    target = sums.permute(None, *dims, 3, None, None)
    left = windows.permute(0, *[dim + 3 for dim in dims], None, 1, 2)
    shape = (*left.shape[:4], out.shape[3], *left.shape[5:])
    add_product(writer, shape, 2, target, left, gradient.permute(0, None, None, None, 3, 1, 2), target)
    writer.assign(out, sums)


def _pooling_windows(x: Load, out: Load, window: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil: bool) -> Load:
    require(len(x.shape) == 4 and not any(padding) and max(dilation) == 1 and not ceil)
    require(window[0] * window[-1] <= _LARGEST_WINDOW)
    return _windows(_channels_last(x), out.shape[2:], _pair(window), stride or window)


def _places_in(x: Load) -> Load:
    return position(x.shape, (0, 0, x.shape[3], 1))


def _first_largest(*values: Value) -> Value:
    """Of some entries and then as many results: that of the largest entry. As in torch, the last NaN wins."""
    count = len(values) // 2
    best = values[0]
    chosen = values[count]
    for entry, result in zip(values[1:count], values[count + 1 :], strict=True):
        wins = (entry > best) | entry.differs(entry)
        best = where(wins, entry, best)
        chosen = where(wins, result, chosen)
    return chosen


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
    require_floats(x)

    def entries_of(maps: Load) -> list[Load]:
        windows = _pooling_windows(maps, out, window, stride, padding, dilation, ceil)
        places = [(row, column) for row in range(window[0]) for column in range(window[-1])]
        return [windows.narrow(3, row, 1).narrow(4, column, 1).permute(0, 1, 2, 5) for row, column in places]

    entries = entries_of(x)
    writer.assign(_channels_last(out), apply(_first_largest, *entries, *entries))
    writer.assign(_channels_last(indices), apply(_first_largest, *entries, *entries_of(_places_in(x))))


def _max_pool_backward(
    writer: Writer,
    out: Load,
    gradient: Load,
    x: Load,
    window: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    ceil: bool,
    indices: Load,
) -> None:
    require(_pair(stride or window) == _pair(window))
    target, places = (
        _pooling_windows(own, gradient, window, stride, padding, dilation, ceil) for own in (out, _places_in(x))
    )
    if target.numel < out.numel:
        fill(writer, out, 0)
    spread = [own.permute(0, 2, 3, None, None, 1) for own in (indices, gradient)]
    writer.assign(target, apply(lambda place, index, own: where(place.equals(index), own, 0), places, *spread))


LOWERINGS: dict[str, Callable] = {
    "convolution.default": _convolution,
    "convolution_backward.default": _convolution_backward,
    "max_pool2d_with_indices.default": _max_pool,
    "max_pool2d_with_indices_backward.default": _max_pool_backward,
}
