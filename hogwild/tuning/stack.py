"""Several ensemble members trained as one model, through `torch.func.vmap`."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.func import functional_call, vmap

from hogwild.data import batches
from hogwild.data.cursors import Cursor
from hogwild.data.sources import Columns
from hogwild.scheduling.counters import Counter
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.learner import Learner, Trainable
from hogwild.worker.loop import TrainingLoop
from hogwild.worker.step import Step, clock
from hogwild.worker.update import Updater

TRIAL_STEPS = 4
_COUNTERS = ("step", "mu_product")


class _LossModule(nn.Module):
    """Lets `functional_call` swap the weights around the whole loss, which may call any method of the model."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.model = learner.task.model
        self.score = lambda batch: learner.task.loss(learner.task.model, batch).reshape(())

    def forward(self, batch: Any) -> Tensor:
        return self.score(batch)


def _tensors(module: _LossModule) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


class _StackedCursor(Cursor):
    """Equal steps give equal batch numbers, so one assignment serves all members."""

    def __init__(self, learners: Sequence[Learner]) -> None:
        self._cursors = [learner.cursor for learner in learners]

    def take(self, assignment: Assignment, steps: int) -> np.ndarray:
        return np.stack([cursor.take(assignment, steps) for cursor in self._cursors])

    def mark_trained(self) -> None:
        """The step count alone tells the position."""

    def fraction(self, steps: float) -> float | None:
        return self._cursors[0].fraction(steps)

    def close(self) -> None:
        """The members close their own."""


class _UnstackError(Exception):
    """The members must take this step alone. If it fails there too, the error names one of them."""


class Stack(Step, Trainable):
    """Private stacked weights, written to the members after each turn."""

    def __init__(self, learners: Sequence[Learner], solo_seconds: float) -> None:
        self._learners, self._first, self._solo_seconds = learners, learners[0], solo_seconds
        self._modules = [_LossModule(each) for each in learners]
        self._members = [_tensors(each) for each in self._modules]
        self._names = {tensor: name for name, tensor in self._members[0].items()}
        # A batched product gives a linear layer's gradient transposed, and turning it would cost a fifth of a step.
        layers = [module for module in self._first.task.model.modules() if type(module) is nn.Linear]
        self._transposed = {self._names[each.weight] for each in layers if each.weight in self._names}
        self._tensors = {
            name: self._stacked(name, [member[name] for member in self._members]).requires_grad_(like.requires_grad)
            for name, like in self._members[0].items()
        }
        self._optimizers = [self._stack_optimizer(place) for place in range(len(self._first.optimizers.all))]
        self._updater = Updater(self._tensors, self._optimizers, tune=False)
        columns: Any = self._first.task.source.load
        device = self._first.config.device
        on_device = [torch.as_tensor(each).to(device) for each in columns.columns] if device.type != "cpu" else None
        self._load = Columns(on_device or columns.columns, columns.bundle)
        self._cursor = _StackedCursor(learners)
        self._loss_sums = torch.zeros(len(learners), dtype=torch.float64, device=device)
        self._trials: list[float] = []
        self.gave_up = False

    def matches_members(self, assignment: Assignment) -> bool:
        """Compare every member's gradient and buffers after one batch, on copies."""

        def outcome(tensors: dict[str, Tensor], loss_of: Any) -> dict[str, Tensor]:
            copies = {name: each.detach().clone().requires_grad_(each.requires_grad) for name, each in tensors.items()}
            loss_of(copies).sum().backward()
            results = {name: each.grad if each.requires_grad else each for name, each in copies.items()}
            return {name: each for name, each in results.items() if each is not None}

        steps = int(self._first.counters.row[Counter.STEPS])
        stacked = outcome(
            self._tensors, lambda copies: self._losses(copies, self.load(self._cursor.take(assignment, steps))[0])
        )
        for place, (learner, module) in enumerate(zip(self._learners, self._modules, strict=True)):
            batch = learner.step.load(learner.cursor.take(assignment, steps))[0]
            alone = outcome(self._members[place], lambda copies, s=module, b=batch: functional_call(s, copies, (b,)))
            if alone.keys() != stacked.keys():
                return False
            # One scale for all gradients: one that should be 0, as a bias before BatchNorm, is pure rounding.
            scale = max(float(each.abs().max()) for name, each in alone.items() if self._tensors[name].requires_grad)
            if not all(
                torch.allclose(each, self._turned(name, stacked[name][place]), 1e-3, 1e-4 * scale)
                for name, each in alone.items()
            ):
                return False
        return True

    def run(self, assignment: Assignment, origin: float, until: float) -> None:
        counters = self._first.counters.private_copy()
        try:
            with suppress(_UnstackError):
                TrainingLoop(self._cursor, counters, self._first.config).run(self, assignment, origin, until)
        finally:
            self._publish(counters.row[Counter.STEPS], counters.row[Counter.SAMPLES])

    def load(self, item: np.ndarray) -> tuple[Any, int]:
        batch = self._load(item.reshape(-1))
        return batches.map_tensors(batch, lambda each: each.unflatten(0, item.shape)), item.shape[1]

    def __call__(self, batch: Any, rate_scale: float) -> tuple[float, float]:
        started = clock()
        self._updater.clear()
        if self.gave_up or (loss := self._backward(batch)) is None:
            self.gave_up = True
            raise _UnstackError
        if (limit := self._first.config.clip_grad_norm) is not None:
            self._updater.clip(limit, len(self._learners))
        self._updater.step(rate_scale)
        self._loss_sums += loss
        self._judge(clock() - started)
        return 0.0, 0.0  # each member's loss is published with its weights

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

    def _backward(self, batch: Any) -> Tensor | None:
        try:
            loss = self._losses(self._tensors, batch)
            loss.sum().backward()
        except Exception:
            return None
        return None if self._updater.first_non_finite() or not loss.isfinite().all() else loss.detach()

    def _losses(self, tensors: dict[str, Tensor], batch: Any) -> Tensor:
        tensors = {name: self._turned(name, each) for name, each in tensors.items()}
        return vmap(lambda own, part: functional_call(self._modules[0], own, (part,)))(tensors, batch)

    def _judge(self, seconds: float) -> None:
        if len(self._trials) < TRIAL_STEPS:
            self._trials.append(seconds)
            self.gave_up = len(self._trials) == TRIAL_STEPS and min(self._trials) > self._solo_seconds

    def _publish(self, steps: float, samples: float) -> None:
        """Weights and counts move together, so a replacement of this worker goes on from a whole state."""
        losses = self._loss_sums.tolist()
        self._loss_sums.zero_()
        for place, (learner, member) in enumerate(zip(self._learners, self._members, strict=True)):
            for name, tensor in member.items():
                tensor.data.copy_(self._turned(name, self._tensors[name].data[place]))
            row = learner.counters.row
            row[Counter.LOSS] += losses[place]
            row[Counter.SAMPLES] = samples
            row[Counter.STACKED], row[Counter.HEARTBEAT], row[Counter.STEPS] = not self.gave_up, clock(), steps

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
