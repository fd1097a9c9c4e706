"""One layer of an LSTM or a GRU. Samples do not depend on each other, so a few at a time go through all positions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hogwild.jit.codegen.expressions import Load, require, sigmoid, tanh
from hogwild.jit.codegen.lowerings.products import add_product, transposed
from hogwild.jit.codegen.writer import Writer, has_unit_stride

_LSTM = 2
_LEAST_SAMPLES = 8
"""They fill a tile."""
_CACHED_BYTES = 1 << 19
"""Larger weights would come from further away for each task."""


def _gates(all_gates: Load, count: int = 4) -> list[Load]:
    """An LSTM's are input, forget, cell and output. A GRU's are reset, update and new."""
    width = all_gates.shape[-1] // count
    return [all_gates.narrow(-1, gate * width, width) for gate in range(count)]


@contextmanager
def _through_time(writer: Writer, sequence: Load, weights: Load, is_reversed: bool) -> Iterator[Callable[[Load], Load]]:
    """Gives a function from a view by position and sample to the loop's part of it."""
    length, samples = sequence.shape[:2]
    sizes = [size for size in range(_LEAST_SAMPLES, samples) if samples % size == 0]
    size = min(sizes, key=lambda size: (-size % _LEAST_SAMPLES / size > 0.21, size), default=samples)
    if weights.numel * weights.dtype.itemsize > _CACHED_BYTES:
        size = samples

    with writer.loop(samples // size, length) as loop:

        def now(view: Load) -> Load:
            by_position = view.expand((length, *view.shape[-2:]))
            return loop.part(_in_order(by_position, is_reversed).split(1, size).permute(1, 0, 2, 3))

        yield now


def _multiply(writer: Writer, out: Load, left: Load, right: Load, start: Load | None = None) -> None:
    start = start and start.expand(out.shape).unsqueeze(2)
    add_product(writer, 1, out.unsqueeze(2), left.unsqueeze(1), right.permute(None, 1, 0), start)


def _before(states: Load) -> Load:
    return states.narrow(0, 0, states.shape[0] - 1)


def _after(states: Load) -> Load:
    return states.narrow(0, 1, states.shape[0] - 1)


def _in_order(sequence: Load, is_reversed: bool) -> Load:
    length = sequence.shape[0]
    return sequence.narrow(0, length - 1, length, -1) if is_reversed else sequence


def _times(writer: Writer, out: Load, sequence: Load, matrix: Load, start: Load | None = None) -> None:
    """For all positions at once."""
    columns = writer.with_unit_stride(matrix).permute(None, None, 1, 0)
    add_product(
        writer, 1, out.unsqueeze(3), sequence.unsqueeze(2), columns, start and start.permute(None, None, 0, None)
    )


def _lstm(
    writer: Writer,
    out: Load,
    last_hidden: Load,
    last_cell: Load,
    workspace: Load | None,
    x: Load,
    input_weights: Load,
    hidden_weights: Load,
    input_bias: Load,
    hidden_bias: Load,
    first_hidden: Load,
    first_cell: Load,
    is_reversed: bool,
    batch_sizes: Sequence[int],
    mode: int,
    width: int,
    _: int,
    has_biases: bool,
    *__: object,
) -> None:
    require(mode == _LSTM and not batch_sizes)
    length, samples = x.shape[:2]
    gates = writer.temporary((length, samples, 4 * width), x.dtype)
    hidden, cells = (writer.temporary((length + 1, samples, width), x.dtype) for _ in range(2))
    squashed = writer.temporary((length, samples, width), x.dtype)
    bias = writer.computed(input_bias + hidden_bias, input_bias.shape) if has_biases else None
    _times(writer, gates, _in_order(x, is_reversed), transposed(input_weights), bias)
    recurrent_weights = writer.with_unit_stride(transposed(hidden_weights))
    writer.assign(hidden.select(0, 0), first_hidden)
    writer.assign(cells.select(0, 0), first_cell)
    with _through_time(writer, x, recurrent_weights, False) as now:
        current = now(gates)
        _multiply(writer, current, now(_before(hidden)), recurrent_weights, current)
        entering, keeping, candidate, leaving = _gates(current)
        for gate in (current.narrow(1, 0, 2 * width), leaving):
            writer.assign(gate, sigmoid(gate))
        writer.assign(candidate, tanh(candidate))
        cell = writer.assign(now(_after(cells)), keeping * now(_before(cells)) + entering * candidate)
        writer.assign(now(_after(hidden)), leaving * writer.assign(now(squashed), tanh(cell)))
    writer.assign(_in_order(out, is_reversed), _after(hidden))
    writer.assign(last_hidden, hidden.select(0, length))
    writer.assign(last_cell, cells.select(0, length))
    if workspace:
        writer.saved[workspace.buffer] = [gates, hidden, cells, squashed]


def _lstm_backward(
    writer: Writer,
    to_x: Load,
    to_input_weights: Load,
    to_hidden_weights: Load,
    to_input_bias: Load,
    to_hidden_bias: Load,
    to_hidden: Load,
    to_cell: Load,
    x: Load,
    input_weights: Load,
    hidden_weights: Load,
    *rest: Any,
) -> None:
    from_out, from_hidden, from_cell, is_reversed = rest[7:11]
    workspace = rest[-1]
    require(workspace.buffer in writer.saved)
    gates, hidden, cells, squashed = writer.saved[workspace.buffer]
    to_gates = writer.temporary(gates.shape, x.dtype)
    writer.assign(to_hidden, from_hidden or 0)
    writer.assign(to_cell, from_cell or 0)
    weights = writer.with_unit_stride(hidden_weights)
    from_out = from_out and _in_order(writer.with_unit_stride(from_out), is_reversed)
    require(has_unit_stride(to_hidden))
    with _through_time(writer, x, weights, True) as now:
        entering, keeping, candidate, leaving = _gates(now(gates))
        to_entering, to_keeping, to_candidate, to_leaving = _gates(now(to_gates))
        output = now(squashed)
        carried = now(to_cell)
        arriving = now(to_hidden) + now(from_out) if from_out else now(to_hidden)
        writer.assign(to_leaving, arriving * output * leaving * (1 - leaving))
        writer.assign(carried, carried + arriving * leaving * (1 - output * output))
        writer.assign(to_entering, carried * candidate * entering * (1 - entering))
        writer.assign(to_keeping, carried * now(_before(cells)) * keeping * (1 - keeping))
        writer.assign(to_candidate, carried * entering * (1 - candidate * candidate))
        writer.assign(carried, carried * keeping)
        _multiply(writer, now(to_hidden), now(to_gates), weights)
    _times(writer, _in_order(to_x, is_reversed), to_gates, input_weights)
    inputs = (_in_order(writer.with_unit_stride(x), is_reversed), _before(hidden))
    for to_weights, sequence in zip((to_input_weights, to_hidden_weights), inputs, strict=True):
        target = to_weights.permute(0, 1, None, None)
        add_product(writer, 2, target, to_gates.permute(2, None, 0, 1), sequence.permute(None, 2, 0, 1))
    writer.assign(to_input_bias, to_gates.sum())
    if to_hidden_bias != to_input_bias:
        writer.assign(to_hidden_bias, to_input_bias)


def _gru(writer: Writer, hidden: Load, gates: Load, projected: Load, first: Load, weights: Load, bias: Load) -> None:
    """As `capture.gru`."""
    width = first.shape[1]
    weights = writer.with_unit_stride(transposed(weights))
    bias = writer.with_unit_stride(bias)
    writer.assign(hidden.select(0, 0), first)
    with _through_time(writer, projected, weights, False) as now:
        previous = now(_before(hidden))
        _multiply(writer, now(gates).narrow(1, 0, 3 * width), previous, weights, bias)
        both = now(gates).narrow(1, 0, 2 * width)
        writer.assign(both, sigmoid(both + now(projected).narrow(1, 0, 2 * width)))
        reset, update, recurrent, new = _gates(now(gates))
        writer.assign(new, tanh(_gates(now(projected), 3)[2] + reset * recurrent))
        writer.assign(now(_after(hidden)), (previous - new) * update + new)


def _gru_backward(
    writer: Writer,
    to_projected: Load,
    to_recurrent: Load,
    to_first: Load,
    from_hidden: Load,
    hidden: Load,
    gates: Load,
    weights: Load,
) -> None:
    width = hidden.shape[2]
    weights = writer.with_unit_stride(weights)
    from_hidden = writer.with_unit_stride(from_hidden)
    writer.assign(to_first, from_hidden.select(0, hidden.shape[0] - 1))
    with _through_time(writer, gates, weights, True) as now:
        reset, update, recurrent, new = _gates(now(gates))
        to_reset, to_update, to_new = _gates(now(to_projected), 3)
        carried = now(to_first)
        writer.assign(to_new, carried * (1 - update) * (1 - new * new))
        writer.assign(to_update, carried * (now(_before(hidden)) - new) * update * (1 - update))
        writer.assign(to_reset, to_new * recurrent * reset * (1 - reset))
        writer.assign(now(to_recurrent).narrow(1, 0, 2 * width), now(to_projected).narrow(1, 0, 2 * width))
        writer.assign(_gates(now(to_recurrent), 3)[2], to_new * reset)
        writer.assign(carried, carried * update + now(_before(from_hidden)))
        _multiply(writer, carried, now(to_recurrent), weights, carried)


LOWERINGS: dict[str, Callable] = {
    "gru_layer.default": _gru,
    "gru_layer_backward.default": _gru_backward,
    "mkldnn_rnn_layer.default": _lstm,
    "mkldnn_rnn_layer_backward.default": _lstm_backward,
}
