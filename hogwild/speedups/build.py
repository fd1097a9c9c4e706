"""The one place that puts the speed-ups together. Each is imported behind its gate, when it is first needed."""

from collections.abc import Sequence
from functools import partial

from hogwild.config import Compile, TrainConfig
from hogwild.speedups.convolution.sizes import has_convolutions, has_small_convolutions
from hogwild.speedups.names import CHANNELS_LAST, COMPILED, FUSED, REPLAYED
from hogwild.speedups.step import GatedStep
from hogwild.verify.gate import Gate, Policy, SpeedUp
from hogwild.worker.learner import Learner
from hogwild.worker.own_step import OwnStep
from hogwild.worker.step import EagerStep, StepParts
from hogwild.worker.turns import OnDivergence, Turns
from hogwild.worker.update import is_known

FIRST_REPLAY = 30
"""A shorter run would not gain back what recording costs."""
BATCHES_TO_REPAY = 100
"""Recording and checking a shape costs about 60 eager steps, and a replay saves over half of one."""
FIRST_LOOK_AT_COMPILING = 8192
STACKING_DEVICES = ("cuda",)
"""On the CPU, members that take turns with the replayed step are faster."""
CANNOT_COMPILE = "compile=True, but the step cannot be compiled: {}. Change that, or leave `compile` out."
CANNOT_REPLAY = 'compile="replay", but the step cannot be replayed: {}. Change that, or leave `compile` out.'


def build_step(parts: StepParts) -> EagerStep:
    config = parts.config
    if config.has_own_step:
        return OwnStep(parts)
    if not config.tune and not config.compile.is_required:
        return EagerStep(parts)
    step = GatedStep(parts)
    if config.device.type != "cpu":
        return step
    add_fused_optimizer(step)
    replay = Gate(REPLAYED, partial(_replaying, step), _replay_policy(step))
    if config.compile is Compile.ALWAYS:
        policy = Policy(least_batches=200, least_share=1 / 8, most_kinds=4, required=CANNOT_COMPILE)
        step.gates.append(Gate(COMPILED, partial(_compiling, step, None), policy, step.may_wait))
    is_convolutional = has_convolutions(parts.task.model)
    if config.compile is Compile.WHEN_IT_PAYS and not is_convolutional:
        policy = Policy(FIRST_LOOK_AT_COMPILING, most_kinds=1)
        step.gates.append(Gate(COMPILED, partial(_compiling, step, replay), policy, step.may_wait))
    if config.compile is not Compile.NEVER:
        step.gates.append(replay)
    if is_convolutional and not config.compile.is_required:
        place = len(step.gates) if has_small_convolutions(parts.task.model) else 0
        step.gates.insert(place, Gate(CHANNELS_LAST, partial(_channels_last, step), Policy()))
    return step


def build_turns(learners: Sequence[Learner], on_divergence: OnDivergence) -> Turns:
    config = learners[0].config
    if len(learners) == 1 or not config.tune or config.has_own_step or config.device.type not in STACKING_DEVICES:
        return Turns(learners, on_divergence)
    from hogwild.speedups.stacking.turns import StackingTurns

    return StackingTurns(learners, on_divergence)


def add_fused_optimizer(step: GatedStep) -> None:
    if all(map(is_known, step.updater.optimizers)):
        step.update_gate = Gate(FUSED, partial(_fusing, step), Policy())


def _replay_policy(step: GatedStep) -> Policy:
    outlook = partial(_outlook, step)
    if step.config.compile is Compile.REPLAY:
        return Policy(least_batches=BATCHES_TO_REPAY, required=CANNOT_REPLAY, outlook=outlook)
    return Policy(FIRST_REPLAY, least_batches=BATCHES_TO_REPAY, outlook=outlook)


def modules_to_preload(config: TrainConfig) -> list[str]:
    """The fork server imports them once, in place of every worker."""
    if config.has_own_step:
        return ["torch._dynamo"]  # the step of any of torch's optimizers imports it
    if config.device.type != "cpu" or not (config.tune or config.compile.is_required):
        return []
    return ["hogwild.speedups.fusing", "hogwild.speedups.replay.speed_up"]


def _outlook(step: GatedStep) -> float:
    """A run that repeats must not go by its limit, since it may be resumed with a later one."""
    if step.placement.is_sole_writer or step.config.may_stop_early:
        return 1.0
    fraction = step.context.fraction()
    return (1 - fraction) / fraction if fraction else 1.0


def _fusing(step: GatedStep) -> SpeedUp:
    from hogwild.speedups.fusing import Fusing

    return Fusing(step.updater)


def _channels_last(step: GatedStep) -> SpeedUp:
    from hogwild.speedups.convolution.speed_up import Layout

    return Layout(step)


def _replaying(step: GatedStep) -> SpeedUp:
    from hogwild.speedups.replay.speed_up import Replaying

    return Replaying(step)


def _compiling(step: GatedStep, replay: Gate | None) -> SpeedUp:
    from hogwild.speedups.inductor.speed_up import Compiling

    return Compiling(step, replay)
