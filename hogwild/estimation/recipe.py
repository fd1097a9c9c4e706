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
    has_sparse_tables: bool = False

    def model(self) -> nn.Module:
        if self.module is None:
            return _perceptron(self.sizes, self.dtype)
        if isinstance(self.module, nn.Module):
            model = copy.deepcopy(self.module).train()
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


def _perceptron(sizes: Sequence[int], dtype: torch.dtype) -> nn.Sequential:
    """It draws nothing from torch's global generator, which another thread may be using."""
    generator = torch.Generator().manual_seed(current_worker().seed)
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layer = nn.Linear(inputs, outputs, device="meta")
        bound = math.sqrt(6 / (inputs + outputs))
        for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
            values = torch.empty(shape, dtype=dtype, device="cpu").uniform_(-bound, bound, generator=generator)
            setattr(layer, name, nn.Parameter(values))
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])
