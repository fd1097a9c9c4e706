"""Replays a model's forward pass for `accuracy`. Torch's own convolutions and pooling take several times as long."""

from typing import Any

from torch import nn

from hogwild.jit.replayer import NOT_REPLAYED, Replayer
from hogwild.jit.schedule import FIRST_CALL, Schedule


class ReplayedForward:
    """As `hogwild.jit`, but one that cannot be replayed is no reason for a warning."""

    def __init__(self) -> None:
        self._replayer = Replayer(_forward, Schedule(FIRST_CALL, is_eager_to_start=False))

    def __call__(self, model: nn.Module, inputs: Any) -> Any:
        scores = self._replayer((model, inputs), {})
        return model(inputs) if scores is NOT_REPLAYED else scores


def _forward(model: nn.Module, inputs: Any) -> Any:
    return model(inputs)
