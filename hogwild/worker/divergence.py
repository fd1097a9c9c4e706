"""Lets the members of an ensemble go on when one of them diverges."""

from dataclasses import dataclass

import torch

from hogwild.model.fingerprint import has_values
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
        model, self._learner = learner.task.model, learner
        self._parameters = [each.detach() for each in model.parameters() if each.requires_grad]
        self._buffers = [each for each in model.buffers() if has_values(each) and each.is_floating_point()]
        self._buffers = [each for each in self._buffers if each.isfinite().all()]  # a mask holds infinities by design
        self._copies = [each.clone() for each in self._buffers + self._parameters]
        self._steps = learner.step.steps

    def keep(self) -> None:
        """Ever more rarely, since a copy of a large member costs as much as several steps."""
        steps, tensors = self._learner.step.steps, self._buffers + self._parameters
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
    return all(each.isfinite().all() for each in tensors)
