"""The Python effects of a replay: updates, steps of schedulers, and all that the call leaves behind."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hogwild.jit.capture.graph import Backup, Effect
from hogwild.jit.check.comparison import GRADIENT, comparable
from hogwild.jit.check.slots import Slot
from hogwild.jit.replay.backups import OptimizerBackup, SchedulerBackup, SlotBackup
from hogwild.jit.replay.bag_kernel import spread_bags
from hogwild.jit.replay.reusable import ReusableCopies
from hogwild.jit.update.gradients import Gradients, Rows
from hogwild.runtime import nested


@dataclass(frozen=True)
class LookupForm:
    """A `Lookup` without its tensors."""

    padding: int
    mode: str | None
    count: int


class GradientReader:
    """Makes `Gradients` of a flat list: the dense gradients, and then the outputs of each table's lookups."""

    def __init__(self, parameters: list[Tensor], tables: dict[Tensor, list[LookupForm]], is_fixed: bool) -> None:
        """`is_fixed` says that the list holds the same tensors in each call."""
        self.parameters = parameters
        self.tables = tables
        self._is_fixed = is_fixed
        self._gradients = Gradients(0.0, parameters, tables=list(tables), is_fixed=True)
        self._first: Tensor | None = None
        self._arrays: list[np.ndarray] = []

    def __call__(self, values: Sequence[Tensor]) -> Gradients:
        gradients = self._gradients
        if values and not (self._is_fixed and values[0] is self._first):
            if values[0] is not self._first:  # another program, with other memory
                gradients = self._gradients = copy.copy(gradients)
            self._first = values[0]
            gradients.dense = values[: len(self.parameters)]
            self._arrays = [value.numpy() for value in values[len(self.parameters) :]]
        if self.tables:
            arrays = iter(self._arrays)
            gradients.rows = [_rows_of(forms, arrays) for forms in self.tables.values()]
        return gradients

    def forget(self) -> None:
        self._first = None
        self._arrays = []
        self._gradients.dense = self._gradients.rows = ()


def _rows_of(forms: Sequence[LookupForm], arrays: Iterator[np.ndarray]) -> Rows:
    parts = []
    for form in forms:
        gradient, ids, *rest = [next(arrays) for _ in range(form.count)]
        if form.mode:
            weights = rest[1] if len(rest) > 1 else None
            parts.append(spread_bags(gradient, ids, rest[0], weights, form.mode == "mean", form.padding))
        elif form.padding >= 0:
            is_kept = ids != form.padding
            parts.append((ids[is_kept], gradient[is_kept]))
        else:
            parts.append((ids, gradient))
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([ids for ids, _ in parts]), np.concatenate([values for _, values in parts])


