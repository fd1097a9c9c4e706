"""Runs an estimator's network on a matrix."""

from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hogwild.ensemble import Ensemble
from hogwild.evaluation.autograd import without_autograd_if_possible
from hogwild.evaluation.held_out import device_of

Squashing = Literal["softmax", "sigmoid"]
_CHUNK_VALUES = 1 << 22
_CHUNK_ROWS = 4096
_RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias")


class Matrix(Protocol):
    """An array, or one of SciPy's CSR matrices."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice | np.ndarray, /) -> "Matrix": ...


def outputs_of(model: nn.Module, features: Matrix, is_perceptron: bool) -> tuple[Tensor, Squashing | None]:
    """In float64, on the CPU. `is_perceptron` is false for a module of the user's."""
    members = members_of(model)
    if is_perceptron:
        with torch.no_grad():
            return torch.stack([_perceptron_outputs(member, features) for member in members]).mean(0), None
    with torch.enable_grad():
        first = members[0](_dense(features[:1], model))
    rows = min(_CHUNK_ROWS, max(1, _CHUNK_VALUES // features.shape[1]))
    # One result from the start, since small ones between the chunks would keep those from being freed.
    outputs = torch.empty(features.shape[0], as_matrix(first, 1).shape[1], dtype=torch.float64, device="cpu")
    for start in range(0, len(outputs), rows):
        inputs = _dense(features[start : start + rows], model)
        chunk = without_autograd_if_possible(lambda inputs=inputs: model(inputs))  # type: ignore[misc]
        outputs[start : start + rows] = as_matrix(chunk, len(inputs)).detach()
    return outputs, squashing_of(first)


def members_of(model: nn.Module) -> list[nn.Module]:
    return list(model) if isinstance(model, Ensemble) else [model]


def squashing_of(outputs: Tensor) -> Squashing | None:
    """By the last operation that computed them."""
    node = outputs.grad_fn
    while node is not None and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    name = node.name() if node else ""
    return "softmax" if name.startswith("Softmax") else "sigmoid" if name.startswith("Sigmoid") else None


def as_matrix(outputs: object, rows: int) -> Tensor:
    if not isinstance(outputs, Tensor) or outputs.dim() > 2 or outputs.numel() % rows:
        found = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise ValueError(f"`module` must give a tensor with a row for each sample, but gave {found} for {rows}.")
    return outputs.reshape(rows, -1)


def _dense(rows: Matrix, model: nn.Module) -> Tensor:
    types = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    values = rows.toarray() if hasattr(rows, "toarray") else rows
    return torch.tensor(values, dtype=next(types, torch.float32), device=device_of(model))


def _perceptron_outputs(model: nn.Module, features: Any) -> Tensor:
    """In float64, a row's result does not depend on the rows that come with it."""
    first, *later = [
        (layer.weight.cpu(), layer.bias.cpu()) for layer in model.children() if isinstance(layer, nn.Linear)
    ]
    activation = next((layer for layer in model.children() if not isinstance(layer, nn.Linear)), nn.Identity())
    weight, bias = first
    is_sparse = hasattr(features, "toarray")
    if is_sparse:  # only the weights of the columns that occur are read
        columns, indices = np.unique(features.indices, return_inverse=True)
        features = type(features)((features.data, indices, features.indptr), (features.shape[0], len(columns)))
        weight = weight[:, torch.from_numpy(columns).long()]
    transposed = weight.T.double().contiguous()
    rows = _CHUNK_ROWS if is_sparse else min(_CHUNK_ROWS, max(1, _CHUNK_VALUES // features.shape[1]))
    later = [(weight.double(), bias.double()) for weight, bias in later]
    outputs = torch.empty(features.shape[0], len([first, *later][-1][1]), dtype=torch.float64, device="cpu")
    for start in range(0, len(outputs), rows):
        chunk = features[start : start + rows]
        if is_sparse:
            hidden = torch.from_numpy(chunk @ transposed.detach().numpy())
        else:
            hidden = torch.tensor(chunk, dtype=torch.float64, device="cpu") @ transposed
        hidden += bias
        for layer in later:
            hidden = functional.linear(activation(hidden), *layer)
        outputs[start : start + rows] = hidden
    return outputs
