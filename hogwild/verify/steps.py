"""Compares a faster step with the eager one, from the batch to the written weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hogwild.verify.comparison import Effect, compare
from hogwild.verify.observation import Observation
from hogwild.verify.refusal import Refusal
from hogwild.verify.sandbox import Sandbox
from hogwild.worker.gradients import Gradients
from hogwild.worker.update import Updater, is_known

Results = dict[str, Tensor]
Compute = Callable[[int], tuple[Gradients | None, Results]]
"""The gradient of the model with this number, and what else there is to compare. It is called for each in turn."""


class Subject(NamedTuple):
    """A model in a trial."""

    whose: str
    model: nn.Module
    updater: Updater
    fast_update: Callable[[Updater, Gradients], None]
    """The update that will train."""


def compare_steps(subjects: Sequence[Subject], seen: Observation, eager: Compute, fast: Callable[[], Compute]) -> None:
    """Raises Refusal unless the gradients, the buffers, the weights and the optimizers' state all agree.

    The plain update is given the fast gradient. Adam would blow up the rounding in a gradient that should be 0, and
    that would hide a fault in the update.
    """
    models = {subject.whose: subject.model for subject in subjects}
    optimizers = [optimizer for subject in subjects for optimizer in subject.updater.optimizers]
    sandbox = Sandbox(models, optimizers, seen.leaves, seen.written.keys())
    fast_gradients: dict[int, dict[str, Tensor]] = {}
    effects: dict[int, Effect] = {}

    def fast_step() -> Results:
        results: Results = {}
        compute = fast()
        for place, subject in enumerate(subjects):
            gradients = _run(compute, place, subject, results)
            fast_gradients[place] = {name: own.grad.clone() for name, own in _reached(subject).items()}
            if _has_trial_update(subject):
                subject.fast_update(_trial_updater(subject.updater), gradients)
        return results

    def eager_step() -> Results:
        results: Results = {}
        for place, subject in enumerate(subjects):
            gradients = _run(eager, place, subject, results)
            for name, parameter in subject.updater.named.items():
                parameter.grad = fast_gradients[place].get(name)
            if _has_trial_update(subject):
                _trial_updater(subject.updater)(gradients, 1.0)
        return results

    def fast_then_eager(seed: int) -> Effect:
        effects[seed] = sandbox.experiment(fast_step, gradients=False)(seed)
        return sandbox.experiment(eager_step, gradients=False)(seed)

    try:
        compare(fast_then_eager, effects.pop)
    except FloatingPointError:  # the real step is about to say so
        raise Refusal("a gradient is not finite", final=False) from None


def _run(compute: Compute, place: int, subject: Subject, results: Results) -> Gradients:
    gradients, own = compute(place)
    if gradients is None:
        raise Refusal("the loss gave nothing to train on", final=False)
    gradients.store(subject.updater.named.values())
    results.update({name + subject.whose: value for name, value in own.items()})
    results[f"the loss{subject.whose}"] = torch.tensor(gradients.loss, device="cpu")
    for name, parameter in _reached(subject).items():
        gradient = parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad
        results[f"the gradient of `{name}`{subject.whose}"] = gradient.clone()
    return gradients


def _reached(subject: Subject) -> Mapping:
    return {name: parameter for name, parameter in subject.updater.named.items() if parameter.grad is not None}


def _has_trial_update(subject: Subject) -> bool:
    """Any other optimizer is the user's own code. It takes the same step either way, and must not take one more."""
    return all(map(is_known, subject.updater.optimizers))


def _trial_updater(updater: Updater) -> Updater:
    stabilizer = updater.stabilizer.copy() if updater.stabilizer else None
    return replace(updater, stabilizer=stabilizer, touched=None)
