"""The evaluator, which scores snapshots, and `accuracy`."""

import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from hogwild.modes.ensemble import Ensemble
from hogwild.parts import batches
from hogwild.parts.bindings import Bindings, set_attributes
from hogwild.parts.data import Numbered, source_of
from hogwild.parts.layout import ChannelsLast
from hogwild.runtime.randomness import Stream

Evaluate = Callable[[Any], Mapping[str, Any]]
_BATCH_SIZE = 256


class EvaluatorService:
    """The caller fills the snapshot's shared memory between calls."""

    def __init__(
        self, snapshot: nn.Module, evaluate: Evaluate, independent: bool, seed: int, device: torch.device
    ) -> None:
        self._snapshot, self._evaluate, self._independent = snapshot, evaluate, independent
        self._seed, self._device = seed, device
        self._bindings = Bindings(snapshot)

    def score(self, attributes: dict[str, Any], channels_last: bool) -> tuple[dict[str, float], float]:
        """The metrics, and the CPU seconds that they took."""
        started = time.process_time()
        self._bindings.reset()  # the last call may have converted the snapshot, say with .double()
        set_attributes(self._snapshot, attributes, self._device)
        faster = channels_last and isinstance(self._evaluate, _Accuracy)
        with Stream(self._seed).active(), ChannelsLast() if faster else nullcontext():
            metrics = score(self._snapshot, self._evaluate, self._independent)
        return metrics, time.process_time() - started

    def close(self) -> None:
        """Nothing is open."""


def score(model: nn.Module, evaluate: Evaluate, with_members: bool) -> dict[str, float]:
    with torch.no_grad():
        metrics = _numbers(evaluate(model.eval()))
        for place, member in enumerate(model if with_members and isinstance(model, Ensemble) else []):
            metrics |= {f"member{place}/{name}": value for name, value in _numbers(evaluate(member.eval())).items()}
    return metrics


def _numbers(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"`evaluate` must return a dict of numbers, as in {{'loss': 0.3}}, not {type(metrics).__name__}."
        )
    for name, value in metrics.items():
        single = isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1
        if not (single or isinstance(value, numbers.Real)):
            raise TypeError(f"`evaluate` must return a dict of numbers, but {name!r} is {value!r:.80}.")
    return {str(name): float(value.item() if hasattr(value, "item") else value) for name, value in metrics.items()}


def accuracy(data: Any) -> Callable[[nn.Module], dict[str, float]]:
    """An `evaluate` function for a classifier: `{"accuracy": the share of labels that score highest}`.

    `data` holds (inputs, labels): a tuple of tensors or arrays, a dataset, a list or a DataLoader.
    """
    return _Accuracy(data)


class _Accuracy:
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
        if not isinstance(source, Numbered):
            return iter(source)
        return map(source.load, np.split(np.arange(source.size), range(_BATCH_SIZE, source.size, _BATCH_SIZE)))
