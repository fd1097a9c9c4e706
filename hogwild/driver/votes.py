"""How the nodes of a run take each decision together. One node alone just has its own opinion."""

from enum import Flag, auto

import numpy as np
import torch

from hogwild.distributed.cluster import Nodes
from hogwild.scheduling.counters import SharedCounters


class Vote(Flag):
    """Each holds if any node says so."""

    BUSY = auto()
    INTERRUPTED = auto()
    FAILED = auto()
    CALLBACK = auto()
    SECONDS = auto()
    PATIENCE = auto()
    SAVE = auto()
    REST = auto()
    """The work must be assigned again, or something else needs the workers to rest."""
    MERGE = auto()
    NEWS = auto()


STOPPING = Vote.INTERRUPTED | Vote.CALLBACK | Vote.SECONDS | Vote.PATIENCE
PAUSING = Vote.SAVE | Vote.REST


def exchange(opinions: dict[Vote, bool], nodes: Nodes, counters: SharedCounters, own_rows: np.ndarray) -> Vote:
    """Also brings the other nodes' rows of the counters up to date, in the same message."""
    ayes = np.array([opinions.get(vote, False) for vote in Vote], np.float64)
    if nodes.count > 1:
        table = counters.table
        message = np.concatenate([ayes, np.where(own_rows[:, None], table, 0).ravel()])
        nodes.add(torch.from_numpy(message))
        ayes = message[: len(Vote)]
        table[~own_rows] = message[len(Vote) :].reshape(table.shape)[~own_rows]
    return Vote(sum(vote.value for vote, count in zip(Vote, ayes, strict=True) if count))
