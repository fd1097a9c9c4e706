"""The kernels of one real step, to be run again on other weights without any of the user's code."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from hogwild.runtime import dispatch, nested, randomness
from hogwild.runtime.dispatch import key_of
from hogwild.runtime.internals import has_values

_LARGEST_COPY = 1 << 24
Memory = UntypedStorage | Tensor
"""A tensor stands for its own memory if that is no single storage, as with a sparse one."""


class _View(NamedTuple):
    """How a kernel saw some memory."""

    key: int
    dtype: torch.dtype
    layout: tuple | None
    is_conjugate: bool

    def on(self, memory: Memory) -> Tensor:
        if isinstance(memory, Tensor):
            return memory
        assert self.layout is not None
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device).set_(memory, *self.layout)
        return tensor.conj() if self.is_conjugate else tensor


@dataclass
class _Call:
    kernel: Any
    args: Any
    kwargs: Any
    results: list[int | None]
    """The key of each result that is new."""
    grad_enabled: bool
    """Some kernels compute what their backward pass needs only if it is."""
    draws: tuple[torch.Generator, Tensor] | None
    keys: set[int]
    """Of its arguments."""


class Tape(dispatch.DispatchMode):
    """What Python has decided stays as it was: branches, numbers taken from tensors, and Boolean masks."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.is_paused = False
        self.writes: Counter[int] = Counter()
        """How often each memory from before the step was written, by its key."""
        self.reads: set[int] = set()
        """The keys of what a kernel has read without writing it."""
        self.python_reads: set[int] = set()
        """The keys of what Python has taken a value from, as with `.item()`."""
        self._inputs = {key_of(tensor): _memory_of(tensor) for tensor in inputs if has_values(tensor)}
        self._constants: dict[int, Memory] = {}
        self._before_writes: dict[int, Memory] = {}
        self._computed: dict[int, object] = {}
        self._calls: list[_Call] = []
        self._marks = 0

    def mark(self, tensor: Tensor) -> int:
        """Its value at this point becomes a result of each replay. Returns its index among those."""
        self._calls.append(_Call(None, (self._view(tensor),), {}, [], False, None, {key_of(tensor)}))
        self._marks += 1
        return self._marks - 1

    @contextmanager
    def around_step(self) -> Iterator[None]:
        """Code under `torch.compile` runs eagerly meanwhile, or its kernels would not be seen."""
        may_compile = "torch._dynamo" in sys.modules
        with torch.compiler.set_stance("force_eager") if may_compile else nullcontext(), self:
            yield

    def before_update(self, optimizers: object) -> None:
        self.is_paused = True

    def after_update(self) -> None:
        self.is_paused = False

    def __torch_dispatch__(self, kernel: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or not dispatch.is_plain_kernel(kernel):
            return kernel(*args, **kwargs)
        schema = dispatch.schema_of(kernel)
        if schema.is_view and has_values(args[0]):
            return kernel(*args, **kwargs)
        tensors = nested.instances([args, kwargs], Tensor)
        written = dispatch.written_arguments(kernel, args, kwargs)
        keys = set(map(key_of, tensors))
        if not (written or any(map(self._varies, keys))) or not all(map(self._note_write, written)):
            return kernel(*args, **kwargs)
        seen_args = nested.substitute(args, Tensor, self._view)
        seen_kwargs = nested.substitute(kwargs, Tensor, self._view)
        draws = _generator_of([*args, *kwargs.values()], tensors) if schema.is_seeded else None
        result = kernel(*args, **kwargs)
        results = [
            self._note_result(tensor, keys, schema.is_shaped_by_values) for tensor in nested.instances(result, Tensor)
        ]
        reads = self.reads if results else self.python_reads
        reads |= keys.difference(map(key_of, written))
        if written or any(results):
            self._calls.append(_Call(kernel, seen_args, seen_kwargs, results, torch.is_grad_enabled(), draws, keys))
        return result

    def replay(self, inputs: Mapping[int, UntypedStorage], computed: list[Tensor] | None = None) -> list[Tensor]:
        """The marked values. It writes into `inputs`, which stand in by key, and into nothing else that exists.

        What kernels compute directly from the `inputs` is added to `computed`.
        """
        memories: dict[int, Memory] = {**self._constants, **self._inputs, **inputs}
        for key in self.writes.keys() - inputs.keys():
            memories[key] = self._before_writes.get(key, memories.get(key)).clone()  # type: ignore[union-attr]
        last_uses = {key: call for call in self._calls for key in call.keys}
        stand_ins = {storage._cdata for storage in inputs.values()}
        marked = []
        with dispatch.kernels_only():
            for call in self._calls:
                args, kwargs = nested.substitute(
                    (call.args, call.kwargs), _View, lambda view: view.on(memories[view.key])
                )
                if call.kernel is None:
                    marked.append(args[0].detach().clone())
                else:
                    results = nested.instances(_run(call, args, kwargs), Tensor)
                    pairs = zip(call.results, results, strict=True)
                    memories.update((key, _memory_of(tensor)) for key, tensor in pairs if key)
                    if computed is not None and not call.keys.isdisjoint(inputs):
                        computed += [tensor.to_dense().clone() for tensor in results if key_of(tensor) not in stand_ins]
                for key in call.keys:
                    if last_uses[key] is call:
                        del memories[key]
        return marked

    def _varies(self, key: int) -> bool:
        return key in self._computed or key in self._inputs or key in self._before_writes

    def _note_write(self, tensor: Tensor) -> bool:
        """False if its memory is too large to copy. The write is then left out of a replay."""
        key = key_of(tensor)
        if key in self._computed:
            return True
        if not self._varies(key):
            memory = _memory_of(tensor)
            if isinstance(memory, UntypedStorage) and memory.nbytes() > _LARGEST_COPY:
                return False
            self._constants[key] = memory
            self._before_writes[key] = memory.clone()
        self.writes[key] += 1
        return True

    def _note_result(self, tensor: Tensor, argument_keys: set[int], is_sized_by_values: bool) -> int | None:
        key = key_of(tensor)
        decides_sizes = tensor.dtype == torch.bool or (is_sized_by_values and not tensor.is_floating_point())
        if key in argument_keys or key in self._constants or self._varies(key) or decides_sizes:
            return None
        # A weak reference lets the values go, and keeps any other storage from getting this key.
        self._computed[key] = StorageWeakRef(tensor.untyped_storage()) if has_values(tensor) else tensor
        return key

    def _view(self, tensor: Tensor) -> _View:
        key = key_of(tensor)
        if not self._varies(key):
            self._constants[key] = _memory_of(tensor)
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride()) if has_values(tensor) else None
        return _View(key, tensor.dtype, layout, tensor.is_conj())


def viewed_like(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    """What a tensor would hold if it lay in this storage."""
    empty = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _memory_of(tensor: Tensor) -> Memory:
    return tensor.untyped_storage() if has_values(tensor) else tensor


def _generator_of(arguments: list[Any], tensors: list[Tensor]) -> tuple[torch.Generator, Tensor]:
    given = [argument for argument in arguments if isinstance(argument, torch.Generator)]
    generator = given[0] if given else randomness.generator_on(tensors[0].device)
    return generator, generator.get_state()


def _run(call: _Call, args: tuple, kwargs: dict[str, Any]) -> Any:
    with torch.set_grad_enabled(call.grad_enabled):
        if call.draws is None:
            return call.kernel(*args, **kwargs)
        generator, recorded = call.draws
        current = generator.get_state()
        generator.set_state(recorded)
        try:
            return call.kernel(*args, **kwargs)
        finally:
            generator.set_state(current)
