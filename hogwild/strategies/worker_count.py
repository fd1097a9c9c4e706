"""How many workers share one model if `workers` is left out. docs/many-workers.md has the evidence."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from hogwild.config import TrainConfig
from hogwild.data.sources import IndexedSource, Source
from hogwild.model.sharing import sparse_tables
from hogwild.worker.stabilizer import HARMLESS_STALENESS

_FEWEST = 2
_UNDAMPED = HARMLESS_STALENESS + 1
_STEPS_FOR_UNDAMPED = 900
_STEPS_FOR_ONE = 700
"""A run needs this times workers^1.5 steps. Each worker's share must grow, since its steps get shorter."""
_SPARSE_STEPS_FOR_EACH = 16
_HARMLESS_USES_OF_A_ROW = 8
_WORKERS_FOR_A_NODE = 4
"""What one more node costs a dense model, in workers."""


class Choice(NamedTuple):
    workers: list[int]
    """For each node."""
    reason: str


def choose(config: TrainConfig, model: nn.Module, source: Source, cpus: Sequence[int]) -> Choice:
    """`cpus` has the most workers for each node."""
    steps = _planned_steps(config, source)
    if _is_mostly_sparse(model):
        return _for_sparse_model(model, source, steps, cpus)
    if steps is None and config.epochs is None:
        return Choice(list(cpus), "the run's limit is its time")
    most = _UNDAMPED if steps is None else _most_workers(steps)
    # Each node may hold a part of a stream that no other has, so none may stay idle then.
    nodes = max(1, most // _WORKERS_FOR_A_NODE) if isinstance(source, IndexedSource) else len(cpus)
    workers = _spread(most, cpus[:nodes]) + [0] * len(cpus[nodes:])
    if workers == list(cpus):
        return Choice(workers, "the model can learn with that many")
    if steps is None:
        return Choice(workers, "a dense model may learn less with more, and the length of the data is not known")
    return Choice(workers, f"in {steps:,} steps a dense model would learn less with more")


def _for_sparse_model(model: nn.Module, source: Source, steps: int | None, cpus: Sequence[int]) -> Choice:
    """In a run of a few steps each, most gradients would come from the first weights."""
    rows = max(map(len, sparse_tables(model)))
    in_flight = sum(cpus) * source.batch_size if isinstance(source, IndexedSource) else 0
    most = max(_UNDAMPED, (steps or 0) // _SPARSE_STEPS_FOR_EACH)
    if steps is None or most >= sum(cpus) or in_flight < _HARMLESS_USES_OF_A_ROW * rows:
        return Choice(list(cpus), "the model's gradients are sparse")
    return Choice(_spread(most, cpus), f"the batches share many rows, and there are only {steps:,} of them")


def _most_workers(steps: int) -> int:
    return max(_UNDAMPED if steps >= _STEPS_FOR_UNDAMPED else _FEWEST, int((steps / _STEPS_FOR_ONE) ** (2 / 3)))


def _spread(total: int, limits: Sequence[int]) -> list[int]:
    """As evenly as the limits allow, and at least one each."""
    counts = [1] * len(limits)
    for turn in range(1, max(limits)):
        for node, limit in enumerate(limits):
            if turn < limit and sum(counts) < total:
                counts[node] += 1
    return counts


def _planned_steps(config: TrainConfig, source: Source) -> int | None:
    by_epochs = config.epochs * source.length if config.epochs and source.length else None
    return min(filter(None, (by_epochs, config.steps)), default=None)


def _is_mostly_sparse(model: nn.Module) -> bool:
    tables = sparse_tables(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return 2 * sum(own.numel() for own in trained if own in tables) > sum(own.numel() for own in trained)
