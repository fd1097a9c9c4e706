"""Tells a pool that its workers' copy of the model is out of date."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.runtime import internals


class Fingerprint:
    """Notices any change to a model but that of the values inside its tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [table for module in model.modules() for table in internals.module_tables(module)]
        self._values = self._current_values()  # held, so that no new object can take an old one's identity
        self._tensors = [each for each in self._values if isinstance(each, Tensor) and each.layout == torch.strided]
        self._places = self._current_places()

    def matches(self) -> bool:
        values = self._current_values()
        same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return same and self._places == self._current_places()

    def _current_values(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))

    def _current_places(self) -> list[tuple]:
        return [(each.data_ptr(), each.requires_grad, each.numel()) for each in self._tensors]
