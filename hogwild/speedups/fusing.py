"""Takes the fused optimizer through the gate. Its check needs no second call of the loss."""

from collections import defaultdict
from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from hogwild.runtime import internals
from hogwild.speedups.fused import FusedUpdate
from hogwild.verify.comparison import Effect, compare, shift
from hogwild.verify.refusal import Refusal
from hogwild.worker.gradients import Gradients
from hogwild.worker.update import Updater

_CHECKED_VALUES = 1 << 14


class Fusing:
    def __init__(self, updater: Updater) -> None:
        self._updater = updater

    def kind_of(self, batch: object) -> Hashable:
        return 0

    def prepare(self, seen: Gradients) -> FusedUpdate:
        return FusedUpdate(self._updater)

    def check(self, candidate: FusedUpdate, seen: Gradients) -> None:
        """On some rows of each parameter, since the rules treat all elements alike and a model may be large."""
        seen.store(self._updater.named.values())
        start = _small_copy(self._updater)  # taken once, since other workers go on writing
        try:
            compare(partial(_effect, start, False), partial(_effect, start, True))
        except FloatingPointError:  # the real step is about to say so
            raise Refusal("a gradient is not finite", final=False) from None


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
