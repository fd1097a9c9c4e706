"""The user's own `step`. What `train` adds to an update happens inside each `optimizer.step()`."""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from hogwild.model.losses import as_floats, is_number
from hogwild.worker.step import EagerStep, Outcome, StepParts, clock
from hogwild.worker.update import Updater


class OwnStep(EagerStep):
    def __init__(self, parts: StepParts) -> None:
        super().__init__(parts)
        self._built = parts.optimizers.built
        self._rate_scale = 1.0
        self._update_seconds = 0.0
        for optimizer in parts.optimizers.all:
            self._wrap(optimizer)
        self.updater.clear()  # the caller's old gradients

    def __call__(self, batch: Any, rate_scale: float) -> Outcome:
        self._rate_scale = rate_scale
        self._update_seconds = 0.0
        step: Callable = self.task.loss
        with self.checking_first(batch):
            returned = step(self.task.model, batch, self._built)
        self.keep_shared()
        if not (returned is None or is_number(returned) or isinstance(returned, Mapping)):
            raise TypeError(f"`step` must return None, a single number or a dict of them, not {returned!r:.80}.")
        values = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        loss = values.pop("loss", None)
        self.context.log({name: value for name, value in values.items() if value is not None})
        return None if loss is None else as_floats({"loss": loss})[0][1], self._update_seconds

    def run_eagerly(self, batch: Any, rate_scale: float) -> Outcome:
        return self(batch, rate_scale)

    def rehearse(self, batch: Any) -> None:
        step: Callable = self.task.loss
        step(self.task.model, batch, self._built)

    def warm_up(self) -> None:
        importlib.import_module("torch._dynamo")  # the first step of any of torch's optimizers would

    def _wrap(self, optimizer: Optimizer) -> None:
        inner: Callable = optimizer.step

        def begin_update(updater: Updater) -> None:
            if self.observer:
                self.observer.before_update([optimizer])
            updater.check_and_clip(None)

        def checked(closure: Callable[[], Any], updater: Updater) -> Any:
            loss = closure()
            begin_update(updater)
            return loss

        @functools.wraps(type(optimizer).step)
        def step(_: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            started = clock()
            # Looked up at each step, since the user's code may add a group.
            owned = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            named = {name: parameter for name, parameter in self.updater.named.items() if parameter in owned}
            updater = replace(self.updater, named=named, optimizers=[optimizer])
            try:
                if closure is None:
                    begin_update(updater)
                    with updater.marking_rows():
                        return updater.step_one(optimizer, self._rate_scale, lambda _: inner(**options))
                # The gradient does not exist yet, so stabilizing can only shorten the step.
                damping = updater.stabilizer.damping(optimizer.param_groups[0]) if updater.stabilizer else 1.0
                guarded = functools.partial(checked, closure, updater)
                plain = replace(updater, stabilizer=None)
                return plain.step_one(optimizer, self._rate_scale * damping, lambda _: inner(guarded, **options))
            finally:
                if self.observer:
                    self.observer.after_update()
                self._update_seconds += clock() - started

        vars(step).update(getattr(inner, "__dict__", {}))  # the mark by which a scheduler knows its own wrapper
        vars(optimizer)["step"] = MethodType(step, optimizer)  # a scheduler that is built later needs a method
