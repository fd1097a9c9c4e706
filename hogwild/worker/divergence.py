"""Lets the members of an ensemble go on when one of them diverges."""

from dataclasses import dataclass

import torch

from hogwild.runtime.internals import has_values
from hogwild.scheduling.counters import Counter, Ending
from hogwild.worker.learner import Learner


@dataclass(frozen=True)
class Diverged:
    """A notice to the caller."""

    member: int
    text: str


class FiniteWeights:
    """A recent copy of a member's weights. A finite gradient can overflow them, and a forward pass its buffers."""

    def __init__(self, learner: Learner) -> None:
        model = learner.task.model
        self._learner = learner
        self._parameters = [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]
        self._buffers = [buffer for buffer in model.buffers() if has_values(buffer) and buffer.is_floating_point()]
        self._buffers = [
            buffer for buffer in self._buffers if buffer.isfinite().all()
        ]  # a mask holds infinities by design
        self._copies = [tensor.clone() for tensor in self._buffers + self._parameters]
        self._steps = learner.step.steps

    def keep(self) -> None:
        """Ever more rarely, since a copy of a large member costs as much as several steps."""
        steps = self._learner.step.steps
        tensors = self._buffers + self._parameters
        if steps > 1.1 * self._steps and _are_finite(tensors):
            self._steps = steps
            for copy, tensor in zip(self._copies, tensors, strict=True):
                copy.copy_(tensor)

    def stop(self, error: FloatingPointError) -> Diverged:
        spoiled = self._buffers + self._parameters if not _are_finite(self._parameters) else self._buffers
        if not _are_finite(spoiled):
            with torch.no_grad():
                for tensor, copy in zip(spoiled, self._copies, strict=False):
                    tensor.copy_(copy)
        self._learner.counters.row[Counter.ENDED] = Ending.DIVERGED
        return Diverged(self._learner.placement.member, str(error))


def _are_finite(tensors: list[torch.Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
