"""The update after a compiled gradient: the NaN check, clipping, stabilizing and the optimizer's rule, in kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop

from hogwild.optim import kernels as row_kernels
from hogwild.optim import rows
from hogwild.optim.base import SharedOptimizer
from hogwild.runtime import internals
from hogwild.tuning.compiled import kernels
from hogwild.tuning.compiled.program import Gradients
from hogwild.worker.update import OWN_OPTIMIZERS, Updater

Group = dict[str, Any]
_RULES = {SGD: kernels.SGD, Adam: kernels.ADAM, AdamW: kernels.ADAM, RMSprop: kernels.RMSPROP, Adagrad: kernels.ADAGRAD}


class NoKernelError(Exception):
    """The optimizer itself must take this step."""


def _state_keys(rule: int | None, group: Group) -> tuple:
    """In the kernel's order. A false entry is state that these settings do not use."""
    if rule == kernels.ADAM:
        return "step", "exp_avg", "exp_avg_sq", group["amsgrad"] and "max_exp_avg_sq"
    if rule == kernels.SGD:
        return None, group["momentum"] and "momentum_buffer"
    if rule == kernels.RMSPROP:
        return "step", "square_avg", group["momentum"] and "momentum_buffer", group["centered"] and "grad_avg"
    return ("step", "sum") if rule == kernels.ADAGRAD else (bool(group.get("momentum")),)


def _settings(rule: int, group: Group, rate: float) -> tuple[float, ...]:
    decay = group["weight_decay"]
    if rule == kernels.ADAM:
        decay, decoupled = (0, decay) if group["decoupled_weight_decay"] else (decay, 0)
        own = *group["betas"], group["eps"], decoupled
    elif rule == kernels.SGD:
        own = group["momentum"], group["dampening"], group["nesterov"], 0
    elif rule == kernels.RMSPROP:
        own = group["alpha"], group["eps"], group["momentum"], 0
    else:
        own = group["lr_decay"], group["eps"], 0, 0
    return rate, -1.0 if group["maximize"] else 1.0, float(decay), *map(float, own)


class _GroupUpdate:
    """One parameter group. It holds every tensor whose address it has, so none can be freed under it."""

    def __init__(self, optimizer: Optimizer, group: Group, update: "CompiledUpdate", updater: Updater) -> None:
        self.group, self._optimizer, self._rule = group, optimizer, _RULES.get(type(optimizer))
        self._keys, self._stabilizer, self._like = _state_keys(self._rule, group), updater.stabilizer, update.like
        self._held: list[tuple[dict, Any, Tensor, int]] = []
        self._step_like, self._types = np.empty(0, np.float32), dict[str, torch.dtype]()
        dense = [(each, update.dense[each]) for each in group["params"] if each in update.dense]
        sparse = [(each, update.sparse[each]) for each in group["params"] if each in update.sparse]
        self._table = np.array([self._row(*each) for each in dense], np.int64).reshape(-1, kernels.WIDTH)
        self._dense = [(self._by_rows(each, False), place) for each, place in dense if self._rule is None]
        self._sparse = [(self._by_rows(each, True), place) for each, place in sparse]
        self._size = len(group["params"])

    def is_current(self) -> bool:
        if self._keys != _state_keys(self._rule, self.group) or self._size != len(self.group["params"]):
            return False
        if self._sparse and self._rule is not None and (self.group["weight_decay"] or self.group["maximize"]):
            return False
        return all(owner.get(key) is each and each.data_ptr() == address for owner, key, each, address in self._held)

    def __call__(self, gradients: Gradients, addresses: np.ndarray, factor: float, rate_scale: float) -> None:
        rate = float(self.group["lr"]) * rate_scale
        for step, place in self._sparse:
            ids, values = gradients.sparse[place]
            step(ids, values if factor == 1 else np.multiply(values, factor, out=values), rate)
        if not len(self._table):
            return
        damping = self._stabilizer.damping(self.group) if self._stabilizer else 1.0
        if factor != 1 or self._stabilizer:
            kernels.correct(self._table, addresses, factor, damping, self._like)
        for step, place in self._dense:
            step(None, gradients.dense[place].numpy(), rate * damping)
        if self._rule is not None:
            settings = _settings(self._rule, self.group, rate * damping)
            kernels.dense_step(self._rule, self._table, addresses, settings, self._like, self._step_like)

    def _hold(self, owner: dict, key: Any, like: Tensor | None = None) -> Tensor:
        tensor = owner.get(key)
        if not (isinstance(tensor, Tensor) and tensor.is_cpu and tensor.layout == torch.strided):
            raise NoKernelError
        if not tensor.is_contiguous() or (
            like is not None and (like.shape, like.dtype) != (tensor.shape, tensor.dtype)
        ):
            raise NoKernelError
        self._held.append((owner, key, tensor, tensor.data_ptr()))
        return tensor

    def _row(self, parameter: Tensor, place: int) -> list[int]:
        row = [0] * kernels.WIDTH
        row[: kernels.PREVIOUS] = parameter.numel(), place, self._hold({0: parameter}, 0).data_ptr()
        if self._stabilizer:
            row[kernels.PREVIOUS] = self._hold(self._stabilizer.previous, parameter, parameter).data_ptr()
        state = self._optimizer.state.get(parameter, {})
        for column, key in enumerate(self._keys if self._rule is not None else (), kernels.STEP):
            if key == "step":
                step = self._hold(state, key)
                if self._types.setdefault(key, step.dtype) != step.dtype:
                    raise NoKernelError
                row[column], self._step_like = step.data_ptr(), np.empty(0, step.numpy().dtype)
            elif key:
                row[column] = self._hold(state, key, parameter).data_ptr()
        return row

    def _by_rows(self, parameter: Tensor, sparse: bool) -> Callable[[Any, np.ndarray, float], None]:
        optimizer, group, state = self._optimizer, self.group, self._optimizer.state.get(parameter, {})
        weights, kind = rows.as_rows(self._hold({0: parameter}, 0)), self._like.dtype
        if isinstance(optimizer, SharedOptimizer):
            for key in ["step", *optimizer.accumulators(parameter, group)]:
                self._hold(state, key)
            table = optimizer.table_of(parameter, group, state)
            return lambda ids, values, rate: table.update_arrays(
                optimizer.kernel,
                ids,
                values,
                optimizer.next_settings(table, group, rate, sparse),
                group.get("max_norm"),
            )
        if group["weight_decay"] or group["maximize"] or group.get("momentum") or type(optimizer) not in (SGD, Adagrad):
            raise NoKernelError
        if type(optimizer) is SGD:
            return lambda ids, values, rate: row_kernels.descent(weights, ids, values, np.array([rate], kind))
        sums, count = rows.as_rows(self._hold(state, "sum", parameter)), self._hold(state, "step").numpy()

        def adagrad(ids: np.ndarray, values: np.ndarray, rate: float) -> None:
            settings = np.array([rate / (1 + float(count) * group["lr_decay"]), 0, group["eps"]], kind)
            count[...] += 1
            if len(ids):
                row_kernels.adagrad(weights, sums, sums, ids, values, settings)

        return adagrad


