"""The one place that puts a learner's step together."""

from collections.abc import Sequence
from functools import partial

from hogwild.config import TrainConfig
from hogwild.speedups.convolution.layout import has_convolutions
from hogwild.speedups.convolution.speed_up import Layout
from hogwild.speedups.names import CHANNELS_LAST
from hogwild.speedups.step import GatedStep
from hogwild.verify.gate import Gate
from hogwild.worker.learner import Learner
from hogwild.worker.own_step import OwnStep
from hogwild.worker.step import LossStep, StepParts
from hogwild.worker.turns import OnDivergence, Turns

STACKING_DEVICES = ("cuda",)
"""On the CPU, members that take turns with the replayed step are faster."""


def build_step(parts: StepParts) -> LossStep:
    config = parts.config
    step = OwnStep(parts) if config.has_own_step else GatedStep(parts)
    if step.is_tuned and config.compile is not False:
        step.enable_replay()
    if step.is_tuned and isinstance(step, GatedStep) and has_convolutions(parts.task.model):
        step.gate = Gate(CHANNELS_LAST, partial(Layout, step))
    return step


def build_turns(learners: Sequence[Learner], on_divergence: OnDivergence) -> Turns:
    config = learners[0].config
    if len(learners) == 1 or not config.tune or config.has_own_step or config.device.type not in STACKING_DEVICES:
        return Turns(learners, on_divergence)
    from hogwild.speedups.stacking.turns import StackingTurns

    return StackingTurns(learners, on_divergence)


def modules_to_preload(config: TrainConfig) -> list[str]:
    """The fork server imports them once, in place of every worker."""
    return ["torch._dynamo"] if config.has_own_step else []  # the step of any of torch's optimizers imports it
