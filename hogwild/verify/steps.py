"""Compares the gradients of a faster source with those of the eager step."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hogwild.jit.check.comparison import GRADIENT, comparable, compare
from hogwild.jit.refusal import Refusal
from hogwild.jit.update.gradients import Gradients
from hogwild.verify.copies import ModelCopies
from hogwild.verify.observation import Observation

Results = dict[str, Tensor]
Compute = Callable[[int], tuple[Gradients | None, Results]]
"""The gradient of the model with this number, and what else there is to compare. It is called for each in turn."""


class Subject(NamedTuple):
    """A model in a trial."""

    whose: str
    model: nn.Module
    parameters: Mapping[str, Tensor]


def compare_steps(subjects: Sequence[Subject], seen: Observation, eager: Compute, fast: Callable[[], Compute]) -> None:
    """Raises Refusal unless the losses, the gradients and the buffers all agree."""
    copies = ModelCopies({subject.whose: subject.model for subject in subjects}, seen.leaves, seen.written.keys())
    expected = copies.experiment(lambda: _results(eager, subjects), gradients=False)
    compare(expected, copies.experiment(lambda: _results(fast(), subjects), gradients=False))


def _results(compute: Compute, subjects: Sequence[Subject]) -> Results:
    results: Results = {}
    for index, subject in enumerate(subjects):
        gradients, others = compute(index)
        if gradients is None:
            raise Refusal("the loss gave nothing to train on", final=False)
        gradients.store(subject.parameters.values())
        results |= {name + subject.whose: value for name, value in others.items()}
        results[f"the loss{subject.whose}"] = torch.tensor(gradients.loss, device="cpu")
        for name, parameter in subject.parameters.items():
            if parameter.grad is not None:
                results |= comparable(f"{GRADIENT} `{name}`{subject.whose}", parameter.grad.clone())
    return results
