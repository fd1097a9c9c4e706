"""Runs kernels so that all they write lands in private copies. The tensors that Python holds stay as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from hogwild.jit.capture.graph import View
from hogwild.jit.check.comparison import shift
from hogwild.jit.refusal import Causes
from hogwild.runtime import dispatch, memory, nested, operations
from hogwild.runtime.internals import has_values

_LARGE_BYTES = 1 << 22
_LOOKUPS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
_LIFT = torch.ops.aten.lift_fresh.default


class Start:
    """The values that several runs of one call begin from, while other processes go on writing."""

    def __init__(self, seed: int = 0, base: "Start | None" = None) -> None:
        """With a `base`, the weights are that one's, shifted in their last digits."""
        self.weights: dict[int, torch.dtype] = base.weights if base else {}
        """By storage."""
        self._base = base
        self._generator = torch.Generator().manual_seed(seed)
        self._storages: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}
        self._tables: dict[int, tuple[Tensor, Tensor, Tensor]] = base._tables if base else {}
        self._live: dict[Callable, Any] = base._live if base else {}

    def live(self, read: Callable[[], Any]) -> Any:
        if read not in self._live:
            self._live[read] = read()
        return self._live[read]

    def storage_for(self, storage: UntypedStorage) -> UntypedStorage:
        """Never write to it."""
        key = storage._cdata
        if key in self._tables:
            return self._tables[key][1].untyped_storage()
        if key not in self._storages:
            self._storages[key] = storage, self._first_values(storage)
        return self._storages[key][1]

    def need_rows(self, table: Tensor, ids: Tensor | None) -> None:
        """Of a large table only the rows that are looked up are copied, unless some kernel needs all."""
        key = dispatch.storage_id(table)
        if key not in self._tables:
            is_whole = table.is_contiguous() and table.nbytes == table.untyped_storage().nbytes() >= _LARGE_BYTES
            is_new = key not in (self._base or self)._storages
            if ids is None or not (is_whole and is_new and key in self.weights):
                return
            copy = View.of(table, 0).on(memory.untouched_zeros(table.nbytes))
            self._tables[key] = table.detach(), copy, torch.zeros(len(table), dtype=torch.bool, device="cpu")
        source, copy, is_copied = self._tables[key]
        rows = (~is_copied).nonzero()[:, 0] if ids is None else ids[~is_copied[ids]].long()
        copy[rows] = source[rows]
        is_copied[rows] = True

    def _first_values(self, storage: UntypedStorage) -> UntypedStorage:
        dtype = self.weights.get(storage._cdata)
        if self._base is None:
            is_changing = memory.is_shared(storage) and (dtype or storage.nbytes() < _LARGE_BYTES)
            return storage.clone() if is_changing else storage
        values = self._base.storage_for(storage)
        if dtype:
            values = values.clone()
            shift(torch.empty(0, dtype=dtype, device="cpu").set_(values), self._generator)
        return values


