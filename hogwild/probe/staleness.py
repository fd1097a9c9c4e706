"""Measures on one real step what it would lose if its gradient were some updates old."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from hogwild.jit.update.shared import SharedOptimizer
from hogwild.probe import retention
from hogwild.probe.tape import Tape, viewed_like
from hogwild.runtime import memory
from hogwild.runtime.dispatch import key_of
from hogwild.runtime.internals import has_values
from hogwild.worker.step import UpdateObserver

_LARGE_TABLE_BYTES = 1 << 22
_LARGEST_UPDATE_BY_HAND = 1 << 28
_TABLE_WEIGHT = 2
_ADAPTIVE_TABLE_WEIGHT = 1 / 3
"""The harm to a sparse table lies in its few frequent rows. Plain SGD lets them diverge while the sum over all rows
still looks harmless. An adaptive optimizer shortens their steps by itself."""


@dataclass
class _Gradient:
    parameter: Tensor
    mark: int
    rows: Tensor | None
    """Only for a sparse one."""
    weight: float = 1.0
    """Of its harm."""

    def part_of(self, weights: Tensor) -> Tensor:
        """A copy."""
        return weights.detach().clone() if self.rows is None else weights.detach().index_select(0, self.rows)


@dataclass
class _Update:
    """One parameter, while its optimizer steps."""

    gradient: _Gradient
    values: Tensor
    before: Tensor
    shared: Tensor | None
    """Its own memory, while it is pointed at a private copy."""


class TapedStep(UpdateObserver):
    """Run a step inside `tape`, with this as its observer."""

    def __init__(self, parameters: Sequence[Tensor], is_alone: bool, tries_optimizers: bool) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad and has_values(parameter)]
        self._is_alone = is_alone
        self._tries_optimizers = tries_optimizers
        self._gradients: list[_Gradient] = []
        self._updates: list[_Update] = []
        self._optimizer_tape: Tape | None = None
        self._optimizer_name = ""
        self._is_by_hand = False
        self.tape = Tape(self._parameters)
        self.gain = 0.0
        """By how much its update lowers the loss of its batch, to first order."""
        self.needs_one_writer: str | None = None

    def before_update(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizer_name = type(optimizers[0]).__name__
        if self.tape.is_paused:
            self.needs_one_writer = f"{self._optimizer_name} computes the loss several times for one update"
            return
        self.tape.is_paused = True
        owners = {
            parameter: optimizer
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        updated = [parameter for parameter in self._parameters if parameter in owners and parameter.grad is not None]
        if any(self.tape.writes[key_of(parameter)] > 1 for parameter in updated):
            self.needs_one_writer = "a step moves the weights away and back, which would disturb other workers"
        self._updates = [self._begin(parameter, owners[parameter]) for parameter in updated]
        foreign = [optimizer for optimizer in optimizers if not is_library_optimizer(optimizer)]
        if self._tries_optimizers and foreign and all(update.gradient.rows is None for update in self._updates):
            self._optimizer_name = type(foreign[0]).__name__
            self._optimizer_tape = Tape(updated).__enter__()

    def after_update(self) -> None:
        optimizer_tape = self._optimizer_tape
        self._optimizer_tape = None
        if optimizer_tape:
            optimizer_tape.__exit__(None, None, None)
            if not retention.keeps_others_updates(
                optimizer_tape, [update.gradient.parameter for update in self._updates]
            ):
                self.needs_one_writer = f"{self._optimizer_name} would erase the updates of other workers"
        for update in self._updates:
            parameter = update.gradient.parameter
            change = _difference(update.gradient.part_of(parameter), update.before)
            if update.shared is not None:
                parameter.data = update.shared.add_(change)
            self.gain += abs(_dot(update.values, change))
        self._updates = []
        self.tape.is_paused = False

    def end(self) -> bool:
        """Call it after the step. False if that has changed no weight, so that there is nothing to measure."""
        if self._gradients:
            return True
        written = [parameter for parameter in self._parameters if self.tape.writes[key_of(parameter)]]
        if not written and any(parameter.grad is not None for parameter in self._parameters):
            self.needs_one_writer = "a step keeps its gradient for a later step"
        if sum(parameter.nbytes for parameter in written) > _LARGEST_UPDATE_BY_HAND:
            raise MemoryError("the step changes large weights without an optimizer")
        self._is_by_hand = True
        self._gradients = [_Gradient(parameter, self.tape.mark(parameter), None) for parameter in written]
        return bool(written)

    def weights(self) -> list[Tensor]:
        """A copy of those that the step has updated, as they are now."""
        return [gradient.part_of(gradient.parameter) for gradient in self._gradients]

    def harm(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> tuple[float, float]:
        """The change of the gradient along the move from `old` to `new`: of all weights, and of the dense ones."""
        storages = {key_of(gradient.parameter): _stand_in(gradient) for gradient in self._gradients}
        old_gradients = self._gradients_at(old, storages)
        new_gradients = self._gradients_at(new, storages)
        if self._is_by_hand:
            self.gain = sum(_dot(update, update) for update in old_gradients)
        moves = list(map(_difference, new, old))
        changes = [after - before for before, after in zip(old_gradients, new_gradients, strict=True)]
        if any(move.any() for move in moves) and not any(change.any() for change in changes):
            raise ArithmeticError("no torch operation leads from the weights to their gradient")
        products = [
            gradient.weight * _dot(*pair) for gradient, *pair in zip(self._gradients, changes, moves, strict=True)
        ]
        dense = [product for product, gradient in zip(products, self._gradients, strict=True) if gradient.rows is None]
        return abs(sum(products)), abs(sum(dense))

    def _begin(self, parameter: Tensor, optimizer: Optimizer) -> _Update:
        assert parameter.grad is not None
        mark = self.tape.mark(parameter.grad)
        if parameter.grad.is_sparse and parameter.grad.sparse_dim() == 1:
            summed = parameter.grad.detach().coalesce()
            is_adaptive = isinstance(optimizer, SharedOptimizer | torch.optim.Adagrad | torch.optim.SparseAdam)
            gradient = _Gradient(
                parameter, mark, summed.indices()[0].clone(), _ADAPTIVE_TABLE_WEIGHT if is_adaptive else _TABLE_WEIGHT
            )
            values = summed.values().clone()
        else:
            gradient = _Gradient(parameter, mark, None)
            values = parameter.grad.detach().to_dense().clone()
        self._gradients.append(gradient)
        before = gradient.part_of(parameter)
        if self._is_alone or gradient.rows is not None:
            return _Update(gradient, values, before, None)
        # On a copy, so that the updates which land meanwhile do not count as this one's.
        shared = parameter.data
        parameter.data = before.clone()
        return _Update(gradient, values, before, shared)

    def _gradients_at(self, weights: Sequence[Tensor], storages: dict[int, UntypedStorage]) -> list[Tensor]:
        for gradient, values in zip(self._gradients, weights, strict=True):
            whole = viewed_like(gradient.parameter, storages[key_of(gradient.parameter)])
            if gradient.rows is None:
                whole.copy_(values)
            else:
                whole.index_copy_(0, gradient.rows, values)
        results = self.tape.replay(storages)
        if self._is_by_hand:  # the update stands for the gradient, as it does with plain SGD
            return list(map(_difference, weights, [results[gradient.mark] for gradient in self._gradients]))
        return [
            results[gradient.mark].to_dense() if gradient.rows is None else results[gradient.mark].coalesce().values()
            for gradient in self._gradients
        ]


def is_library_optimizer(optimizer: Optimizer) -> bool:
    """One of torch's or of this package's, which add their update to the weights and keep all state in `state`."""
    return type(optimizer).__module__.startswith("torch.optim.") or isinstance(optimizer, SharedOptimizer)


def _stand_in(gradient: _Gradient) -> UntypedStorage:
    storage = gradient.parameter.untyped_storage()
    if gradient.rows is not None and gradient.parameter.is_cpu and storage.nbytes() >= _LARGE_TABLE_BYTES:
        return memory.untouched_zeros(storage.nbytes())
    return storage.clone()


def _difference(first: Tensor, second: Tensor) -> Tensor:
    """A weight of minus infinity, which forbids a class, has not moved."""
    return (first - second).where(first != second, 0)


def _dot(first: Tensor, second: Tensor) -> float:
    wide = torch.promote_types(first.dtype, torch.float32)
    return torch.vdot(first.flatten().to(wide), second.flatten().to(wide)).real.item()
