"""Runs a step on private copies of the model, and tells what it wrote."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hogwild.context import active_context
from hogwild.jit.check.comparison import Effect, Experiment, shift
from hogwild.runtime import internals, memory, randomness
from hogwild.runtime.internals import has_values

_LARGE_BYTES = 1 << 22


class ModelCopies:
    """Points models and optimizers at private copies for a while. Other workers notice nothing."""

    def __init__(
        self,
        models: Mapping[str, nn.Module],
        leaves: Sequence[Tensor] = (),
        written: Collection[str] = (),
        optimizers: Sequence[Optimizer] = (),
    ) -> None:
        """Build it while `.grad` holds the batch's gradient: of a sparse table only the rows in that are copied.

        `leaves` are other tensors whose `.grad` the step adds to. `written` names the buffers that it changes.
        """
        self._named = {
            f"`{name}`{whose}": tensor
            for whose, model in models.items()
            for name, tensor in [*model.named_parameters(), *model.named_buffers()]
            if has_values(tensor)
        }
        self._optimizers = optimizers
        self._leaves = [*leaves, *self._named.values()]
        self._tables = [
            table
            for model in models.values()
            for module in model.modules()
            for table in internals.tensor_tables(module)
        ]
        self._rows = {
            tensor: internals.sparse_parts(tensor.grad)[0][0].unique()
            for tensor in self._named.values()
            if tensor.is_leaf and tensor.grad is not None and tensor.grad.is_sparse
        }
        changing = {model.get_buffer(name) for model in models.values() for name in written}
        # Taken once, since other workers go on writing.
        self._start = {
            tensor: self._part(tensor, tensor).clone()
            for tensor in self._named.values()
            if tensor.requires_grad or tensor.nbytes < _LARGE_BYTES or tensor in changing
        }
        self._states = [
            {parameter: self._copy_of(parameter, state) for parameter, state in optimizer.state.items()}
            for optimizer in optimizers
        ]
        self._random = randomness.get_state()
        self._context = active_context().frozen()

    def run(self, step: Callable[[], object]) -> None:
        """For what it does other than to the model."""
        with self._copies(0), self._context.active():
            step()

    def experiment(self, step: Callable[[], Mapping[str, Tensor]], gradients: bool = True) -> Experiment:
        """`step` may return further results to compare, by name."""

        def run(seed: int) -> Effect:
            with self._copies(seed), self._context.active():
                before = {name: value.clone() for name, value in self._values().items()}
                results = {**step(), **(self._gradients() if gradients else {})}
                return {name: (before.get(name), value.detach()) for name, value in (self._values() | results).items()}

        return run

    def _values(self) -> dict[str, Tensor]:
        names = {tensor: name for name, tensor in self._named.items()}
        values = {name: self._part(tensor, tensor) for tensor, name in names.items() if tensor in self._start}
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                for key, value in state.items():
                    if isinstance(value, Tensor):
                        values[f"the optimizer's `{key}` for {names[parameter]}"] = self._part(parameter, value, key)
        return values

    def _gradients(self) -> dict[str, Tensor]:
        found = {}
        for name, tensor in self._named.items():
            if tensor.is_leaf and tensor.grad is not None:
                gradient = tensor.grad
                found[f"the gradient of {name}"] = gradient.coalesce().values() if gradient.is_sparse else gradient
        return found

    def _part(self, parameter: Tensor, tensor: Tensor, key: str = "") -> Tensor:
        """Of a parameter, or of state that has its rows."""
        if tensor.is_sparse:
            return tensor.to_dense()[self._rows[parameter]]
        by_rows = parameter in self._rows and key != "step" and tensor.shape[:1] == parameter.shape[:1]
        return tensor.detach()[self._rows[parameter]] if by_rows else tensor.detach()

    def _whole(self, parameter: Tensor, like: Tensor, part: Tensor, key: str = "") -> Tensor:
        """The reverse of `_part`, with zeros in the other rows. They take no memory, as they are never written."""
        if not (parameter in self._rows and key != "step" and like.shape[:1] == parameter.shape[:1]):
            return part.clone()
        if like.is_sparse:
            return like.clone()
        if like.is_cpu and like.nbytes >= _LARGE_BYTES:
            whole = like.new_empty(0).set_(memory.untouched_zeros(like.nbytes)).view(like.shape)
        else:
            whole = torch.zeros_like(like)
        return whole.index_copy_(0, self._rows[parameter], part)

    def _copy_of(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        return {
            key: self._part(parameter, value, key).clone() if isinstance(value, Tensor) else value
            for key, value in state.items()
        }

    @contextmanager
    def _copies(self, seed: int) -> Iterator[None]:
        homes = {tensor: tensor.data for tensor in self._start}
        gradients = {tensor: tensor.grad for tensor in self._leaves if tensor.is_leaf}
        optimizers = [(optimizer, optimizer.state, optimizer.param_groups) for optimizer in self._optimizers]
        tables = [dict(table) for table in self._tables]
        outer = randomness.get_state()
        generator = torch.Generator().manual_seed(seed)
        try:
            for tensor in gradients:
                tensor.grad = None
            for tensor, start in self._start.items():
                if seed and tensor.requires_grad:
                    start = start.clone()
                    shift(start, generator)
                tensor.data = self._whole(tensor, homes[tensor], start)
            for (optimizer, real, groups), states in zip(optimizers, self._states, strict=True):
                optimizer.param_groups = [dict(group) for group in groups]
                optimizer.state = defaultdict(dict)
                for parameter, state in states.items():
                    optimizer.state[parameter] = {
                        key: self._whole(parameter, real[parameter][key], value, key)
                        if isinstance(value, Tensor)
                        else value
                        for key, value in state.items()
                    }
            randomness.set_state(self._random)
            self._context.take_logged()
            yield
        finally:
            randomness.set_state(outer)
            for table, entries in zip(self._tables, tables, strict=True):
                table.update(entries)
            for tensor, home in homes.items():
                tensor.data = home
            for tensor, gradient in gradients.items():
                tensor.grad = gradient
            for optimizer, real, groups in optimizers:
                optimizer.state = real
                optimizer.param_groups = groups
