"""Several ensemble members as one model, through `torch.func.vmap`."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.func import functional_call, vmap

from hogwild.worker.learner import Learner
from hogwild.worker.update import Updater

_COUNTERS = ("step", "mu_product")


class _LossModule(nn.Module):
    """Lets `functional_call` swap the weights around the whole loss, which may call any method of the model."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.model = learner.task.model
        self.score = lambda batch: learner.task.loss(learner.task.model, batch).reshape(())

    def forward(self, batch: Any) -> Tensor:
        return self.score(batch)


class Stack:
    """Private stacked copies of the members' weights and optimizer state, as they were when it was built."""

    def __init__(self, learners: Sequence[Learner]) -> None:
        self._learners, first = learners, learners[0]
        modules = [_LossModule(each) for each in learners]
        self._module, self._clip = modules[0], first.config.clip_grad_norm
        self._members = [{**dict(each.named_parameters()), **dict(each.named_buffers())} for each in modules]
        self._names: dict[Tensor, str] = {tensor: name for name, tensor in self._members[0].items()}
        self._buffers = dict(self._module.named_buffers()).keys()
        # A batched product gives a linear layer's gradient transposed, and turning it would cost a fifth of a step.
        layers = [module for module in first.task.model.modules() if type(module) is nn.Linear]
        self._transposed = {self._names[each.weight] for each in layers if each.weight in self._names}
        self._tensors = {
            name: self._stacked(name, [member[name] for member in self._members]).requires_grad_(like.requires_grad)
            for name, like in self._members[0].items()
        }
        self._optimizers = [self._stack_optimizer(place) for place in range(len(first.optimizers.all))]
        self._updater = Updater(self._tensors, self._optimizers)

    def step(self, batch: Any, rate_scale: float) -> Tensor:
        """Each member's loss. If this raises, the weights and buffers are as they were."""
        self._updater.clear()
        tensors = {name: each.clone() if name in self._buffers else each for name, each in self._tensors.items()}
        turned = {name: self._turned(name, each) for name, each in tensors.items()}
        losses = vmap(lambda own, part: functional_call(self._module, own, (part,)))(turned, batch)
        losses.sum().backward()
        if self._updater.first_non_finite() or not losses.isfinite().all():
            raise FloatingPointError("a member's loss or gradient is not finite")
        for name, tensor in self._tensors.items():
            if name in self._buffers:
                tensor.copy_(tensors[name])
            elif tensor.grad is not None:  # a fused optimizer ignores strides
                tensor.grad = tensor.grad.contiguous()
        if self._clip is not None:
            self._updater.clip(self._clip, len(self._learners))
        self._updater.step(rate_scale)
        return losses.detach()

    def unstack_weights(self) -> None:
        for place, member in enumerate(self._members):
            for name, tensor in member.items():
                tensor.data.copy_(self._turned(name, self._tensors[name].data[place]))

    def unstack_gradients(self) -> None:
        for place, member in enumerate(self._members):
            for name, stacked in self._tensors.items():
                member[name].grad = None if stacked.grad is None else self._turned(name, stacked.grad[place])

    def unstack_optimizer_state(self) -> None:
        for place, (learner, member) in enumerate(zip(self._learners, self._members, strict=True)):
            for own, stacked in zip(learner.optimizers.all, self._optimizers, strict=True):
                for name, tensor in self._tensors.items():
                    for key, value in stacked.state.get(tensor, {}).items():
                        part = value if key in _COUNTERS else self._turned(name, value[place])
                        own.state[member[name]][key] = part.clone(memory_format=torch.contiguous_format)

    def _stacked(self, name: str, values: Sequence[Tensor]) -> Tensor:
        return torch.stack([self._turned(name, each.detach()) for each in values]).contiguous()

    def _turned(self, name: str, tensor: Tensor) -> Tensor:
        """From a member's layout to the stack's, or back."""
        return tensor.mT if name in self._transposed else tensor

    def _stack_optimizer(self, place: int) -> optim.Optimizer:
        owners = [learner.optimizers.all[place] for learner in self._learners]
        stacked = copy.copy(owners[0])
        stacked.state = defaultdict(dict)
        stacked.param_groups = [
            {**group, "params": [self._tensors[self._names[each]] for each in group["params"]]}
            for group in owners[0].param_groups
        ]
        for parameter, state in owners[0].state.items():
            name = self._names[parameter]
            for key, value in state.items():
                values = [owner.state[member[name]][key] for owner, member in zip(owners, self._members, strict=True)]
                stacked.state[self._tensors[name]][key] = (
                    value.clone() if key in _COUNTERS else self._stacked(name, values)
                )
        return stacked
