"""Several ensemble members as one model, through `torch.func.vmap`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from hogwild.runtime import internals
from hogwild.tuning.stacked_dropout import OwnDropout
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

    def __init__(self, learners: Sequence[Learner], apart: bool) -> None:
        """With `apart`, each member has optimizers of its own over its slice. Else one serves the whole stack."""
        self._learners, self.apart, first = learners, apart, learners[0]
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
        self._updater = Updater(self._tensors, [])
        self._parts = [self._part(place) for place in range(len(learners) if apart else 1)]

    def step(self, batch: Any, rate_scales: Sequence[float], generators: Sequence[torch.Generator]) -> Tensor:
        """Each member's loss. If this raises, the weights and buffers are as they were.

        `generators` are for dropout, and empty if a step draws nothing.
        """
        self._updater.clear()
        tensors = {name: each.clone() if name in self._buffers else each for name, each in self._tensors.items()}
        turned = {name: self._turned(name, each) for name, each in tensors.items()}
        with OwnDropout(generators) if generators else nullcontext():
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
        gradients = [(name, each.grad) for name, each in self._tensors.items() if each.requires_grad]
        for place, (part, learner) in enumerate(zip(self._parts, self._learners, strict=False)):
            for name, gradient in gradients:
                part.named[name].grad = gradient[place] if self.apart and gradient is not None else gradient
            for stacked, own in zip(part.optimizers, learner.optimizers.all, strict=True):
                for group, settings in zip(stacked.param_groups, own.param_groups, strict=True):
                    group.update(settings, params=group["params"])  # a scheduler changes the member's own
            part.step(rate_scales[place])
        return losses.detach()

    def unstack_weights(self, places: Iterable[int]) -> None:
        for place in places:
            for name, tensor in self._members[place].items():
                tensor.data.copy_(self._turned(name, self._tensors[name].data[place]))

    def restack(self, place: int) -> None:
        """Take in a member that has stepped alone."""
        for name, tensor in self._members[place].items():
            self._tensors[name].data[place].copy_(self._turned(name, tensor.data))
        self._parts[place] = self._part(place)

    def unstack_gradients(self) -> None:
        for place, member in enumerate(self._members):
            for name, stacked in self._tensors.items():
                member[name].grad = None if stacked.grad is None else self._turned(name, stacked.grad[place])

    def unstack_optimizer_state(self, places: Iterable[int]) -> None:
        for place in places:
            part = self._parts[place if self.apart else 0]
            for own, stacked in zip(self._learners[place].optimizers.all, part.optimizers, strict=True):
                for name, tensor in part.named.items():
                    for key, value in stacked.state.get(tensor, {}).items():
                        mine = value if key in _COUNTERS else self._turned(name, value if self.apart else value[place])
                        own.state[self._members[place][name]][key] = mine.clone(memory_format=torch.contiguous_format)

    def _stacked(self, name: str, values: Sequence[Tensor]) -> Tensor:
        return torch.stack([self._turned(name, each.detach()) for each in values]).contiguous()

    def _turned(self, name: str, tensor: Tensor) -> Tensor:
        """From a member's layout to the stack's, or back."""
        return tensor.mT if name in self._transposed else tensor

    def _part(self, place: int) -> Updater:
        """Over one member's slice, or over all."""
        places = [place] if self.apart else range(len(self._learners))
        index = place if self.apart else slice(None)
        views = {name: each.detach()[index] for name, each in self._tensors.items()}
        names, optimizers = {tensor: name for name, tensor in self._members[place].items()}, []
        for number, own in enumerate(self._learners[place].optimizers.all):
            stacked = internals.copy_optimizer(own)
            stacked.state = defaultdict(dict)
            stacked.param_groups = [
                {**group, "params": [views[names[each]] for each in group["params"]]} for group in own.param_groups
            ]
            for name, state in ((names[each], state) for each, state in own.state.items()):
                states = [self._learners[at].optimizers.all[number].state[self._members[at][name]] for at in places]
                for key, value in state.items():
                    stacked.state[views[name]][key] = (
                        value.clone()
                        if key in _COUNTERS
                        else self._stacked(name, [each[key] for each in states]).view_as(views[name])
                    )
            optimizers.append(stacked)
        return Updater(views, optimizers)
