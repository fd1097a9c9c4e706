"""Fused kernels for torch's SGD, Adam and AdamW, and a row kernel for SGD's sparse gradients."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from hogwild.optim import rows
from hogwild.runtime import internals
from hogwild.scheduling.counters import Counter, Doubles
from hogwild.tuning.chooser import Choice, Chooser
from hogwild.tuning.trial import Effect, compare, shift
from hogwild.worker.optimizers import Optimizers
from hogwild.worker.stabilizer import Stabilizer
from hogwild.worker.update import Updater

FUSED, ROW_KERNEL = "fused optimizer", "row kernel"
_CHECKED_VALUES = 1 << 14


class FastUpdater(Updater):
    """A check needs no second call of the loss: both ways of updating get the gradient that is there."""

    def __init__(self, optimizers: Optimizers, stabilizer: Stabilizer | None, chooser: Chooser, row: Doubles) -> None:
        super().__init__(optimizers.parameters, optimizers.all, stabilizer)
        self._row, self._fusing, self._row_kernel = row, chooser[FUSED], chooser[ROW_KERNEL]
        self._fused = {each: places for each in self.optimizers if (places := _fusable_groups(each, optimizers.sparse))}
        self._set_fused(True)
        optimizers.note_settings()
        for optimizer in self._fused:
            if internals.has_step_hooks(optimizer):  # the user's hooks may give gradients another layout
                optimizer.register_step_pre_hook(lambda each, *_: _make_gradients_contiguous(each))

    def step(self, rate_scale: float) -> None:
        steps = int(self._row[Counter.STEPS])
        if self.any_sparse:
            self._unfuse_sparse_groups()
        if self._fused:
            for optimizer in self._fused:
                _make_gradients_contiguous(optimizer)
            if self._fusing.choose(steps) is Choice.CHECK:
                self._fusing.check(steps, None, self._compare_fused)
            if self._fusing.final:
                self._set_fused(None)
                self._fused = {}
        for optimizer in self.optimizers:
            if self.any_sparse and type(optimizer) is SGD and not internals.has_step_hooks(optimizer):
                if self._row_kernel.choose(steps) is Choice.CHECK and _plain_sparse(optimizer):
                    self._row_kernel.check(steps, None, partial(self._compare, optimizer, _step_with_row_kernel))
                if not self._row_kernel.final and not _descend(optimizer, rate_scale):
                    continue
            self.step_one(optimizer, rate_scale)

    def unfuse_copies(self) -> None:
        """Inside a sandbox, where the groups are copies: make the optimizers what the user built."""
        self._set_fused(None)

    def _set_fused(self, value: bool | None) -> None:
        for optimizer, places in self._fused.items():
            for place in places:
                optimizer.param_groups[place]["fused"] = value

    def _unfuse_sparse_groups(self) -> None:
        """No fused kernel takes a sparse gradient, which `F.embedding` can give to any parameter."""
        for optimizer, places in self._fused.items():
            for place in list(places):
                group = optimizer.param_groups[place]
                if any(each.grad is not None and each.grad.is_sparse for each in group["params"]):
                    group["fused"] = None
                    places.remove(place)

    def _compare_fused(self) -> None:
        for optimizer in self._fused:
            self._compare(optimizer, internals.step_without_hooks)

    def _compare(self, optimizer: Optimizer, fast_step: Callable[[Optimizer], None]) -> None:
        # Copied once, since other workers go on writing.
        start, names = _small_copy(optimizer, {parameter: name for name, parameter in self.named.items()})

        def effect(seed: int, fast: bool) -> Effect:
            trial, trial_names = _small_copy(start, names)
            for place in [] if fast else self._fused.get(optimizer, []):
                trial.param_groups[place]["fused"] = None
            for parameter in trial_names if seed else []:
                shift(parameter, torch.Generator().manual_seed(seed))
            before = {name: each.clone() for name, each in _values(trial, trial_names).items()}
            (fast_step if fast else internals.step_without_hooks)(trial)
            return {name: (before.get(name), each) for name, each in _values(trial, trial_names).items()}

        compare(partial(effect, fast=False), partial(effect, fast=True))


def _fusable_groups(optimizer: Optimizer, sparse: set[Tensor]) -> list[int]:
    def is_fusable(group: dict) -> bool:
        chosen = group["fused"] is not None or group["foreach"] is not None
        special = group["differentiable"] or group.get("capturable") or group.get("dampening")
        return not (chosen or special) and all(
            each.dtype in (torch.float32, torch.float64) and each.is_contiguous() and each not in sparse
            for each in group["params"]
        )

    groups = optimizer.param_groups if type(optimizer) in (SGD, Adam, AdamW) else []
    return [place for place, group in enumerate(groups) if is_fusable(group)]


def _make_gradients_contiguous(optimizer: Optimizer) -> None:
    """A fused kernel walks through a parameter and its gradient in memory order, whatever their strides."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["fused"] else ():
            if (gradient := parameter.grad) is not None and not gradient.is_contiguous() and parameter.is_contiguous():
                parameter.grad = gradient.contiguous()


def _plain_sparse(optimizer: Optimizer) -> list[tuple[Tensor, float]]:
    """The parameters that the row kernel can update, with their learning rates."""
    return [
        (parameter, float(group["lr"]))
        for group in optimizer.param_groups
        if not (group["momentum"] or group["weight_decay"] or group["maximize"])
        for parameter in group["params"]
        if parameter.grad is not None and parameter.grad.is_sparse
    ]


def _descend(optimizer: Optimizer, rate_scale: float) -> bool:
    """True if the optimizer has work left."""
    for parameter, rate in _plain_sparse(optimizer):
        rows.descend(parameter, rate * rate_scale)
        parameter.grad = None
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])


def _step_with_row_kernel(optimizer: Optimizer) -> None:
    _descend(optimizer, 1.0)
    internals.step_without_hooks(optimizer)


def _small_copy(optimizer: Optimizer, names: Mapping[Tensor, str]) -> tuple[Optimizer, dict[Tensor, str]]:
    """Over some rows of each parameter that has a gradient. These rules treat all elements alike."""
    small, small_names = internals.copy_optimizer(optimizer), {}
    small.state, small.param_groups = defaultdict(dict), []
    for group in optimizer.param_groups:
        small.param_groups.append({**group, "params": []})
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None or (gradient.is_sparse and group.get("momentum")):
                continue
            some: Tensor | slice | tuple = ()
            if gradient.is_sparse:
                indices, values = internals.sparse_parts(gradient)
                named, renumbered = indices[0].unique(return_inverse=True)
                some, shape = named, (len(named), *parameter.shape[1:])
                gradient = torch.sparse_coo_tensor(
                    torch.cat([renumbered[None], indices[1:]]), values, shape, check_invariants=False
                )
            elif parameter.numel() > _CHECKED_VALUES:
                gradient = gradient[some := slice(None, None, parameter.numel() // _CHECKED_VALUES)]
            part = parameter.detach()[some].clone()
            part.grad, small_names[part] = gradient.detach().clone(), names[parameter]
            small.param_groups[-1]["params"].append(part)
            for key, value in optimizer.state.get(parameter, {}).items():
                small.state[part][key] = value if value is None else (value if key == "step" else value[some]).clone()
    return small, small_names


def _values(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, Tensor]:
    states = {
        f"the optimizer's `{key}` for `{names[parameter]}`": value.cpu()
        for parameter, state in optimizer.state.items()
        for key, value in state.items()
        if value is not None
    }
    return {f"`{name}`": parameter for parameter, name in names.items()} | states
