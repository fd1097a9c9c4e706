"""The eager call that a replay is compared with. It gets plain numbers, and torch computes all of it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hogwild.jit.arguments import Arguments
from hogwild.jit.capture import outcomes
from hogwild.jit.capture.effects import gradient_label, observed_argument
from hogwild.jit.capture.recorder import Unwatched
from hogwild.jit.capture.rehearsal import Rehearsal
from hogwild.jit.capture.subject import Outcome, Subject
from hogwild.jit.check.comparison import Effect, comparable
from hogwild.jit.check.sandbox import Start
from hogwild.jit.check.slots import Slot
from hogwild.runtime import dispatch


class Reference(Rehearsal):
    def __init__(
        self, subject: Subject, arguments: Arguments, start: Start, assigned: Collection[Slot], is_precise: bool
    ) -> None:
        """The `assigned` slots are reported even if they get the value that they had."""
        super().__init__(subject, arguments, start, is_precise)
        self._assigned = assigned
        self._observed: dict[str, Any] = {}

    def effect(self, names: dict[int, str]) -> Effect:
        """`names` are those of the storages."""
        self.run()
        found: Effect = {name: (None, value) for name, value in (self._observed | self.drawn).items()}
        for key, (storage, private, dtype) in self.sandbox.written.items():
            before = self.sandbox.start.storage_for(storage)
            found[names.get(key, "another tensor")] = flat(before, dtype), flat(private, dtype)
        self.release()
        return found

    def on_update(self, optimizers: Sequence[Optimizer], apply: Callable | None, loss: Any) -> None:
        with Unwatched():
            for optimizer in optimizers:
                for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                    if parameter.grad is not None:
                        label = gradient_label(self.name_of(parameter), self.updates)
                        self._observed |= comparable(label, self.sandbox.current(parameter.grad).detach().clone())

    def on_scheduler(self, scheduler: LRScheduler, args: tuple) -> None:
        return

    def on_outcome(self, outcome: Outcome) -> None:
        with Unwatched():
            changed = {slot: value for slot, value in outcome.slots.items() if slot not in self.settings}
            outcome.slots = {slot: slot.get() for slot in self._assigned} | changed
            flattened, tensors, numbers = outcomes.flatten(self, outcome)
            self._observed |= flattened.observed(list(map(self.sandbox.current, tensors)), numbers)
            for node, gradient in outcome.gradients:
                self._observed |= comparable(gradient_label(self.name_of(node.value), None), gradient)
            for index, tensor in enumerate(self.inputs):
                is_written = dispatch.storage_id(tensor) in self.sandbox.changed_in_place
                self._observed |= observed_argument(
                    index, tensor if is_written else None, tensor.grad if tensor.is_leaf else None
                )


def flat(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)
