"""The update in kernels, once they have matched the plain update. The check needs no second call of the loss."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from hogwild.jit.check.comparison import Effect, compare, shift
from hogwild.jit.refusal import reason_of
from hogwild.jit.schedule import SpeedUpState, check_after
from hogwild.jit.update.fused import FusedUpdate
from hogwild.jit.update.gradients import Gradients
from hogwild.jit.update.plain import Updater, is_known
from hogwild.runtime import internals

_CHECKED_VALUES = 1 << 14


class CheckedUpdate:
    def __init__(self, updater: Updater, is_allowed: bool = True) -> None:
        self.updater = updater
        self.reason: str | None = None
        self.is_refused = not is_allowed
        self._fused = FusedUpdate(updater)
        self._updates = 0
        self._next_check = 0

    def __call__(self, gradients: Gradients, rate_scale: float, version: int | None) -> bool:
        """Whether the kernels took it. `version` grows whenever other code may have run, and None says that it has."""
        self._updates += 1
        if self._updates > self._next_check and not self.is_refused:
            self._in_grad(gradients, self._check)
        if not self.is_refused and self._fused(gradients, rate_scale, version):
            return True
        self._in_grad(gradients, lambda: self.updater(Gradients(gradients.loss), rate_scale))
        return False

    def state_dict(self) -> SpeedUpState | None:
        if not (self._next_check or self.reason):
            return None
        return {"next_check": self._next_check, "shapes": [], "reason": self.reason, "final": self.is_refused}

    def _in_grad(self, gradients: Gradients, use: Callable[[], None]) -> None:
        """With the gradients in `.grad` for a while, if they came from elsewhere."""
        if gradients.parameters is None:
            use()
            return
        before = [(parameter, parameter.grad) for parameter in self.updater.named.values()]
        gradients.store(self.updater.named.values())
        try:
            use()
        finally:
            for parameter, gradient in before:
                parameter.grad = gradient

    def _check(self) -> None:
        """On some rows of each parameter, since the rules treat all elements alike and a model may be large."""
        if not all(map(is_known, self.updater.optimizers)):
            self.is_refused = True
            return
        try:
            start = _small_copy(self.updater)  # taken once, since other workers go on writing
            compare(partial(_effect, start, False), partial(_effect, start, True))
        except FloatingPointError:  # the plain update is about to say so, or to pass it on
            return
        except Exception as error:
            self.reason = reason_of(error)
            self.is_refused = True
        self._next_check = check_after(self._updates)


def update_of(optimizer: Optimizer) -> Callable[[Gradients], None]:
    """What `optimizer.step()` does in the user's own loop. Recordings share it, and so its checks."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    key = (threading.get_ident(), id(optimizer), *map(id, parameters))
    update = _shared.get(key)
    if update is None:
        named = {f"parameter {index}": parameter for index, parameter in enumerate(parameters)}
        update = _shared[key] = CheckedUpdate(Updater(named, [optimizer], is_guarded=False))

    def apply(gradients: Gradients) -> None:
        update(gradients, 1.0, None)
        internals.allow_scheduler_step_first(optimizer)

    return apply


_shared: weakref.WeakValueDictionary[tuple, CheckedUpdate] = weakref.WeakValueDictionary()


def _effect(start: Updater, fused: bool, seed: int) -> Effect:
    trial = _small_copy(start)
    if not trial.named:
        return {}
    for parameter in trial.named.values() if seed else ():
        shift(parameter, torch.Generator().manual_seed(seed))
    if not all(optimizer.state for optimizer in trial.optimizers):  # the optimizer's own step creates its state
        trial(Gradients(0.0), 1.0)
    before = {name: value.clone() for name, value in _values(trial).items()}
    if not (fused and FusedUpdate(trial)(Gradients(0.0), 1.0, 0)):
        trial(Gradients(0.0), 1.0)
    return {name: (before.get(name), value) for name, value in _values(trial).items()}


def _small_copy(updater: Updater) -> Updater:
    names = {parameter: name for name, parameter in updater.named.items()}
    named: dict[str, Tensor] = {}
    optimizers = []
    for optimizer in updater.optimizers:
        small = internals.copy_optimizer(optimizer)
        small.state = defaultdict(dict)
        small.param_groups = [{**group, "params": []} for group in optimizer.param_groups]
        for group, small_group in zip(optimizer.param_groups, small.param_groups, strict=True):
            for parameter in group["params"]:
                states = optimizer.state.get(parameter, {})
                if parameter.grad is None or any(getattr(value, "is_sparse", False) for value in states.values()):
                    continue
                part, some = _some_rows(parameter, parameter.grad)
                named[names[parameter]] = part
                small_group["params"].append(part)
                for key, value in states.items():
                    if isinstance(value, Tensor):
                        value = (value[some] if key != "step" else value).clone()
                    small.state[part][key] = value
        optimizers.append(small)
    return Updater(named, optimizers, clip_grad_norm=updater.clip_grad_norm)


def _some_rows(parameter: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor | slice | tuple]:
    """A copy of them with their gradient, and which they are."""
    some: Tensor | slice | tuple = ()
    if gradient.is_sparse:
        indices, values = internals.sparse_parts(gradient)
        named, renumbered = indices[0].unique(return_inverse=True)
        indices = torch.cat([renumbered[None], indices[1:]])
        gradient = torch.sparse_coo_tensor(
            indices, values, (len(named), *parameter.shape[1:]), check_invariants=False, device="cpu"
        )
        some = named
    elif parameter.numel() > _CHECKED_VALUES:
        some = slice(None, None, parameter.numel() // _CHECKED_VALUES)
        gradient = gradient[some]
    part = parameter.detach()[some].clone()
    part.grad = gradient.detach().clone()
    return part, some


def _values(updater: Updater) -> dict[str, Tensor]:
    values = {f"`{name}`": parameter for name, parameter in updater.named.items()}
    for name, parameter in updater.named.items():
        for optimizer in updater.optimizers:
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    values[f"the optimizer's `{key}` for `{name}`"] = value.to_dense()
    return values
