"""The gradients of several members from one pass, through `torch.func.vmap`. Their weights stay where they are."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from hogwild.jit.refusal import Refusal
from hogwild.jit.update.gradients import Gradients
from hogwild.speedups.stacking.forms import StackedForms
from hogwild.worker.learner import Learner


@dataclass
class StackResult:
    gradients: list[Gradients]
    buffers: list[dict[Tensor, Tensor]]
    """For each member: the buffers that a step changes, and their new values."""
    random_states: list[Tensor]
    """For each member, after its draws. Empty if the step draws nothing."""

    def take(self, index: int) -> Gradients:
        """For a member that has had its own batch in the stack."""
        for buffer, value in self.buffers[index].items():
            buffer.copy_(value)
        return self.gradients[index]


class _LossModule(nn.Module):
    """Lets `functional_call` swap the weights around the whole loss, which may call any method of the model."""

    def __init__(self, model: nn.Module, loss: Callable) -> None:
        super().__init__()
        self.model = model
        self.score = lambda batch: loss(model, batch).reshape(())

    def forward(self, batch: Any) -> Tensor:
        return self.score(batch)


class Stack:
    def __init__(self, learners: Sequence[Learner], written: Sequence[str], draws: bool) -> None:
        """`written` names the buffers that a step changes. `draws` says whether it draws random numbers."""
        modules = [_LossModule(learner.task.model, learner.task.loss) for learner in learners]
        self._module = modules[0]
        self._members = [{**dict(module.named_parameters()), **dict(module.named_buffers())} for module in modules]
        self._written = [f"model.{name}" for name in written]
        self._drawing = learners if draws else ()

    def __call__(self, batch: Any) -> StackResult:
        """It changes nothing in the members."""
        with torch.no_grad():
            stacked = {name: torch.stack([member[name] for member in self._members]) for name in self._members[0]}
        learned = {
            name: stacked[name].requires_grad_() for name, tensor in self._members[0].items() if tensor.requires_grad
        }
        random_states = [learner.random.state_on(learner.config.device) for learner in self._drawing]
        with StackedForms(random_states):
            losses = self._losses(stacked, batch)
        found = torch.autograd.grad(losses.sum(), list(learned.values()), allow_unused=True)
        rows = {
            name: gradient.contiguous().unbind()
            for name, gradient in zip(learned, found, strict=True)
            if gradient is not None
        }
        buffer_rows = {name: stacked[name].unbind() for name in self._written}
        result = StackResult([], [], random_states)
        for index, (member, loss) in enumerate(zip(self._members, losses.tolist(), strict=True)):
            parameters = [member[name] for name in rows]
            result.gradients.append(Gradients(loss, parameters, [member_rows[index] for member_rows in rows.values()]))
            result.buffers.append({member[name]: member_rows[index] for name, member_rows in buffer_rows.items()})
        return result

    def _losses(self, stacked: dict[str, Tensor], batch: Any) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop over the members
            try:
                return vmap(lambda tensors, part: functional_call(self._module, tensors, (part,)))(stacked, batch)
            except UserWarning as warning:
                kernel = str(warning).partition("aten::")[2].partition(".")[0]
                raise Refusal(f"vmap cannot run {kernel or 'one of its kernels'} for all members at once") from None