class CompiledUpdate:
    def __init__(self, updater: Updater, dense: Sequence[Tensor], sparse: Sequence[Tensor], clip: float | None) -> None:
        """Raises NoKernelError for other optimizers and types, and for state that no eager step has created yet."""
        self.dense, self.sparse = ({each: place for place, each in enumerate(own)} for own in (dense, sparse))
        self._optimizers, self._clip, self._heights = updater.optimizers, clip, [len(each) for each in sparse]
        kinds, known = {each.dtype for each in [*dense, *sparse]}, set(updater.named.values())
        if kinds not in ({torch.float32}, {torch.float64}) or not known.issuperset([*dense, *sparse]):
            raise NoKernelError
        if not all(map(_has_kernel, self._optimizers)):
            raise NoKernelError
        self.like = torch.empty(0, dtype=kinds.pop()).numpy()
        self._sizes, self._addresses = (
            np.array([each.numel() for each in dense], np.int64),
            np.zeros(len(dense), np.int64),
        )
        self._groups = [
            _GroupUpdate(each, group, self, updater) for each in self._optimizers for group in each.param_groups
        ]

    def is_current(self) -> bool:
        """False once other code has changed what it was built from."""
        groups = [group for each in self._optimizers for group in each.param_groups]
        return (
            len(groups) == len(self._groups)
            and all(map(_has_kernel, self._optimizers))
            and all(own.group is group and own.is_current() for own, group in zip(self._groups, groups, strict=True))
        )

    def __call__(self, gradients: Gradients, rate_scale: float) -> bool:
        """False, with nothing written, if a gradient may not be finite."""
        squares, addresses = 0.0, self._addresses
        if gradients.dense:
            addresses[:] = [each.data_ptr() for each in gradients.dense]
            squares = kernels.dense_sum_of_squares(self._sizes, addresses, self.like)
        for (ids, values), height in zip(gradients.sparse, self._heights, strict=True):
            squares += (
                row_kernels.sum_of_row_squares(ids, values, height) if self._clip else kernels.sum_of_squares(values)
            )
        if not math.isfinite(squares):
            return False
        factor = min(1.0, self._clip / (math.sqrt(squares) + 1e-6)) if self._clip else 1.0
        for group in self._groups:
            group(gradients, addresses, factor, rate_scale)
        return True


def _has_kernel(optimizer: Optimizer) -> bool:
    return (type(optimizer) in _RULES or type(optimizer) in OWN_OPTIMIZERS) and not internals.has_step_hooks(optimizer)
