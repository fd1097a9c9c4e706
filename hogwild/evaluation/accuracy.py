"""`accuracy`, a ready-made `evaluate` function."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from hogwild.data import batches
from hogwild.data.sources import IndexedSource, source_of

_BATCH_SIZE = 256


def accuracy(data: Any) -> Callable[[nn.Module], dict[str, float]]:
    """An `evaluate` function for a classifier: `{"accuracy": the share of labels that score highest}`.

    `data` holds (inputs, labels): a tuple of tensors or arrays, a dataset, a list or a DataLoader.
    """
    return Accuracy(data)


class Accuracy:
    def __init__(self, data: Any) -> None:
        self._source: Any = data
        if isinstance(data, IterableDataset):
            self._source = DataLoader(data, _BATCH_SIZE)
        elif callable(data) and not hasattr(data, "__getitem__"):
            raise TypeError("accuracy() takes tensors, a dataset, a list or a DataLoader, not a function.")
        elif not isinstance(data, DataLoader):
            self._source = source_of(data, _BATCH_SIZE, shuffle=False, collate=None)

    def __call__(self, model: nn.Module) -> dict[str, float]:
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        correct = total = 0
        if isinstance(self._source, IndexedSource):
            self._source.use_type_of(model, is_supervised=True)
        for batch in self._batches():
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise TypeError("accuracy() needs samples of (input, label). For others write evaluate(model).")
            inputs, labels = batches.move(batch, device)
            with torch.no_grad():
                scores = model(inputs)
            if scores.dim() < 2 or scores.shape[1] < 2 or labels.numel() * scores.shape[1] != scores.numel():
                raise ValueError(
                    f"accuracy() needs a score for each class and a class number for each sample, but got "
                    f"shapes {tuple(scores.shape)} and {tuple(labels.shape)}. For others write evaluate(model)."
                )
            correct += int((scores.argmax(1).flatten() == labels.flatten()).sum())
            total += labels.numel()
        if not total:
            raise ValueError("the data of accuracy() is empty.")
        return {"accuracy": correct / total}

    def _batches(self) -> Iterator[Any]:
        source = self._source
        if not isinstance(source, IndexedSource):
            return iter(source)
        return map(source.load, np.split(np.arange(source.size), range(_BATCH_SIZE, source.size, _BATCH_SIZE)))
