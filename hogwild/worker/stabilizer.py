"""The rule that keeps a given number of workers from diverging. docs/many-workers.md has the evidence."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor

HARMLESS_STALENESS = 3
_PRIOR_STEPS = 10


class Stabilizer:
    """Shortens a worker's steps, and extrapolates its gradient to where the weights are by now."""

    def __init__(self, writers: int) -> None:
        # Until there are measurements, assume that every other worker gets an update in.
        self._steps = _PRIOR_STEPS
        self._staleness = _PRIOR_STEPS * (writers - 1.0)
        self.last_damping = 1.0
        self.previous: dict[Tensor, Tensor] = {}

    def copy(self) -> "Stabilizer":
        copied = copy.copy(self)
        copied.previous = {parameter: gradient.clone() for parameter, gradient in self.previous.items()}
        return copied

    def observe(self, staleness: float) -> None:
        self._steps += 1
        self._staleness += staleness

    def damping(self, group: dict[str, Any]) -> float:
        """The factor on a parameter group's learning rate."""
        excess = max(0.0, self._staleness / self._steps - HARMLESS_STALENESS)
        tolerance = _tolerance(group)
        self.last_damping = tolerance / (tolerance + excess)
        return self.last_damping

    def extrapolate(self, parameters: Iterable[Tensor], damping: float) -> None:
        """Turn each gradient g into g + (1 - damping) * (g - this worker's previous g)."""
        for parameter in parameters:
            gradient = parameter.grad
            previous = self.previous.get(parameter)
            if gradient is not None:
                self.previous[parameter] = gradient
                parameter.grad = gradient.clone() if previous is None else previous.lerp_(gradient, 2 - damping)


def _tolerance(group: dict[str, Any]) -> float:
    """The excess staleness at which the step is halved."""
    if "eps" in group:  # adaptive: a gradient that overshoots also grows its own divisor
        return 8.0
    return 3.0 if group.get("momentum", 0) >= 0.8 else 2.0
