"""The user's own `step`. What `train` adds to an update happens inside each `optimizer.step()`."""

import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from hogwild.model.losses import as_floats, is_number
from hogwild.worker.step import EagerStep, Outcome, StepParts, clock
from hogwild.worker.update import Updater


class OwnStep(EagerStep):
    def __init__(self, parts: StepParts) -> None:
        super().__init__(parts)
        self._built, self._rate_scale, self._update_seconds = parts.optimizers.built, 1.0, 0.0
        for optimizer in parts.optimizers.all:
            self._wrap(optimizer)
        self.updater.clear()  # the caller's old gradients

    def __call__(self, batch: Any, rate_scale: float) -> Outcome:
        self._rate_scale, self._update_seconds = rate_scale, 0.0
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

    def why_not_compiled(self) -> str:
        return "`step` is your own"

    def _wrap(self, optimizer: Optimizer) -> None:
        inner: Callable = optimizer.step

        def checked(closure: Callable[[], Any], updater: Updater) -> Any:
            loss = closure()
            self.check_and_clip(updater, None)
            return loss

        @functools.wraps(type(optimizer).step)
        def step(_: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            started = clock()
            # Looked up at each step, since the user's code may add a group.
            owned = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            named = {name: parameter for name, parameter in self.updater.named.items() if parameter in owned}
            updater = Updater(named, [optimizer], self.updater.stabilizer)
            try:
                if closure is None:
                    self.check_and_clip(updater, None)
                    with self.marking_rows(updater):
                        return updater.step_one(optimizer, self._rate_scale, lambda _: inner(**options))
                # The gradient does not exist yet, so stabilizing can only shorten the step.
                damping = updater.stabilizer.damping(optimizer.param_groups[0]) if updater.stabilizer else 1.0
                guarded = functools.partial(checked, closure, updater)
                plain = Updater(named, [optimizer])
                return plain.step_one(optimizer, self._rate_scale * damping, lambda _: inner(guarded, **options))
            finally:
                self._update_seconds += clock() - started

        vars(step).update(getattr(inner, "__dict__", {}))  # the mark by which a scheduler knows its own wrapper
        vars(optimizer)["step"] = MethodType(step, optimizer)  # a scheduler that is built later needs a method
