"""One parameter group's part of the fused optimizer."""

from collections.abc import Callable, Sequence
from operator import is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hogwild.jit.check.compiled_glance import CompiledGlance
from hogwild.jit.check.slots import Slot
from hogwild.jit.check.snapshot import Snapshot
from hogwild.jit.codegen import threads
from hogwild.jit.update import dense_kernels, rows, stock
from hogwild.jit.update.gradients import Gradients
from hogwild.jit.update.plain import Stabilizer
from hogwild.jit.update.shared import SharedOptimizer
from hogwild.jit.update.stock import Group
from hogwild.runtime import internals
from hogwild.runtime.serialization.reachable import Node

RowUpdate = Callable[[np.ndarray | None, np.ndarray, float, float], None]
"""From row numbers or None, their gradient, the rate and the factor on the gradient."""
_MOST_SETTINGS = 9
_FIRST = itemgetter(0)
_WEIGHTS_FOR_A_THREAD = 1 << 15


class NoKernelError(Exception):
    """The optimizer itself must take this step, as when it has not created its state yet."""


class GroupUpdate:
    """It holds every tensor whose address it has, so none can be freed under it."""

    def __init__(
        self,
        optimizer: Optimizer,
        group: Group,
        parameters: Sequence[Tensor],
        tables: Sequence[Tensor],
        stabilizer: Stabilizer | None,
        like: np.ndarray,
        addresses: np.ndarray,
    ) -> None:
        """`parameters` and `tables` are those of the whole model that have a dense and a sparse gradient.

        `addresses` will hold those of the dense gradients.
        """
        self.group = group
        self._optimizer = optimizer
        self._stabilizer = stabilizer
        self._rule = stock.RULES.get(type(optimizer))
        self._settings = np.zeros(_MOST_SETTINGS, like.dtype)
        self._held = Snapshot(glance_type=CompiledGlance)
        self._tensors: list[Tensor] = []
        self._held.add_slot(Slot(vars(optimizer), "state"))
        self._members = list(group["params"])
        self._outline = self._current_outline()
        if group.get("differentiable") or group.get("capturable"):
            raise NoKernelError
        members = set(self._members)
        dense = [(index, parameter) for index, parameter in enumerate(parameters) if parameter in members]
        self._has_dense = bool(dense)
        self._sparse = [(index, self._by_rows(table, True)) for index, table in enumerate(tables) if table in members]
        self._ours = [(index, self._by_rows(parameter, False)) for index, parameter in dense if self._rule is None]
        self._counts: list[Sequence[float]] = []
        self._first_counts: list[Sequence[float]] = []
        self._given_addresses = addresses
        self._addresses = addresses.copy() if stabilizer else addresses
        self._updates = self._updates_by_count(dense) if self._rule else []
        self._extrapolated = [
            (index, self._hold(stabilizer.previous, parameter, parameter), torch.empty_like(parameter))
            for index, parameter in dense
            if stabilizer
        ]
        self._memory = self._current_memory()

    def is_current(self, group: Group) -> bool:
        params = group["params"]
        if group is not self.group or len(params) != len(self._members) or not all(map(is_, params, self._members)):
            return False
        if self._outline != self._current_outline():
            return False
        if self._held.changes() or self._memory != self._current_memory():
            return False
        return not self._counts or list(map(_FIRST, self._counts)) == list(map(_FIRST, self._first_counts))

    def __call__(self, gradients: Gradients, factor: float, rate_scale: float) -> None:
        group = self.group
        rate = float(group["lr"]) * rate_scale
        for index, update in self._sparse:  # sparse updates seldom collide, so they keep their full step
            update(*gradients.rows[index], rate, factor)
        if not self._has_dense:
            return
        dense = gradients.dense
        if self._stabilizer:
            damping = self._stabilizer.damping(group)
            dense = self._extrapolate(dense, factor, damping)
            rate *= damping
            factor = 1.0
        for index, update in self._ours:
            update(None, dense[index].numpy(), rate, factor)
        if self._rule is None:
            return
        for update_all, count in self._updates:
            settings = self._rule.settings(group, rate, -factor if group["maximize"] else factor, count[0] + 1)
            self._settings[: len(settings)] = settings
            update_all()

    def _extrapolate(self, dense: Sequence[Tensor], factor: float, damping: float) -> list[Tensor]:
        results = list(dense)
        extrapolate = dense_kernels.extrapolate(self._settings.dtype)
        for index, previous, result in self._extrapolated:
            where = int(self._given_addresses[index]), previous.data_ptr(), result.data_ptr()
            extrapolate(result.numel(), *where, factor, 2 - damping)
            results[index] = result
            self._addresses[index] = result.data_ptr()
        return results

    def _current_memory(self) -> tuple[list[int], list[int]]:
        return list(map(Tensor.data_ptr, self._tensors)), list(map(Tensor.numel, self._tensors))

    def _current_outline(self) -> tuple:
        """The settings that decide which state there is, and whether a row kernel applies."""
        keys = self._rule.state_keys(self.group) if self._rule else ()
        return keys, bool(self.group.get("momentum")), bool(self.group["weight_decay"]), self.group.get("maximize")

    def _updates_by_count(self, dense: Sequence[tuple[int, Tensor]]) -> list[tuple[Callable, Sequence[float]]]:
        """Parameters that have had equally many steps share their settings, and so one call."""
        assert self._rule is not None
        by_count: dict[float, tuple[list[list[int]], Any]] = {}
        for index, parameter in dense:
            state = self._state_of(parameter)
            row = [parameter.numel(), index, self._take(parameter).data_ptr()]
            for key in self._rule.state_keys(self.group):
                row.append(self._hold(state, key, parameter).data_ptr() if key else 0)
            count: Any = [0.0]
            if self._rule.kernel == "sgd":
                row += [0, 0]
            else:
                step = self._hold(state, "step")
                if step.dtype != torch.float32 and step.dtype != torch.float64:
                    raise NoKernelError
                row += [step.data_ptr(), 0] if step.dtype == torch.float32 else [0, step.data_ptr()]
                count = step.numpy().reshape(1).data
            table, first = by_count.setdefault(count[0], ([], count))
            table.append(row)
            self._counts.append(count)
            self._first_counts.append(first)
        has_state = tuple(map(bool, self._rule.state_keys(self.group)))
        updates = []
        for table, count in by_count.values():
            kernel = dense_kernels.over_parameters(self._rule.kernel, self._settings.dtype, has_state)
            pieces = dense_kernels.in_pieces(table, self._settings.itemsize)
            most_threads = max(1, sum(row[0] for row in table) // _WEIGHTS_FOR_A_THREAD)
            call = kernel, (pieces, self._addresses, self._settings), len(pieces), min(most_threads, len(pieces))
            updates.append((threads.in_sequence([call]), count))
        return updates

    def _by_rows(self, parameter: Tensor, sparse: bool) -> RowUpdate:
        optimizer = self._optimizer
        group = self.group
        state = self._state_of(parameter)
        weights = rows.as_rows(self._take(parameter))
        if isinstance(optimizer, SharedOptimizer):
            self._hold(state, "step")
            if any(self._hold(state, key).dtype != parameter.dtype for key in optimizer.accumulators(parameter, group)):
                raise NoKernelError
            table = optimizer.table_of(parameter, group, state)

            def update_ours(ids: np.ndarray | None, values: np.ndarray, rate: float, factor: float) -> None:
                settings = optimizer.next_settings(table, group, rate, sparse)
                table.update_arrays(optimizer.kernel, ids, values, settings, group.get("max_norm"), factor)

            return update_ours
        rule = self._rule
        if rule is None or rule.kernel not in ("sgd", "adagrad"):
            raise NoKernelError
        if group["weight_decay"] or group["maximize"] or group.get("momentum"):
            raise NoKernelError
        states = [rows.as_rows(self._hold(state, "sum", parameter))] if rule.kernel == "adagrad" else []
        count = self._hold(state, "step").numpy() if rule.kernel == "adagrad" else np.zeros(())

        def update_torchs(ids: np.ndarray | None, values: np.ndarray, rate: float, factor: float) -> None:
            count[...] += 1
            settings = rule.settings(group, rate, factor, float(count))
            rows.update_rows(rule.kernel, [weights, *states], ids, values, settings)

        return update_torchs

    def _state_of(self, parameter: Tensor) -> dict:
        state = self._optimizer.state.get(parameter)
        self._held.add_slot(Slot(self._optimizer.state, parameter))
        if state:
            self._held.add_keys(Node(state, None, "state"), names=())
        return state or {}

    def _hold(self, owner: dict, key: Any, like: Tensor | None = None) -> Tensor:
        self._held.add_slot(Slot(owner, key))
        return self._take(owner.get(key), like)

    def _take(self, tensor: Any, like: Tensor | None = None) -> Tensor:
        if not (isinstance(tensor, Tensor) and tensor.is_cpu and tensor.layout == torch.strided):
            raise NoKernelError
        if not (tensor.is_contiguous() and tensor.numel()) or internals.is_wrapper_subclass(tensor):
            raise NoKernelError
        if like is not None and (like.shape != tensor.shape or like.dtype != tensor.dtype):
            raise NoKernelError
        self._tensors.append(tensor)
        return tensor
