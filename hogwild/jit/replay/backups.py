"""Ways to take back an effect, for a replay that fails after it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hogwild.jit.check.slots import Slot
from hogwild.jit.replay.copying import copier
from hogwild.runtime import internals, memory, nested


def take_back(tensor: Tensor, before: Tensor, after: Tensor | None) -> None:
    """With `after`, what other processes have written since then stays."""
    if after is not None and tensor.dtype != torch.bool:
        before = before.where(tensor == after, tensor + (before - after))
    tensor.copy_(before)


class SlotBackup:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._value = None

    def save(self) -> None:
        self._value = self._slot.get()

    def note_result(self) -> None:
        return

    def restore(self) -> None:
        self._slot.set(self._value)


class _Tables:
    def __init__(self) -> None:
        self._saved: list[tuple[dict, dict]] = []

    def save(self, tables: Sequence[dict]) -> None:
        self._saved = [(table, table.copy()) for table in tables]

    def restore(self) -> None:
        for table, entries in self._saved:
            table.clear()
            table.update(entries)


class SchedulerBackup:
    def __init__(self, scheduler: LRScheduler) -> None:
        self._schedulers = [scheduler]
        for outer in self._schedulers:  # it grows, by those inside a chain
            self._schedulers += nested.instances(vars(outer), LRScheduler)
        self._tables = _Tables()

    def save(self) -> None:
        self._tables.save([*map(vars, self._schedulers), *self._schedulers[0].optimizer.param_groups])

    def note_result(self) -> None:
        return

    def restore(self) -> None:
        self._tables.restore()


class OptimizerBackup:
    """Of the parameters that an update moves, and their state."""

    def __init__(self, optimizers: Sequence[Optimizer], parameters: Sequence[Tensor]) -> None:
        self._optimizers = optimizers
        self._parameters = parameters
        self._tables = _Tables()
        self._held: list[Any] = []
        self._tensors: list[Tensor] = []
        self._in_memory: list[Tensor] = []
        self._first_addresses: list[int] = []
        self._before: list[Tensor] = []
        self._after: list[Tensor] = []
        self._copy_before = self._copy_after = copier([], [])

    def save(self) -> None:
        states = [state for optimizer in self._optimizers for state in optimizer.state.values()]
        self._tables.save([*(optimizer.state for optimizer in self._optimizers), *states])
        values = [value for state in states for value in state.values()]
        is_same = len(values) == len(self._held) and all(map(operator.is_, values, self._held))
        if not (is_same and self._tensors and self._addresses() == self._first_addresses):
            self._allocate(values)
        self._copy_before()

    def note_result(self) -> None:
        self._copy_after()

    def restore(self) -> None:
        self._tables.restore()
        for index, tensor in enumerate(self._tensors):
            take_back(tensor, self._before[index], self._after[index] if self._after else None)

    def _addresses(self) -> list[int]:
        """Sharing a tensor moves its memory."""
        return list(map(Tensor.data_ptr, self._in_memory))

    def _allocate(self, values: list[Any]) -> None:
        self._held = values
        self._tensors = [tensor.detach() for tensor in (*self._parameters, *values) if isinstance(tensor, Tensor)]
        self._in_memory = list(filter(internals.has_values, self._tensors))
        self._first_addresses = self._addresses()
        self._before = list(map(torch.empty_like, self._tensors))
        is_shared = any(memory.is_shared(parameter.untyped_storage()) for parameter in self._parameters)
        self._after = list(map(torch.empty_like, self._tensors)) if is_shared else []
        self._copy_before = copier(self._before, self._tensors)
        self._copy_after = copier(self._after, self._tensors if is_shared else [])
