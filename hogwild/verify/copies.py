"""Runs a step on private copies of the model, and tells what it wrote."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hogwild.context import active_context
from hogwild.jit.check.comparison import Effect, Experiment, shift
from hogwild.runtime import internals, memory, randomness
from hogwild.runtime.internals import has_values

_LARGE_BYTES = 1 << 22


class ModelCopies:
    """Points models at private copies for a while. Other workers notice nothing."""

    def __init__(
        self, models: Mapping[str, nn.Module], leaves: Sequence[Tensor] = (), written: Collection[str] = ()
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
            tensor: self._part(tensor).clone()
            for tensor in self._named.values()
            if tensor.requires_grad or tensor.nbytes < _LARGE_BYTES or tensor in changing
        }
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
        return {name: self._part(tensor) for name, tensor in self._named.items() if tensor in self._start}

    def _gradients(self) -> dict[str, Tensor]:
        found = {}
        for name, tensor in self._named.items():
            if tensor.is_leaf and tensor.grad is not None:
                gradient = tensor.grad
                found[f"the gradient of {name}"] = gradient.coalesce().values() if gradient.is_sparse else gradient
        return found

    def _part(self, tensor: Tensor) -> Tensor:
        return tensor.detach()[self._rows[tensor]] if tensor in self._rows else tensor.detach()

    def _whole(self, like: Tensor, part: Tensor) -> Tensor:
        """The reverse of `_part`, with zeros in the other rows. They take no memory, as they are never written."""
        if like not in self._rows:
            return part.clone()
        if like.is_cpu and like.nbytes >= _LARGE_BYTES:
            whole = like.new_empty(0).set_(memory.untouched_zeros(like.nbytes)).view(like.shape)
        else:
            whole = torch.zeros_like(like)
        return whole.index_copy_(0, self._rows[like], part)

    @contextmanager
    def _copies(self, seed: int) -> Iterator[None]:
        homes = {tensor: tensor.data for tensor in self._start}
        gradients = {tensor: tensor.grad for tensor in self._leaves if tensor.is_leaf}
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
                tensor.data = self._whole(tensor, start)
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