class Sandbox:
    def __init__(self, start: Start, causes: Causes, is_precise: bool = False) -> None:
        """If it `is_precise`, the kernels compute in float64. That tells how much of a result is rounding."""
        self.start = start
        self.written: dict[int, tuple[UntypedStorage, UntypedStorage, torch.dtype]] = {}
        """By storage: the real one, its private copy, and the type of its values."""
        self.made: dict[int, object] = {}
        """The call's own storages."""
        self.changed_in_place: set[int] = set()
        """Those of the call's own storages."""
        self.generators: list[tuple[torch.Generator, Tensor]] = []
        """Those that kernels were given, with their first states."""
        self.has_drawn = False
        self._causes = causes
        self._is_precise = is_precise
        self._precise: dict[int, Tensor] = {}
        """By storage: the values in float64 that a result was rounded from."""

    def adopt(self, tensor: Tensor) -> None:
        """Its memory is the call's own."""
        self._adopt(tensor, dispatch.key_of(tensor))

    def is_own(self, tensor: Tensor) -> bool:
        return dispatch.key_of(tensor) in self.made

    def current(self, tensor: Tensor, ids: Tensor | None = None) -> Tensor:
        """With the values that it has in the sandbox. With `ids`, only those rows need be right."""
        if not has_values(tensor) or dispatch.storage_id(tensor) in self.made or not tensor.is_cpu:
            return tensor
        storage = tensor.untyped_storage()
        if storage._cdata in self.written:
            return View.of(tensor, 0).on(self.written[storage._cdata][1])
        self.start.need_rows(tensor, ids)
        first = self.start.storage_for(storage)
        return tensor if first is storage else View.of(tensor, 0).on(first)

    def run(self, kernel: Any, args: tuple, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        """`operands` are the tensors among the arguments."""
        if self._causes.is_aborted:  # the user's code has caught that
            self._causes.abort("")
        schema = dispatch.schema_of(kernel)
        written = dispatch.written_arguments(kernel, args, kwargs)
        if kernel is _LIFT:
            self.adopt(args[0])
        if schema.is_view or schema.name == "_unsafe_view":
            if not all(map(self.is_own, written)):
                self._causes.abort(f"the step calls {schema.name}() on a tensor that outlasts it")
            return kernel(*args, **kwargs)
        for tensor in written:
            self._make_private(tensor)
        is_random = operations.is_random(kernel)
        if is_random:
            self.has_drawn = True
            generators = nested.instances((args, kwargs), torch.Generator)
            self.generators += [(generator, generator.get_state()) for generator in generators]
        by_storage: dict[int, Tensor] = {}
        stand_ins: dict[int, Tensor] = {}
        for tensor in operands:
            key = dispatch.key_of(tensor)
            if key not in self.made:
                is_table = schema.name in _LOOKUPS and tensor is args[0]
                stand_in = self.current(tensor, self.current(args[1]) if is_table else None)
                if stand_in is not tensor:
                    stand_ins[id(tensor)] = stand_in
                    key = dispatch.key_of(stand_in)
            by_storage[key] = tensor
        if stand_ins:
            args, kwargs = nested.substitute((args, kwargs), Tensor, lambda tensor: stand_ins.get(id(tensor), tensor))
        returned = dispatch.function_of(kernel)(*args, **kwargs)
        if self._is_precise and not (written or is_random):
            self._make_precise(returned, kernel, args, kwargs)
        for tensor in written if self._precise else ():
            self._precise.pop(dispatch.key_of(tensor), None)
        if type(returned) is Tensor:
            return self._as_seen(returned, by_storage, written)
        return nested.substitute(returned, Tensor, lambda result: self._as_seen(result, by_storage, written))

    def restore_generators(self) -> None:
        for generator, state in reversed(self.generators):
            generator.set_state(state)

    def _adopt(self, tensor: Tensor, key: int) -> None:
        if key not in self.made:
            # A weak reference lets the values go, and keeps any other storage from getting this id.
            self.made[key] = tensor if key == id(tensor) else StorageWeakRef(tensor.untyped_storage())

    def _make_private(self, tensor: Tensor) -> None:
        if self.is_own(tensor):
            self.changed_in_place.add(dispatch.key_of(tensor))
            return
        if not (has_values(tensor) and tensor.is_cpu) or tensor.is_conj():
            self._causes.abort("the step changes a tensor that is sparse, subclassed or not on the CPU")
        storage = tensor.untyped_storage()
        if storage._cdata not in self.written:
            self.start.need_rows(tensor, None)
            self.written[storage._cdata] = storage, self.start.storage_for(storage).clone(), tensor.dtype

    def _as_seen(self, result: Tensor, operands: dict[int, Tensor], written: list[Tensor]) -> Tensor:
        """A result that lies in an operand's memory must lie in the real one."""
        key = dispatch.key_of(result)
        operand = None if key == id(result) else operands.get(key)
        if operand is None:
            self._adopt(result, key)
        if operand is None or key in self.made:
            return result
        view = View.of(result, 0)
        storage = dispatch.storage_id(operand)
        same = [tensor for tensor in written if dispatch.storage_id(tensor) == storage and View.of(tensor, 0) == view]
        return same[0] if same else view.on(operand.untyped_storage())

    def _make_precise(self, returned: Any, kernel: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        operands = nested.instances((args, kwargs), Tensor)
        schema = dispatch.schema_of(kernel)
        if schema.name in _LOOKUPS or schema.only_allocates or not all(map(has_values, operands)):
            return
        wide_args, wide_kwargs = nested.substitute((args, kwargs), (Tensor, torch.dtype), self._widened)
        try:
            precise = nested.leaves(kernel(*wide_args, **wide_kwargs))
        except RuntimeError:  # oneDNN's kernels lack float64
            return
        inputs = set(map(dispatch.storage_id, operands))
        for result, better in zip(nested.leaves(returned), precise, strict=True):
            if has_values(result) and result.dtype == torch.float32 and dispatch.storage_id(result) not in inputs:
                if better is not None and result.shape == better.shape:
                    values = torch.empty(result.untyped_storage().nbytes() // 4, dtype=torch.float64, device="cpu")
                    result.copy_(_like(result, values).copy_(better))
                    self._precise[dispatch.storage_id(result)] = values

    def _widened(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.float64 if value == torch.float32 else value
        if value.dtype != torch.float32:
            return value
        values = self._precise.get(dispatch.storage_id(value))
        return value.double() if values is None else _like(value, values)


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
