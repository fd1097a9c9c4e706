"""Keeps a model's parameters and buffers in shared memory when user code assigns to them."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hogwild.runtime import internals

_FIRST_STEPS = 5
"""They are slow, so the other workers may take hundreds meanwhile. A rule is known after the second."""
_LARGEST_NOTED = 1 << 20


class Combining(Enum):
    """How the writes of several workers to one entry of a buffer come together."""

    SUM = "sum"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    REPLACE = "replace"


@dataclass
class _Binding:
    table: dict
    key: str
    tensor: Tensor
    address: int
    home: Tensor
    name: str
    start: Tensor | None = None
    """Of a count, while a step has a private copy of it: the value that this was made from."""
    seen: Tensor | None = None
    """Until its rule is known: the shared value before the step."""
    erased: Tensor | int = 0
    """What other workers added during those steps, and their assignments wrote over."""


class _Scratch(NamedTuple):
    tensor: Tensor
    shared: Tensor
    private: Tensor
    start: Tensor
    """The values when the turn began. Only what differs goes back, so that other workers' entries stay."""


class Bindings:
    """An assignment such as `weight.data = ...` points a name at private memory, which nobody else sees."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = set(self._saved_names())
        self._bound: list[_Binding] = []
        self._counts: list[_Binding] = []
        self._scratch: list[_Scratch] = []
        self._first_steps_left = _FIRST_STEPS
        self.assigned: set[str] = set()
        """The buffers that a step has assigned to."""
        self.rules: dict[str, Combining] = {}
        self.rebound_parameter: str | None = None
        for prefix, module in model.named_modules():
            for table in internals.tensor_tables(module):
                for key, tensor in table.items():
                    if tensor is not None and tensor.layout == torch.strided and internals.is_persistent(module, key):
                        name = f"{prefix}.{key}".lstrip(".")
                        self._bound.append(_Binding(table, key, tensor, tensor.data_ptr(), tensor.data, name))

    def make_private(self, tensor: Tensor) -> None:
        """From the next turn on. Other workers would overwrite it between this one's forward and backward pass."""
        private = tensor.detach().clone()
        self._scratch.append(_Scratch(tensor, tensor.data, private, private.clone()))

    def begin_turn(self) -> None:
        for tensor, shared, private, start in self._scratch:
            start.copy_(private.copy_(shared))
            self._point(tensor, private)

    def end_turn(self) -> None:
        for tensor, shared, private, start in self._scratch:
            is_changed = private != start
            shared[is_changed] = private[is_changed]
            self._point(tensor, shared)

    def _point(self, tensor: Tensor, memory: Tensor) -> None:
        tensor.data = memory
        for binding in self._bound:
            if binding.tensor is tensor:
                binding.home = memory
                binding.address = memory.data_ptr()

    def before_step(self, sole_writer: bool) -> None:
        """`count = count + 1` would erase what others add meanwhile. On a copy, the step's own part can be told."""
        if self._first_steps_left and not sole_writer:
            self._first_steps_left -= 1
            for binding in self._bound:
                is_number = not isinstance(binding.tensor, nn.Parameter) and binding.home.dtype != torch.bool
                is_noted = is_number and self._first_steps_left and binding.home.nbytes <= _LARGEST_NOTED
                binding.seen = binding.home.clone() if is_noted else None
        for binding in self._counts:
            if binding.start is None:
                binding.start = binding.home.clone()
                binding.table[binding.key] = binding.start.clone()

    def keep_shared(self, sole_writer: bool) -> None:
        """Write rebound values back to shared memory."""
        for binding in self._bound:
            current = binding.table.get(binding.key)
            tensor = binding.tensor
            if current is tensor and tensor.data_ptr() == binding.address:
                continue
            is_parameter = isinstance(tensor, nn.Parameter)
            fits = current is not None and current.shape == binding.home.shape and current.dtype == binding.home.dtype
            # A parameter written back whole would undo the other workers' updates since it was read.
            if current is None or not fits or (is_parameter and not (sole_writer and current is tensor)):
                raise RuntimeError(
                    f"`{binding.name}` was given new memory, so it is no longer shared. Change it in place, as in "
                    f"`with torch.no_grad(): {binding.key}.copy_(...)`, and keep its shape and type. "
                    "If it gets its size on first use, run the model on one batch before training."
                )
            if is_parameter:
                self.rebound_parameter = binding.name
            else:
                self.assigned.add(binding.name)
            self._write_back(binding, current.detach())
            binding.table[binding.key] = tensor
            tensor.data = binding.home

    def reset(self) -> None:
        """Point every name at shared memory again, dropping what it was given."""
        for binding in self._bound:
            binding.table[binding.key] = binding.tensor
            binding.tensor.data = binding.home
            binding.start = None

    def _write_back(self, binding: _Binding, value: Tensor) -> None:
        rule = self.rules.get(binding.name)
        if binding.start is not None:
            binding.home.add_(value - binding.start)
            binding.start = None
        elif rule is Combining.MAXIMUM:
            binding.home.clamp_(min=value)
        elif rule is Combining.MINIMUM:
            binding.home.clamp_(max=value)
        else:
            if binding.seen is not None:
                binding.erased = binding.erased + (binding.home - binding.seen)
            binding.home.copy_(value)
            if rule is Combining.SUM:
                binding.home.add_(binding.erased)
                self._counts.append(binding)

    def refuse_new_tensors(self) -> None:
        new = [name for name in self._saved_names() if name not in self._names]
        if new:
            raise RuntimeError(
                f"`{new[0]}` was created during training, so only one worker has it. "
                "Create it in __init__, or run the model once before training."
            )

    def _saved_names(self) -> list[str]:
        return [
            f"{prefix}.{key}".lstrip(".")
            for prefix, module in self._model.named_modules()
            for table in internals.tensor_tables(module)
            for key, tensor in table.items()
            if tensor is not None and internals.is_persistent(module, key)
        ]
