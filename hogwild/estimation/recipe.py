"""Builds an estimator's network and optimizer."""

import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from hogwild import optim
from hogwild.context import current_worker
from hogwild.model.sharing import sparse_tables

ACTIVATIONS = {"identity": nn.Identity, "logistic": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU}


@dataclass
class Recipe:
    module: Callable[..., nn.Module] | None
    sizes: Sequence[int]
    """Of the inputs, the hidden layers and the outputs."""
    rate: float
    decay: float
    dtype: torch.dtype
    arguments: Mapping[str, object]
    """For `module`."""
    activation: str = "relu"
    dropout: float = 0.0
    earlier: Sequence[nn.Module] = ()
    """For a warm start: each member as the last fit has left it."""
    has_sparse_tables: bool = False

    def model(self) -> nn.Module:
        earlier = self.earlier[current_worker().member or 0] if self.earlier else None
        if self.module is None:
            return _with_weights_of(earlier, self._perceptron())
        template = self.module if earlier is None else earlier
        if isinstance(template, nn.Module):
            model = copy.deepcopy(template).train()
        else:
            model = self.module(self.sizes[0], self.sizes[-1], **self.arguments)
        if not isinstance(model, nn.Module):
            raise TypeError(f"`module(features, outputs)` must return an nn.Module, not {type(model).__name__}.")
        self.has_sparse_tables |= bool(sparse_tables(model))
        return model

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """As in scikit-learn, the biases have no penalty."""
        groups: list[dict] = [
            {"params": [parameter for parameter in parameters if parameter.dim() > 1], "weight_decay": self.decay},
            {"params": [parameter for parameter in parameters if parameter.dim() <= 1]},
        ]
        return (optim.Adam if self.has_sparse_tables else torch.optim.Adam)(groups, self.rate)

    def _perceptron(self) -> nn.Sequential:
        """It draws nothing from torch's global generator, which another thread may be using."""
        generator = torch.Generator().manual_seed(current_worker().seed)
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(self.sizes):
            if layers:
                layers.append(ACTIVATIONS[self.activation]())
            if layers and self.dropout:
                layers.append(nn.Dropout(self.dropout))
            layer = nn.Linear(inputs, outputs, device="meta")
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / (inputs + outputs))
            for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
                values = torch.empty(shape, dtype=self.dtype, device="cpu")
                setattr(layer, name, nn.Parameter(values.uniform_(-bound, bound, generator=generator)))
            layers.append(layer)
        return nn.Sequential(*layers)


def _with_weights_of(earlier: nn.Module | None, model: nn.Module) -> nn.Module:
    if earlier is None:
        return model
    if [old.shape for old in earlier.parameters()] != [new.shape for new in model.parameters()]:
        raise ValueError(
            "Training can only go on with the same `hidden_layer_sizes` and as many outputs as before. "
            "Start anew, with fit() and warm_start=False."
        )
    with torch.no_grad():
        for old, new in zip(earlier.parameters(), model.parameters(), strict=True):
            new.copy_(old)
    return model
