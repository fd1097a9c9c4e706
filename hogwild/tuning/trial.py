"""Runs the eager step and a faster one on private copies of the same state, and compares what they do."""

import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hogwild.context import active_context
from hogwild.model.fingerprint import has_values
from hogwild.runtime import internals, memory, randomness
from hogwild.tuning.chooser import Refusal

Effect = dict[str, tuple[Tensor | None, Tensor]]
"""What a step wrote, by name: the value before, if there was one, and after."""
Experiment = Callable[[int], Effect]
"""Takes one step on fresh copies. Its argument, unless 0, seeds a shift of the weights in their last digits."""
_TOLERANCE = 1e-3
_ATTEMPTS = 3
_LARGE_BYTES = 1 << 22


def compare(eager: Experiment, fast: Experiment) -> None:
    """Raises Refusal unless the two agree up to rounding.

    Rounding alone can flip a ReLU, and it is all there is to a gradient that should be 0. So a difference counts
    only if it stays when the weights shift in their last digits, and is larger than what that shift does.
    """
    references: list[Effect] = []
    for attempt in range(_ATTEMPTS):
        references.append(eager(attempt))
        if not (difference := _first_difference(references, fast(attempt))):
            return
    raise Refusal(str(difference))


def _first_difference(references: list[Effect], found: Effect) -> str | None:
    expected = references[-1]
    if odd := sorted(expected.keys() ^ found.keys()):
        return f"only one of it and the eager step gives {odd[0]}"
    for name, (before, right) in expected.items():
        got = found[name][1]
        if got.shape == right.shape and got.dtype == right.dtype and torch.equal(got, right):
            continue
        if got.shape != right.shape or got.dtype != right.dtype or not (got.is_floating_point() or got.is_complex()):
            return f"{name} differs from the eager step's"
        eps, change = torch.finfo(right.dtype).eps, _distance(right, before)
        others = [each[name][1] for each in references[:-1] if name in each and each[name][1].shape == right.shape]
        noise = min((_distance(right, other) for other in others), default=0.0)
        allowed = max(_TOLERANCE, 4 * eps) * change + eps * _distance(right, None) + 4 * noise
        if not (error := _distance(got, right)) <= allowed:
            share = (
                f" by {error / change:.1%} of its change" if before is not None else f" by {error / (change or 1):.1%}"
            )
            return f"{name} differs from the eager step's{share if change else ''}"
    return None


def _distance(first: Tensor, second: Tensor | None) -> float:
    """Entries that are the same infinity, as in a mask, count for nothing."""
    apart = first.nan_to_num(0, 0, 0) if second is None else (first - second).where(first != second, 0)
    return torch.linalg.vector_norm(apart, dtype=torch.promote_types(apart.dtype, torch.float64)).item()


def shift(tensor: Tensor, generator: torch.Generator) -> None:
    """Change the last digits of each value."""
    if tensor.is_floating_point():
        factor = 1 + (torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu") - 0.5) * (
            4 * torch.finfo(tensor.dtype).eps
        )
        tensor.mul_(factor.to(tensor))


class Sandbox:
    """Points a model and its optimizers at private copies for a while. Other workers notice nothing."""

    def __init__(
        self, models: Mapping[str, nn.Module], optimizers: Sequence[Optimizer] = (), leaves: Sequence[Tensor] = ()
    ) -> None:
        """Build it while `.grad` holds the batch's gradient: of a sparse table only the rows in that are copied.

        `leaves` are other tensors whose `.grad` the step adds to.
        """
        self._named = {
            f"`{name}`{whose}": tensor
            for whose, model in models.items()
            for name, tensor in [*model.named_parameters(), *model.named_buffers()]
            if has_values(tensor)
        }
        self._optimizers, self._leaves = optimizers, [*leaves, *self._named.values()]
        self._tables = [
            table for model in models.values() for each in model.modules() for table in internals.tensor_tables(each)
        ]
        self._rows = {
            tensor: internals.sparse_parts(tensor.grad)[0][0].unique()
            for tensor in self._named.values()
            if tensor.is_leaf and tensor.grad is not None and tensor.grad.is_sparse
        }
        # Taken once, since other workers go on writing.
        self._start = {
            tensor: self._part(tensor, tensor).clone()
            for tensor in self._named.values()
            if tensor.requires_grad or tensor.nbytes < _LARGE_BYTES
        }
        self._states = [
            {parameter: self._copy_of(parameter, state) for parameter, state in each.state.items()}
            for each in optimizers
        ]
        self._random, self._context = randomness.get_state(), active_context().frozen()

    def experiment(self, step: Callable[[], Mapping[str, Tensor]], gradients: bool = True) -> Experiment:
        """`step` may return further results to compare, by name."""

        def run(seed: int) -> Effect:
            with self._copies(seed), self._context.active():
                before = {name: each.clone() for name, each in self._values().items()}
                results = {**step(), **(self._gradients() if gradients else {})}
                return {name: (before.get(name), each.detach()) for name, each in (self._values() | results).items()}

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
            if tensor.is_leaf and (gradient := tensor.grad) is not None:
                found[f"the gradient of {name}"] = gradient.coalesce().values() if gradient.is_sparse else gradient
        return found

    def _part(self, parameter: Tensor, tensor: Tensor, key: str = "") -> Tensor:
        """Of a parameter, or of state that has its rows."""
        by_rows = parameter in self._rows and key != "step" and tensor.shape[:1] == parameter.shape[:1]
        return tensor.detach()[self._rows[parameter]] if by_rows else tensor.detach()

    def _whole(self, parameter: Tensor, like: Tensor, part: Tensor, key: str = "") -> Tensor:
        """The reverse of `_part`, with zeros in the other rows. They take no memory, as they are never written."""
        if not (parameter in self._rows and key != "step" and like.shape[:1] == parameter.shape[:1]):
            return part.clone()
        if like.is_cpu and like.nbytes >= _LARGE_BYTES:
            pages = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_NOHUGEPAGE"):
                pages.madvise(mmap.MADV_NOHUGEPAGE)
            whole = like.new_empty(0).set_(memory.storage_in(pages, 0, like.nbytes)).view(like.shape)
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
        optimizers = [(each, each.state, each.param_groups) for each in self._optimizers]
        tables, outer = [dict(table) for table in self._tables], randomness.get_state()
        generator = torch.Generator().manual_seed(seed)
        try:
            for tensor in gradients:
                tensor.grad = None
            for tensor, start in self._start.items():
                if seed and tensor.requires_grad:
                    shift(start := start.clone(), generator)
                tensor.data = self._whole(tensor, homes[tensor], start)
            for (optimizer, real, groups), states in zip(optimizers, self._states, strict=True):
                optimizer.param_groups, optimizer.state = [dict(group) for group in groups], defaultdict(dict)
                for parameter, state in states.items():
                    optimizer.state[parameter] = {
                        key: self._whole(parameter, real[parameter][key], value, key)
                        if isinstance(value, Tensor)
                        else value
                        for key, value in state.items()
                    }
            randomness.set_state(self._random)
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
                optimizer.state, optimizer.param_groups = real, groups