def _observed(reader: GradientReader, values: Sequence[Tensor], labels: dict[Tensor, str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for parameter, gradient in reader(values).copies():
        found |= comparable(labels[parameter], gradient)
    reader.forget()
    return found


def gradient_label(name: str, update: int | None) -> str:
    return f"{GRADIENT} {name}" + (" after the step" if update is None else f" in update {update}" * (update > 1))


class Update(Effect):
    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        apply: Callable,
        reader: GradientReader,
        labels: dict[Tensor, str],
        is_foreign: bool,
    ) -> None:
        """If it `is_foreign`, the user's code runs in it, and may change anything."""
        self.is_foreign = is_foreign
        self.optimizers = optimizers
        self.reader = reader
        self._apply = apply
        self._labels = labels

    def __call__(self, loss: float | None, *values: Tensor) -> None:
        gradients = self.reader(values)
        gradients.loss = loss
        self._apply(gradients)

    def observe(self, loss: float | None, *values: Tensor) -> dict[str, Any]:  # type: ignore[override]
        return _observed(self.reader, values, self._labels)

    def backup(self) -> Backup | None:
        return (
            None if self.reader.tables or self.is_foreign else OptimizerBackup(self.optimizers, self.reader.parameters)
        )


class SchedulerStep(Effect):
    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler

    def __call__(self, *args: Any) -> None:
        self._scheduler.step(*args)

    def backup(self) -> Backup:
        return SchedulerBackup(self._scheduler)


class Assignment(Effect):
    """Of plain values, before an optimizer or a scheduler could read them."""

    def __init__(self, slot: Slot, form: nested.Form) -> None:
        self._slot = slot
        self._form = form

    def __call__(self, *numbers: Any) -> None:
        self._slot.set(nested.rebuild(self._form, iter(()), iter(()), iter(numbers)))

    def backup(self) -> Backup:
        return SlotBackup(self._slot)


class StoreGradients(Effect):
    """Leaves copies in `.grad`, which are the caller's own."""

    can_wait = True

    def __init__(self, reader: GradientReader, cleared: list[Tensor], labels: dict[Tensor, str]) -> None:
        self._reader = reader
        self._cleared = cleared
        self._labels = labels
        self._last: ReusableCopies | None = None

    def __call__(self, *values: Tensor) -> None:
        for parameter in self._cleared:
            parameter.grad = None
        if not (self._last and self._last.refill()):
            gradients = self._reader(values)
            gradients.store(())
            self._last = ReusableCopies.of(gradients)

    def observe(self, *values: Tensor) -> dict[str, Any]:
        cleared = {self._labels[parameter]: None for parameter in self._cleared}
        return cleared | _observed(self._reader, values, self._labels)


class ChangeArgument(Effect):
    """What the function has done to a tensor that it was given."""

    def __init__(self, index: int, requires_grad: bool) -> None:
        self._index = index
        self._requires_grad = requires_grad

    def __call__(self, tensor: Tensor, values: Tensor | None, gradient: Tensor | None) -> None:  # type: ignore[override]
        if values is not None:
            tensor.detach().copy_(values)
        if tensor.is_leaf:
            tensor.requires_grad_(self._requires_grad)
        if gradient is not None:
            tensor.grad = gradient.clone()

    def observe(self, _: Tensor, values: Tensor | None, gradient: Tensor | None) -> dict[str, Any]:  # type: ignore[override]
        return observed_argument(self._index, values, gradient)


def observed_argument(index: int, values: Tensor | None, gradient: Tensor | None) -> dict[str, Any]:
    named = {f"input {index + 1}": values, f"{GRADIENT} input {index + 1}": gradient}
    return {name: tensor.detach().clone() for name, tensor in named.items() if tensor is not None}


@dataclass
class Flattened:
    """The values of an `Outcome`: its result, and then what it assigns and passes to calls."""

    forms: list[nested.Form]
    objects: list[Any]
    tensor_labels: list[str]
    number_labels: list[str]

    def observed(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> dict[str, Any]:
        found: dict[str, Any] = {"the structure of the results": tuple(self.forms)}
        labels = [*self.tensor_labels, *self.number_labels]
        for label, value in zip(labels, [*tensors, *numbers], strict=True):
            while label in found:
                label = f"another part of {label.removeprefix('another part of ')} "
            found |= comparable(label, value)
        return found


class Finish(Effect):
    """Builds the result, and makes the assignments and calls that could wait until the end."""

    def __init__(
        self, flattened: Flattened, slots: list[Slot], items: list[tuple[int, bool, Any]], calls: list[Callable]
    ) -> None:
        self._flattened = flattened
        self.slots = slots
        self._items = items
        self._calls = calls
        self._tensors = len(flattened.tensor_labels)
        self._leaves = self._tensors + len(flattened.number_labels)
        self._is_one_leaf = flattened.forms in ([nested.TENSOR], [nested.NUMBER])

    def __call__(self, *values: Any) -> Any:
        if self._is_one_leaf:
            return values[0]
        leaves = iter(values), iter(self._flattened.objects), iter(values[self._tensors :])
        opened: list[Any] = []
        built = iter([nested.rebuild(form, *leaves, opened) for form in self._flattened.forms])
        result = next(built)
        for slot in self.slots:
            slot.set(next(built))
        for container, (_, is_attribute, key) in zip(values[self._leaves :], self._items, strict=True):
            Slot(vars(container) if is_attribute else container, key).set(next(built))
        for call in self._calls:
            call(*next(built))
        return result

    def observe(self, *values: Any) -> dict[str, Any]:
        tensors = [tensor.detach().clone() for tensor in values[: self._tensors]]
        return self._flattened.observed(tensors, values[self._tensors : self._leaves])
