"""Tells a value that steps add up, such as a count or an average, from one that they only stash or cache.

With several workers each would add up its own share. A value adds up if a step computes it from its old self.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hogwild.data.batches import leaves
from hogwild.model.fingerprint import checksum, has_values
from hogwild.model.outside import Variable, is_workers_own
from hogwild.runtime import memory

_LONGEST = 1000
_DEEPEST = 6
_OVERWRITING = ("copy_", "__setitem__", "fill_", "zero_", "index_copy_", "scatter_", "index_put_")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class _Followed:
    """A number that knows which variable it was computed from."""

    source: list[Variable]
    """Emptied when the watch ends, so that one that was kept somewhere gives plain numbers again."""


class _FollowedInt(_Followed, int):
    pass


class _FollowedFloat(_Followed, float):
    pass


def _follow(number: int | float, source: list[Variable]) -> _Followed:
    followed = _FollowedInt(number) if isinstance(number, int) else _FollowedFloat(number)
    followed.source = source
    return followed


def _plain(value: Any) -> Any:
    if isinstance(value, _FollowedInt):
        return int(value)
    return float(value) if isinstance(value, _FollowedFloat) else value


def _following(method: str) -> Callable:
    def compute(self: _Followed, other: Any, *rest: Any) -> Any:
        own = _plain(self)
        result = getattr(float(own) if isinstance(other, float) else own, method)(_plain(other), *rest)
        return _follow(result, self.source) if self.source and isinstance(result, int | float) else result

    return compute


for _method in (f"__{side}{operation}__" for operation in _ARITHMETIC for side in ("", "r")):
    setattr(_Followed, _method, _following(_method))


class _TensorFlow(TorchFunctionMode):
    """Notes which watched tensors each result comes from. It does not follow what autograd does, as a hidden state."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._watched = {_memory_of(tensor): tensor for tensor in tensors}
        self._computed: dict[int, tuple[Tensor, set[int]]] = {}

    def is_computed_from(self, new: Tensor, old: Tensor) -> bool:
        return _memory_of(old) in self._computed.get(_memory_of(new), (new, set()))[1]

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        writes = name in _OVERWRITING or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        inputs = list(filter(has_values, leaves([args[1:] if name in _OVERWRITING else args, kwargs or {}])))
        targets = list(filter(has_values, leaves(args[:1] if writes else result)))
        for target in targets:
            is_view = not writes and any(_memory_of(target) == _memory_of(tensor) for tensor in inputs)
            if not is_view and target.grad_fn is None and name != "requires_grad_":
                self._note(target, inputs)
        return result

    def _note(self, target: Tensor, inputs: list[Tensor]) -> None:
        sources: set[int] = set()
        for address in map(_memory_of, inputs):
            if address in self._watched:
                sources.add(address)
            if address in self._computed:
                sources |= self._computed[address][1]
        if sources:
            self._computed[_memory_of(target)] = target, sources  # held, so that no other tensor takes its address


@contextmanager
def watching(variables: Iterable[Variable], found: list[Variable]) -> Iterator[None]:
    """Adds to `found` the numbers and tensors, in these variables or inside them, that the block adds up."""
    watched = [leaf for variable in variables for leaf in _leaves(variable, 0)]
    before = [leaf.get() for leaf in watched]
    sums = {id(old): checksum(old) for old in before if isinstance(old, np.ndarray)}
    sources = [[leaf] for leaf in watched]
    for leaf, old, source in zip(watched, before, sources, strict=True):
        if type(old) in (int, float):
            leaf.set(_follow(old, source))
    flow = _TensorFlow(filter(has_values, before))
    try:
        with ExitStack() as stack:
            if any(map(has_values, before)):
                stack.enter_context(flow)
            yield
    finally:
        for leaf, old, source in zip(watched, before, sources, strict=True):
            new = leaf.get()
            if isinstance(new, _Followed):
                leaf.set(_plain(new))
                adds_up = new.source is source and new != old
            elif has_values(old) and has_values(new):
                is_shared = new is old and memory.is_shared(old.untyped_storage())
                adds_up = not is_shared and flow.is_computed_from(new, old)
            elif isinstance(old, np.ndarray):
                adds_up = new is old and checksum(old) != sums[id(old)] and old.dtype.kind in "iu"
            else:
                adds_up = isinstance(old, dict) and _numbers_its_keys(old)
            if adds_up:
                found.append(leaf)
        for source in sources:
            source.clear()


def _numbers_its_keys(mapping: dict) -> bool:
    """As a vocabulary does. Each worker would give the same word another number."""
    last = list(islice(reversed(mapping.items()), 3))
    first_number = len(mapping) - 1
    return any(
        len(last) == 3
        and all(
            type(number) is int and number == first_number + start - back and key != number
            for back, (key, number) in enumerate(last)
        )
        for start in (0, 1)
    )


def _leaves(variable: Variable, depth: int) -> Iterator[Variable]:
    value = variable.get()
    if type(value) in (int, float) or isinstance(value, Tensor | np.ndarray | dict):
        yield variable
    if depth == _DEEPEST or is_workers_own(value) or callable(value) or isinstance(value, Tensor | nn.Module):
        return
    holder = value if isinstance(value, dict | list) else getattr(value, "__dict__", {})
    for key in islice(holder if isinstance(holder, dict) else range(len(holder)), _LONGEST):
        yield from _leaves(Variable(holder, key, f"{variable.name}.{key}"), depth + 1)


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
