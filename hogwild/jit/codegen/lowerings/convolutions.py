"""Convolutions in one and two dimensions. A transposed one is the backward pass of a plain one."""

from collections.abc import Callable
from dataclasses import dataclass

from hogwild.jit.codegen.expressions import Load, require
from hogwild.jit.codegen.lowerings import winograd
from hogwild.jit.codegen.lowerings.products import add_product
from hogwild.jit.codegen.lowerings.windows import (
    Pair,
    channels_last,
    padded,
    stored_channels_last,
    windows_of,
    with_margins,
)
from hogwild.jit.codegen.writer import Writer, has_unit_stride

_SAMPLES_IN_A_BLOCK = 8


@dataclass
class _Convolution:
    """From `inputs` to `outputs`, which are maps with their channels last."""

    writer: Writer
    filters: Load
    """By output channel, row, column and input channel within the group."""
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.filters.shape[0] > 1 and self.filters.shape[3] == 1

    def forward(self, outputs: Load, inputs: Load, bias: Load | None) -> None:
        writer = self.writer
        target = outputs if has_unit_stride(outputs) else writer.temporary(outputs.shape, outputs.dtype)
        windows = self._windows(self._padded(inputs), outputs)
        if self.is_depthwise:
            total = (windows * writer.with_unit_stride(self.filters.permute(1, 2, 0))).sum()
            writer.assign(target.permute(0, 1, 2, None, None, 3), total + bias if bias else total)
        else:
            by_output = self._by_group(writer.with_unit_stride(self.filters.permute(1, 2, 3, 0)))
            start = bias and self._by_group(writer.with_unit_stride(bias)).permute(0, None, None, None, 1, *[None] * 3)
            add_product(
                writer,
                3,
                self._by_group(target).permute(3, 0, 1, 2, 4, None, None, None),
                self._by_group(windows).permute(5, 0, 1, 2, None, 3, 4, 6),
                by_output.permute(3, None, None, None, 4, 0, 1, 2),
                start,
            )
        if target is not outputs:
            writer.assign(outputs, target)

    def backward(self, inputs: Load, outputs: Load, bias: Load | None = None) -> None:
        """Each output adds its share to the window that it came from."""
        writer = self.writer
        is_direct = has_unit_stride(inputs) and not any(self.padding) and bias is None
        if is_direct and inputs.shape[1:3] == outputs.shape[1:3] and self.filters.shape[1:3] == (1, 1):
            if self.groups == 1:
                columns = writer.with_unit_stride(self.filters.permute(0, 3)).permute(None, None, None, 1, 0)
                add_product(writer, 1, inputs.unsqueeze(4), outputs.unsqueeze(3), columns)
                return
        whole, inside = (writer.assign(inputs, 0), inputs) if is_direct else with_margins(writer, inputs, self.padding)
        windows = self._windows(whole, outputs)
        if self.is_depthwise:
            filters = writer.with_unit_stride(self.filters.permute(1, 2, 0))
            writer.assign(windows, windows + writer.with_unit_stride(outputs).permute(0, 1, 2, None, None, 3) * filters)
        elif self.groups == 1 and self.dilation[1] == 1 and outputs.shape[0] > 1 and self._has_short_taps(outputs):
            self._spread_by_lines(windows, outputs)
        else:
            self._spread_by_taps(windows, outputs)
        if not is_direct:
            writer.assign(inputs, inside + bias if bias else inside)

    def filter_gradient(self, result: Load, inputs: Load, outputs: Load) -> None:
        writer = self.writer
        windows = self._windows(self._padded(inputs), outputs)
        outputs = writer.with_unit_stride(outputs)
        by_output = result.permute(1, 2, 3, 0)
        if self.is_depthwise:
            sums = writer.computed((windows * outputs.permute(0, 1, 2, None, None, 3)).sum(), windows.shape[3:])
            writer.assign(by_output.select(2, 0), sums)
            return
        if self.groups == 1 and result.shape[1:3] == (1, 1) and has_unit_stride(result) and result.shape[3] >= 16:
            factors = (outputs.permute(3, None, 0, 1, 2), windows.permute(None, 5, 0, 1, 2))
            add_product(writer, 3, result.permute(0, 3, None, None, None), *factors)
            return
        sums = writer.temporary(by_output.shape, result.dtype)
        add_product(
            writer,
            3,
            self._by_group(sums).permute(3, 0, 1, 2, 4, None, None, None),
            self._by_group(windows).permute(5, 3, 4, 6, None, 0, 1, 2),
            self._by_group(outputs).permute(3, None, None, None, 4, 0, 1, 2),
        )
        writer.assign(by_output, sums)

    def _has_short_taps(self, outputs: Load) -> bool:
        return self.filters.shape[3] % (2 * self.writer.target.lanes(outputs.dtype)) != 0 or outputs.shape[2] < 6

    def _spread_by_lines(self, windows: Load, outputs: Load) -> None:
        """A tile's columns are one line of a window. Its rows are samples, since one sample's windows overlap."""
        count, height, width, channels = self.filters.shape
        line = width * channels
        filters = self.writer.copy_of(self.filters).as_strided((count, height, line), (height * line, line, 1))
        lines = windows.as_strided((*windows.shape[:4], line), (*windows.strides[:4], 1))
        samples = outputs.shape[0]
        block = _SAMPLES_IN_A_BLOCK if samples % _SAMPLES_IN_A_BLOCK == 0 else samples
        target = lines.split(0, block).permute(0, 2, 3, 4, 1, 5, None)
        left = outputs.split(0, block).permute(0, 2, 3, None, 1, None, 4)
        add_product(self.writer, 1, target, left, filters.permute(None, None, None, 1, None, 2, 0), target)

    def _spread_by_taps(self, windows: Load, outputs: Load) -> None:
        filters = self._by_group(self.writer.copy_of(self.filters, (1, 2, 0, 3)).permute(1, 2, 3, 0))
        target = self._by_group(windows).permute(0, 5, 1, 3, 4, 2, 6, None)
        left = self._by_group(outputs).permute(0, 3, 1, None, None, 2, None, 4)
        add_product(self.writer, 1, target, left, filters.permute(None, 3, None, 0, 1, None, 2, 4), target)

    def _padded(self, inputs: Load) -> Load:
        """The forward pass leaves it for the gradient of the filters."""
        if not any(self.padding):
            return self.writer.with_unit_stride(inputs)
        return self.writer.once(inputs, tuple(self.padding), lambda: padded(self.writer, inputs, self.padding))

    def _windows(self, inputs: Load, outputs: Load) -> Load:
        return windows_of(inputs, outputs.shape[1:3], self.filters.shape[1:3], self.stride, self.dilation)

    def _by_group(self, load: Load) -> Load:
        """With its last dimension split."""
        return load.split(len(load.shape) - 1, load.shape[-1] // self.groups)


def _convolution_of(
    writer: Writer, filters: Load, outputs: Load, stride: Pair, padding: Pair, dilation: Pair, extra: Pair, groups: int
) -> _Convolution | winograd.Winograd:
    require(len(filters.shape) in (3, 4) and filters.dtype.kind == "f")
    is_line = len(filters.shape) == 3

    def pair(given: Pair, neutral: int) -> Pair:
        return neutral if is_line else given[0], given[-1]

    require(all(more < step for more, step in zip(pair(extra, 0), pair(stride, 1), strict=True)))
    filters = channels_last(filters)
    is_usual = max(*stride, *dilation, groups) == 1
    if is_usual and writer.allows_winograd and winograd.is_faster(writer, filters, channels_last(outputs)):
        return winograd.Winograd(writer, filters, pair(padding, 0))
    return _Convolution(writer, filters, pair(stride, 1), pair(padding, 0), pair(dilation, 1), groups)


def _forward(
    writer: Writer,
    out: Load,
    x: Load,
    filters: Load,
    bias: Load | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    is_transposed: bool,
    extra: Pair,
    groups: int,
) -> None:
    convolution = _convolution_of(
        writer, filters, x if is_transposed else out, stride, padding, dilation, extra, groups
    )
    apply = convolution.backward if is_transposed else convolution.forward
    apply(stored_channels_last(writer, out), channels_last(x), bias)


def _backward(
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
    is_transposed: bool,
    extra: Pair,
    groups: int,
    __: object,
) -> None:
    convolution = _convolution_of(
        writer, filters, x if is_transposed else gradient, stride, padding, dilation, extra, groups
    )
    gradient = writer.with_unit_stride(channels_last(gradient))
    x = channels_last(x)
    if to_x:
        apply = convolution.forward if is_transposed else convolution.backward
        apply(stored_channels_last(writer, to_x), gradient, None)
    if to_filters:
        convolution.filter_gradient(channels_last(to_filters), *((gradient, x) if is_transposed else (x, gradient)))
    if to_bias:
        writer.assign(to_bias, gradient.sum())


LOWERINGS: dict[str, Callable] = {"convolution.default": _forward, "convolution_backward.default": _backward}
