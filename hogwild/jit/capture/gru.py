"""A GRU with one operation for each layer and direction. Torch's own takes dozens for each position."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hogwild.runtime import functorch


def suits(args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether this call of `torch.gru` is on plain floats, and not packed."""
    if kwargs or isinstance(args[2], Tensor) or functorch.any_autocast() or functorch.in_functorch():
        return False
    tensors = [*args[:2], *args[2]]
    is_float = {tensor.dtype for tensor in tensors} in ({torch.float32}, {torch.float64})
    return is_float and all(tensor.is_cpu and tensor.numel() for tensor in tensors)


def gru(
    x: Tensor,
    first: Tensor,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, Tensor]:
    """As `torch.gru`."""
    x = x.transpose(0, 1) if is_batch_first else x
    count = 4 if has_biases else 2
    last: list[Tensor] = []
    for layer in range(layers):
        if layer and dropout and is_training:
            x = torch.dropout(x, dropout, True)
        outputs = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            input_weights, hidden_weights, *biases = weights[count * len(last) : count * (len(last) + 1)]
            projected = functional.linear((x.flip(0) if is_reversed else x).contiguous(), input_weights, *biases[:1])
            bias = biases[1] if biases else hidden_weights.new_zeros(len(hidden_weights))
            hidden = _Layer.apply(projected, first[len(last)], hidden_weights, bias)
            outputs.append(hidden[1:].flip(0) if is_reversed else hidden[1:])
            last.append(hidden[-1])
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if is_batch_first else x, torch.stack(last)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        hidden, gates = torch.ops.hogwild.gru_layer(*inputs)
        context.save_for_backward(hidden, gates, *inputs)
        return hidden

    @staticmethod
    def backward(context: Any, from_hidden: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden, gates, *inputs = context.saved_tensors
        if torch.is_grad_enabled():  # this gradient gets a graph of its own
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            found = iter(torch.autograd.grad(_layer(*inputs)[0], wanted, from_hidden, create_graph=True))
            return tuple(next(found) if tensor.requires_grad else None for tensor in inputs)
        to_projected, to_recurrent, to_first = torch.ops.hogwild.gru_layer_backward(
            from_hidden, hidden, gates, inputs[2]
        )
        to_recurrent = to_recurrent.flatten(0, 1)
        return to_projected, to_first, to_recurrent.T @ hidden[:-1].flatten(0, 1), to_recurrent.sum(0)


def _layer(projected: Tensor, first: Tensor, weights: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The hidden states from the first on, and what the backward pass needs."""
    width = first.shape[1]
    hidden = [first]
    gates = []
    for given in projected:
        both, recurrent = torch.addmm(bias, hidden[-1], weights.T).split(2 * width, 1)
        reset, update = (both + given[:, : 2 * width]).sigmoid().chunk(2, 1)
        new = torch.addcmul(given[:, 2 * width :], reset, recurrent).tanh()
        hidden.append(torch.lerp(new, hidden[-1], update))
        gates.append(torch.cat([reset, update, recurrent, new], 1))
    return torch.stack([state.contiguous() for state in hidden]), torch.stack(gates)


def _layer_backward(from_hidden: Tensor, hidden: Tensor, gates: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the projected inputs, of the products with the hidden states, and of the first state."""
    reset, update, recurrent, new = gates.chunk(4, 2)
    to_new = (1 - update) * (1 - new * new)
    to_gates = [to_new * recurrent * reset * (1 - reset), (hidden[:-1] - new) * update * (1 - update)]
    to_projected = torch.stack([*to_gates, to_new], 2)
    to_recurrent = torch.stack([*to_gates, to_new * reset], 2)
    carried = from_hidden[-1]
    for time in reversed(range(len(gates))):
        to_projected[time] *= carried[:, None]
        to_recurrent[time] *= carried[:, None]
        carried = torch.addmm(from_hidden[time] + carried * update[time], to_recurrent[time].flatten(1), weights)
    return to_projected.flatten(2).clone(), to_recurrent.flatten(2).clone(), carried.contiguous()


_library = torch.library.Library("hogwild", "FRAGMENT")
_library.define("gru_layer(Tensor projected, Tensor first, Tensor weights, Tensor bias) -> (Tensor, Tensor)")
_library.define(
    "gru_layer_backward(Tensor gradient, Tensor hidden, Tensor gates, Tensor weights) -> (Tensor, Tensor, Tensor)"
)
_library.impl("gru_layer", _layer, "CPU")
_library.impl("gru_layer_backward", _layer_backward, "CPU")
