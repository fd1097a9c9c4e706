"""The fused optimizer: the check for NaN, clipping, stabilizing and the optimizer's rule, in kernels."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hogwild.jit.update import dense_kernels, rows
from hogwild.jit.update.fused_groups import GroupUpdate, NoKernelError
from hogwild.jit.update.gradients import Gradients
from hogwild.jit.update.plain import Updater, is_known
from hogwild.runtime import internals

_MOST_PLANS = 64


class _Plan:
    """For one set of parameters that have a gradient."""

    def __init__(self, updater: Updater, parameters: Sequence[Tensor], tables: Sequence[Tensor]) -> None:
        types = {parameter.dtype for parameter in [*parameters, *tables]}
        if types not in ({torch.float32}, {torch.float64}) or not all(map(is_known, updater.optimizers)):
            raise NoKernelError
        like = torch.empty(0, dtype=types.pop(), device="cpu").numpy()
        sizes = np.array([parameter.numel() for parameter in parameters], np.int64)
        self.addresses = np.zeros(len(parameters), np.int64)
        self.sum_of_squares = dense_kernels.sum_of_squares(like.dtype).bind(sizes, self.addresses)
        self._optimizers = updater.optimizers
        self.groups = [
            GroupUpdate(optimizer, group, parameters, tables, updater.stabilizer, like, self.addresses)
            for optimizer in updater.optimizers
            for group in optimizer.param_groups
        ]

    def is_current(self) -> bool:
        """False once other code has changed what it was built from."""
        groups: list[dict] = []
        for optimizer in self._optimizers:
            if not is_known(optimizer):
                return False
            groups += optimizer.param_groups
        return len(groups) == len(self.groups) and all(map(GroupUpdate.is_current, self.groups, groups))


class FusedUpdate:
    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self._plans: dict[tuple, _Plan] = {}
        self._last: tuple[Gradients, _Plan] | None = None
        self._version: int | None = -1

    def __call__(self, gradients: Gradients, rate_scale: float, version: int | None) -> bool:
        """False, with nothing written, if the plain update must take this step. `version` is as for `CheckedUpdate`."""
        try:
            is_eager = gradients.parameters is None
            if is_eager:
                gradients = _taken_from_parameters(self._updater, gradients.loss)
            plan = self._plan_for(gradients, version)
        except NoKernelError:
            return False
        clip = self._updater.clip_grad_norm
        factor = 1.0
        if self._updater.is_guarded:
            squares = plan.sum_of_squares()
            for table, (ids, values) in zip(gradients.tables, gradients.rows, strict=True):
                squares += rows.sum_of_squares(ids, values, len(table), add_up_repeats=clip is not None)
            if not math.isfinite(squares + (gradients.loss or 0)):  # the plain update has the error for that
                return False
            factor = min(1.0, clip / (math.sqrt(squares) + 1e-6)) if clip else 1.0
        for group in plan.groups:
            group(gradients, factor, rate_scale)
        if self._updater.touched:
            for table, (ids, _) in zip(gradients.tables, gradients.rows, strict=True):
                self._updater.touched.mark(table, ids)
            for parameter in gradients.parameters or ():
                self._updater.touched.mark(parameter, slice(None))
        if is_eager:  # autograd cannot see a write through an address
            torch.autograd.graph.increment_version([*(gradients.parameters or ()), *gradients.tables])
        return True

    def _plan_for(self, gradients: Gradients, version: int | None) -> _Plan:
        is_untouched = version is not None and version == self._version
        if self._last and self._last[0] is gradients and (is_untouched or self._last[1].is_current()):
            self._version = version
            return self._last[1]
        parameters = gradients.parameters or ()
        key = (tuple(map(id, parameters)), tuple(map(id, gradients.tables)))
        plan = self._plans.get(key)
        is_same = self._last is not None and self._last[1] is plan and is_untouched
        if plan is None or not (is_same or plan.is_current()):
            self._last = None
            if len(self._plans) == _MOST_PLANS:
                self._plans.clear()
            plan = _Plan(self._updater, parameters, gradients.tables)
            self._plans[key] = plan
        plan.addresses[:] = [gradient.data_ptr() for gradient in gradients.dense]
        self._last = (gradients if gradients.is_fixed else _NO_GRADIENTS, plan)
        self._version = version
        return plan


_NO_GRADIENTS = Gradients(0.0)


def _taken_from_parameters(updater: Updater, loss: float | None) -> Gradients:
    parameters = []
    dense = []
    tables = []
    sparse = []
    for parameter in updater.named.values():
        gradient = parameter.grad
        if gradient is None:
            continue
        if not gradient.is_cpu or gradient.dtype not in (torch.float32, torch.float64):
            raise NoKernelError
        if gradient.shape != parameter.shape or gradient.dtype != parameter.dtype:
            raise NoKernelError
        if gradient.layout == torch.strided and not internals.is_wrapper_subclass(gradient):
            parameters.append(parameter)
            dense.append(gradient.contiguous())
        elif gradient.is_sparse and gradient.sparse_dim() == 1:
            tables.append(parameter)
            sparse.append(rows.as_arrays(gradient))
        else:
            raise NoKernelError
    return Gradients(loss, parameters, dense, tables, sparse)
