"""One layer of an LSTM, which torch gives to oneDNN as a whole. Torch itself breaks up the other recurrent nets."""

from collections.abc import Callable, Sequence
from typing import Any

from hogwild.jit.codegen.expressions import Load, require, sigmoid, tanh
from hogwild.jit.codegen.lowerings.products import add_product, matmul, transposed
from hogwild.jit.codegen.writer import Writer

_LSTM = 2


def _gates(all_gates: Load) -> list[Load]:
    """Input, forget, cell and output."""
    width = all_gates.shape[-1] // 4
    return [all_gates.narrow(-1, gate * width, width) for gate in range(4)]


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
    for time in range(length):
        current = gates.select(0, time)
        matmul(writer, current, hidden.select(0, time), recurrent_weights, current)
        entering, keeping, candidate, leaving = _gates(current)
        for gate in (current.narrow(1, 0, 2 * width), leaving):
            writer.assign(gate, sigmoid(gate))
        writer.assign(candidate, tanh(candidate))
        cell = writer.assign(cells.select(0, time + 1), keeping * cells.select(0, time) + entering * candidate)
        writer.assign(hidden.select(0, time + 1), leaving * writer.assign(squashed.select(0, time), tanh(cell)))
    writer.assign(_in_order(out, is_reversed), hidden.narrow(0, 1, length))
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
    length = x.shape[0]
    to_gates = writer.temporary(gates.shape, x.dtype)
    writer.assign(to_hidden, from_hidden or 0)
    writer.assign(to_cell, from_cell or 0)
    for time in reversed(range(length)):
        entering, keeping, candidate, leaving = _gates(gates.select(0, time))
        to_entering, to_keeping, to_candidate, to_leaving = _gates(to_gates.select(0, time))
        output = squashed.select(0, time)
        arriving = to_hidden + _in_order(from_out, is_reversed).select(0, time) if from_out else to_hidden
        writer.assign(to_leaving, arriving * output * leaving * (1 - leaving))
        writer.assign(to_cell, to_cell + arriving * leaving * (1 - output * output))
        writer.assign(to_entering, to_cell * candidate * entering * (1 - entering))
        writer.assign(to_keeping, to_cell * cells.select(0, time) * keeping * (1 - keeping))
        writer.assign(to_candidate, to_cell * entering * (1 - candidate * candidate))
        writer.assign(to_cell, to_cell * keeping)
        matmul(writer, to_hidden, to_gates.select(0, time), hidden_weights)
    _times(writer, _in_order(to_x, is_reversed), to_gates, input_weights)
    inputs = (_in_order(writer.with_unit_stride(x), is_reversed), hidden.narrow(0, 0, length))
    for to_weights, sequence in zip((to_input_weights, to_hidden_weights), inputs, strict=True):
        target = to_weights.permute(0, 1, None, None)
        add_product(writer, 2, target, to_gates.permute(2, None, 0, 1), sequence.permute(None, 2, 0, 1))
    writer.assign(to_input_bias, to_gates.sum())
    if to_hidden_bias != to_input_bias:
        writer.assign(to_hidden_bias, to_input_bias)


LOWERINGS: dict[str, Callable] = {
    "mkldnn_rnn_layer.default": _lstm,
    "mkldnn_rnn_layer_backward.default": _lstm_backward,
}
