"""Goes once through the data of a ready-made `evaluate` function."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from hogwild.context import current_worker
from hogwild.data import batches
from hogwild.data.cursors import never_ends
from hogwild.data.sources import IndexedSource, source_of

_BATCH_SIZE = 256
HeldOut = IndexedSource | DataLoader | Callable


def held_out(data: Any, collate: Callable | None = None) -> HeldOut:
    if isinstance(data, IterableDataset):
        return DataLoader(data, _BATCH_SIZE, collate_fn=collate)
    if isinstance(data, DataLoader) or (callable(data) and not hasattr(data, "__getitem__")):
        if collate:
            raise ValueError("`collate` cannot take effect, since `data` makes its own batches. Leave it out.")
        return data
    source = source_of(data, _BATCH_SIZE, shuffle=False, collate=collate)
    assert isinstance(source, IndexedSource)
    return source


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def batches_of(source: HeldOut, model: nn.Module, is_supervised: bool) -> Iterator[tuple[Any, int]]:
    """Each on the model's device, with its number of samples."""
    device = device_of(model)
    if isinstance(source, IndexedSource):
        source.use_type_of(model, is_supervised)
        for rows in np.split(np.arange(source.size), range(_BATCH_SIZE, source.size, _BATCH_SIZE)):
            yield batches.move(source.load(rows), device), len(rows)
        return
    stream = iter(source if isinstance(source, DataLoader) else source(current_worker()))
    if never_ends(stream):
        raise ValueError("the data of an evaluation never ends. Cut it off, as with itertools.islice.")
    for batch in stream:
        yield batches.move(batch, device), batches.count_samples(batch)
