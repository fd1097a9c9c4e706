"""What a worker finds out about its steps and tells the caller. Nodes pass these on, so they hold plain values only."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Harm:
    """One batch's gradient, taken twice with `lag` updates between. `harm` and `gain` are amounts of loss."""

    steps: int
    """All that the model has taken."""
    lag: float
    harm: float
    """The change of the gradient, times the move of the weights."""
    dense_harm: float
    """The same without the sparse tables."""
    gain: float
    """The gradient, times the update that this batch made."""
    rate: float
    """The highest learning rate at the time."""
    exposure: float
    """The share of a worker's time in which other updates make its gradient stale. Loading data is the rest."""


@dataclass(frozen=True)
class Unmeasured:
    reason: str


@dataclass(frozen=True)
class OneWriter:
    slot: int
    reason: str
    carried: str | None = None
    """The name of private state, if that is the reason."""


@dataclass(frozen=True)
class RateRose:
    rate: float


@dataclass(frozen=True)
class SplitsItself:
    """The dataset gives each worker other samples, so one pass over it cannot serve several shares."""


@dataclass(frozen=True)
class BufferRules:
    rules: dict[str, str]
    """By the buffer's name, the value of a `Combining`."""


Finding = Harm | Unmeasured | OneWriter | RateRose | SplitsItself | BufferRules
