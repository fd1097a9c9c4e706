"""The plain values that `train` hands to user code."""

from __future__ import annotations

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Result:
    """A finished run. Counts start at the beginning of the run, across resumes and nodes."""

    model: nn.Module
    steps: int
    samples: int
    seconds: float
    history: list[Evaluation]
    stopped: str
    """`"epochs"`, `"steps"`, `"seconds"` or `"callback"`."""
