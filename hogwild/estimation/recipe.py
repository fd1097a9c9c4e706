"""Builds an estimator's network and optimizer."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from hogwild import optim
from hogwild.model.sharing import sparse_tables


@dataclass
class Recipe:
    module: Callable[[int, int], nn.Module] | None
    sizes: Sequence[int]
    """Of the inputs, the hidden layers and the outputs."""
    rate: float
    decay: float
    has_sparse_tables: bool = False

    def model(self) -> nn.Module:
        if self.module is None:
            return _perceptron(self.sizes)
        if isinstance(self.module, nn.Module):
            model = copy.deepcopy(self.module).train()
        else:
            model = self.module(self.sizes[0], self.sizes[-1])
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


def _perceptron(sizes: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layer = nn.Linear(inputs, outputs, dtype=torch.float32)
        bound = math.sqrt(6 / (inputs + outputs))
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -bound, bound)
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])
