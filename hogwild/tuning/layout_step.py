"""The step of a convolutional model: channels-last, with our kernels, once that has matched the eager gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hogwild.data import batches
from hogwild.runtime import randomness
from hogwild.scheduling.counters import Counter
from hogwild.tuning import convolution
from hogwild.tuning.chooser import Choice, Refusal
from hogwild.tuning.layout import ChannelsLast
from hogwild.tuning.observation import Observation
from hogwild.tuning.trial import Sandbox, compare
from hogwild.worker.step import EagerStep, StepParts

CHANNELS_LAST, OWN_KERNELS = "channels-last", "convolution kernels"


class LayoutStep(EagerStep):
    """The update is the eager step's own, so an equal gradient and equal buffers are the whole effect."""

    def __init__(self, parts: StepParts) -> None:
        super().__init__(parts)
        self._layout, self._kernels = parts.chooser[CHANNELS_LAST], parts.chooser[OWN_KERNELS]
        self._may_use_kernels = convolution.may_help(self.task.model)
        self._buffers = list(self.task.model.buffers()) if self.placement.is_sole_writer else []

    def backward(self, batch: Any) -> float | None:
        shape = batches.signature(batch)
        choice = self._layout.choose(self.steps, shape)
        if choice is Choice.EAGER:
            return super().backward(batch)
        if choice is Choice.CHECK:
            seen = Observation(self, batch)
            if seen.loss is None:
                return None
            passed = self._layout.check(self.steps, shape, partial(self._check, seen, shape))
            self.counters.row[Counter.CHANNELS_LAST] = passed
            # Undone, so that the result is the same wherever the checks fall, as they do elsewhere after a resume.
            if not (passed and seen.undo()):
                return seen.loss
            self.updater.clear()
            batch = seen.batch()
        return self._backward_or_fall_back(batch)

    def _backward_or_fall_back(self, batch: Any) -> float | None:
        buffers, draws = [each.clone() for each in self._buffers if each.numel() < 1 << 16], torch.get_rng_state()
        try:
            return self._backward(batch, ChannelsLast(self._may_use_kernels and not self._kernels.reason))
        except Exception as error:  # on a path through the model that no check has taken
            self._layout.refuse(error)
            self.counters.row[Counter.CHANNELS_LAST] = False
        for buffer, old in zip((each for each in self._buffers if each.numel() < 1 << 16), buffers, strict=True):
            buffer.data.copy_(old)
        torch.set_rng_state(draws)
        self.updater.clear()
        return super().backward(batch)

    def _backward(self, batch: Any, mode: ChannelsLast) -> float | None:
        with mode:
            returned = self.task.loss(self.task.model, batch)
        return self.differentiate(returned)

    def _check(self, seen: Observation, shape: tuple) -> None:
        seen.refuse_side_effects()
        sandbox = Sandbox({"": self.task.model}, leaves=seen.leaves)

        def outcome(mode: ChannelsLast | None) -> dict[str, Tensor]:
            loss = self._backward(seen.batch(), mode) if mode else EagerStep.backward(self, seen.batch())
            return {"the loss": torch.tensor(loss or 0.0), "the random state": randomness.get_state()["torch"]}

        def trial(mode: ChannelsLast) -> None:
            compare(sandbox.experiment(partial(outcome, None)), sandbox.experiment(partial(outcome, mode)))

        mode = ChannelsLast(own_kernels=True)
        with_kernels = self._may_use_kernels and not self._kernels.reason
        if not (with_kernels and self._kernels.check(self.steps, shape, partial(trial, mode))):
            trial(mode := ChannelsLast())
        if 2 * mode.restored >= mode.convolved:
            raise Refusal("most of what the convolutions give is needed in the usual layout")
