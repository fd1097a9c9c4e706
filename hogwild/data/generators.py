"""Finds the random generators that a dataset, a transform or a model holds."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from hogwild.runtime import randomness
from hogwild.runtime.serialization import reachable

_LONGEST = 300  # a longer container holds samples


def generators_in(holders: Iterable[Any]) -> list[randomness.Generator]:
    nodes = reachable.walk({str(index): holder for index, holder in enumerate(holders)}, _LONGEST)
    return [node.value for node in nodes if randomness.is_own_generator(node.value)]


def map_style_datasets_in(holder: Any) -> list[Dataset]:
    """Their generators only change samples. One anywhere else may decide an order, on which workers must agree."""
    found = [node.value for node in reachable.walk({"": holder}, _LONGEST) if isinstance(node.value, Dataset)]
    return [generator for generator in found if not isinstance(generator, IterableDataset)]
