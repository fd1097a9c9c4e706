"""The user's own `step`. What `train` adds to an update happens inside each `optimizer.step()`."""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hogwild import context
from hogwild.jit import seams
from hogwild.jit.refusal import Refusal
from hogwild.jit.schedule import SpeedUpState
from hogwild.jit.update.checked import CheckedUpdate
from hogwild.jit.update.gradients import Gradients
from hogwild.jit.update.plain import WRAPPED_STEP, Updater
from hogwild.model.losses import as_floats, is_number
from hogwild.runtime import internals
from hogwild.worker.step import LossStep, Outcome, StepParts, clock


class OwnStep(LossStep):
    def __init__(self, parts: StepParts) -> None:
        super().__init__(parts)
        self._built = parts.optimizers.built
        self._updates: dict[tuple, CheckedUpdate] = {}
        for optimizer in parts.optimizers.all:
            self._wrap(optimizer)
        self.updater.clear()  # the caller's old gradients

    def further_roots(self) -> dict[str, Any]:
        return {"optimizer": self._built, **super().further_roots()}

    def before_replay(self) -> None:
        """The gradients are the user's to clear."""

    def run_eagerly(self, batch: Any, rate_scale: float) -> Outcome:
        self.note_eager_call()
        self.rate_scale = rate_scale
        self.update_seconds = 0.0
        step: Callable = self.task.loss
        with self.checking_first(batch):
            returned = step(self.task.model, batch, self._built)
        self.note_users_code()
        loss = _log_all_but_loss(returned)
        return None if loss is None else as_floats({"loss": loss})[0][1], self.update_seconds

    def recorded(self, batch: Any) -> Any:
        rehearsal = seams.this_thread.rehearsal
        assert rehearsal is not None
        step: Callable = self.task.loss
        loss = _log_all_but_loss(step(self.task.model, batch, self._built))
        return rehearsal.number_of(loss) if isinstance(loss, Tensor) else loss

    def update_state(self) -> SpeedUpState | None:
        return next(filter(None, (update.state_dict() for update in self._updates.values())), None)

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
            if seams.this_thread.rehearsal:
                if closure or options:
                    raise Refusal("an optimizer's step takes a closure or other arguments")
                return self._record_update(seams.this_thread.rehearsal, replace(updater, take=lambda _: inner()))
            try:
                if closure is None:
                    begin_update(updater)
                    with updater.marking_rows():
                        return updater.step_one(optimizer, self.rate_scale, lambda _: inner(**options))
                # The gradient does not exist yet, so stabilizing can only shorten the step.
                damping = updater.stabilizer.damping(optimizer.param_groups[0]) if updater.stabilizer else 1.0
                guarded = functools.partial(checked, closure, updater)
                plain = replace(updater, stabilizer=None)
                return plain.step_one(optimizer, self.rate_scale * damping, lambda _: inner(guarded, **options))
            finally:
                if self.observer:
                    self.observer.after_update()
                self.update_seconds += clock() - started

        vars(step).update(getattr(inner, "__dict__", {}))  # the mark by which a scheduler knows its own wrapper
        is_bare = internals.has_bare_step(optimizer)
        vars(optimizer)["step"] = MethodType(step, optimizer)  # a scheduler that is built later needs a method
        if is_bare:
            vars(optimizer)[WRAPPED_STEP] = optimizer.step

    def _record_update(self, rehearsal: seams.Rehearsing, updater: Updater) -> None:
        """Clipping is recorded like the user's own code, which may look at the clipped gradients afterwards."""
        if updater.clip_grad_norm is not None:
            updater.clip(updater.clip_grad_norm)
        [optimizer] = updater.optimizers
        key = (id(optimizer), *updater.named)
        if key not in self._updates:
            self._updates[key] = CheckedUpdate(replace(updater, clip_grad_norm=None))
        update = self._updates[key]

        def apply(gradients: Gradients) -> None:
            started = clock()
            if not update(gradients, self.rate_scale, self.version):
                self.note_users_code()
            internals.allow_scheduler_step_first(optimizer)
            self.update_seconds += clock() - started

        rehearsal.update([optimizer], apply)


def _log_all_but_loss(returned: Any) -> Any:
    if not (returned is None or is_number(returned) or isinstance(returned, Mapping)):
        raise TypeError(f"`step` must return None, a single number or a dict of them, not {returned!r:.80}.")
    values = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    loss = values.pop("loss", None)
    context.log({name: value for name, value in values.items() if value is not None})
    return loss
