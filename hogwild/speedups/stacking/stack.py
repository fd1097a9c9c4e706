"""The gradients of several members from one pass, through `torch.func.vmap`. Their weights stay where they are."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from hogwild.speedups.stacking.forms import StackedForms
from hogwild.verify.refusal import Refusal
from hogwild.worker.gradients import Gradients
from hogwild.worker.learner import Learner


@dataclass
class StackResult:
    gradients: list[Gradients]
    buffers: list[tuple[list[Tensor], list[Tensor]]]
    """For each member: the buffers that a step changes, and their new values."""

    def take(self, place: int) -> Gradients:
        """For a member that has had its own batch in the stack."""
        for buffer, value in zip(*self.buffers[place], strict=True):
            buffer.copy_(value)
        return self.gradients[place]


class _LossModule(nn.Module):
    """Lets `functional_call` swap the weights around the whole loss, which may call any method of the model."""

    def __init__(self, model: nn.Module, loss: Callable) -> None:
        super().__init__()
        self.model = model
        self.score = lambda batch: loss(model, batch).reshape(())

    def forward(self, batch: Any) -> Tensor:
        return self.score(batch)


class Stack:
    def __init__(
        self, learners: Sequence[Learner], written: Sequence[str], generators: Sequence[torch.Generator]
    ) -> None:
        """`written` names the buffers that a step changes. `generators` are for dropout, one for each member."""
        modules = [_LossModule(learner.task.model, learner.task.loss) for learner in learners]
        self._module = modules[0]
        self._members = [{**dict(own.named_parameters()), **dict(own.named_buffers())} for own in modules]
        self._written = [f"model.{name}" for name in written]
        self._generators = generators
        self._reached: list[str] = []

    def outputs(self, batch: Any) -> list[Tensor]:
        """The losses, the gradients and the changed buffers, each with a row for each member."""
        with torch.no_grad():
            stacked = {name: torch.stack([member[name] for member in self._members]) for name in self._members[0]}
        learned = {name: stacked[name].requires_grad_() for name, own in self._members[0].items() if own.requires_grad}
        with StackedForms(self._generators), warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop over the members
            try:
                losses = vmap(lambda own, part: functional_call(self._module, own, (part,)))(stacked, batch)
            except UserWarning as warning:
                kernel = str(warning).partition("aten::")[2].partition(".")[0]
                raise Refusal(f"vmap cannot run {kernel or 'one of its kernels'} for all members at once") from None
        found = torch.autograd.grad(losses.sum(), list(learned.values()), allow_unused=True)
        gradients = {name: own.contiguous() for name, own in zip(learned, found, strict=True) if own is not None}
        self._reached = list(gradients)
        return [losses.detach(), *gradients.values(), *(stacked[name] for name in self._written)]

    def result(self, outputs: Sequence[Tensor]) -> StackResult:
        count = len(self._reached)
        rows = [output.unbind() for output in outputs[1:]]
        gradients = []
        buffers = []
        for place, (member, loss) in enumerate(zip(self._members, outputs[0].tolist(), strict=True)):
            own = [by_member[place] for by_member in rows]
            gradients.append(Gradients(loss, [member[name] for name in self._reached], own[:count]))
            buffers.append(([member[name] for name in self._written], own[count:]))
        return StackResult(gradients, buffers)
