"""The plain values that `train` hands to user code."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Evaluation:
    """The scores of one snapshot, and how far the run had come when it was taken."""

    step: int
    samples: int
    seconds: float
    metrics: dict[str, float]
    train: dict[str, float] = field(default_factory=dict, compare=False)
    """The means of the loss and of the logged values since the evaluation before."""

    def __setstate__(self, state: dict) -> None:
        vars(self).update({"train": {}, **state})  # pickles of release 0.1.0 lack it


@dataclass(frozen=True)
class Result:
    """A finished run. Counts start at the beginning of the run, across resumes and nodes."""

    model: nn.Module
    steps: int
    samples: int
    seconds: float
    history: list[Evaluation]
    stopped: str
    """`"epochs"`, `"steps"`, `"seconds"`, `"callback"` or `"patience"`; `"diverged"` if all members did."""
    best: Evaluation | None = None
    """That of the weights in `best.pt`. None without `maximize` or `minimize`."""
