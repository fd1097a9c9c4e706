"""Takes the channels-last layout through the gate."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from hogwild.data import batches
from hogwild.jit.refusal import Refusal
from hogwild.jit.update.gradients import Gradients
from hogwild.speedups.convolution.layout import ChannelsLast
from hogwild.speedups.step import GatedStep, SourceError
from hogwild.verify.gate import Candidate
from hogwild.verify.observation import Observation
from hogwild.worker.step import differentiate


class Layout(Candidate):
    """It runs the user's code at each step, so it is its own candidate for every kind of batch."""

    def __init__(self, step: GatedStep) -> None:
        self._step = step
        self._buffers: list[torch.Tensor] = []
        self._mode = ChannelsLast()

    def kind_of(self, batch: Any) -> Hashable:
        return batches.signature(batch)

    def prepare(self, seen: Observation) -> Candidate:
        return self

    def check(self, candidate: Candidate, seen: Observation) -> None:
        seen.refuse_side_effects()
        self._step.compare(seen, self._gradients)
        if 2 * self._mode.restored >= self._mode.convolved:
            raise Refusal("most of what the convolutions give is needed in the usual layout")
        self._buffers = list(seen.written.values()) if self._step.placement.is_sole_writer else []

    def bind(self) -> Callable:
        return self._gradients_or_undo

    def _gradients(self, batch: Any) -> Gradients | None:
        task = self._step.task
        self._step.updater.clear()
        self._mode = ChannelsLast()
        with self._mode:
            returned = task.loss(task.model, batch)
        return differentiate(returned)

    def _gradients_or_undo(self, batch: Any) -> Gradients | None:
        copies = [buffer.clone() for buffer in self._buffers]
        draws = torch.get_rng_state()
        try:
            return self._gradients(batch)
        except Exception as error:  # on a path through the model that no check has taken
            for buffer, old in zip(self._buffers, copies, strict=True):
                buffer.data.copy_(old)
            torch.set_rng_state(draws)
            raise SourceError from error
