"""Watches what user code does to a model besides writing into its tensors."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.runtime import internals

_PLAIN_TYPES = (bool, int, float, str, type(None))
_EXTRA_STATE = "_extra_state"
_MISSING = object()


class Bindings:
    """An assignment such as `weight.data = ...` points a name at private memory, which nobody else sees."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = set(self._saved_names())
        self._bound: list[tuple[dict, str, Tensor, int, Tensor, str]] = []
        for prefix, module in model.named_modules():
            for table in internals.tensor_tables(module):
                for key, tensor in table.items():
                    if tensor is not None and tensor.layout == torch.strided and internals.is_persistent(module, key):
                        name = f"{prefix}.{key}".lstrip(".")
                        self._bound.append((table, key, tensor, tensor.data_ptr(), tensor.data, name))

    def keep_shared(self, sole_writer: bool) -> None:
        """Write rebound values back to shared memory."""
        for table, key, tensor, address, home, name in self._bound:
            current = table.get(key)
            if current is tensor and tensor.data_ptr() == address:
                continue
            fits = current is not None and current.shape == home.shape and current.dtype == home.dtype
            # A parameter written back whole would undo the other workers' updates since it was read.
            if not fits or (isinstance(tensor, nn.Parameter) and not (sole_writer and current is tensor)):
                raise RuntimeError(
                    f"`{name}` was given new memory, so it is no longer shared. Change it in place, as in "
                    f"`with torch.no_grad(): {key}.copy_(...)`, and keep its shape and type."
                )
            home.copy_(current.detach())  # type: ignore[union-attr]
            table[key], tensor.data = tensor, home

    def reset(self) -> None:
        """Point every name at shared memory again, dropping what it was given."""
        for table, key, tensor, _, home, _ in self._bound:
            table[key], tensor.data = tensor, home

    def refuse_new_tensors(self) -> None:
        if new := [name for name in self._saved_names() if name not in self._names]:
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


class Attributes:
    """State outside the shared weights, such as a step counter or a carried hidden state."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial = {name: (value, _writes(value)) for name, value in self._current().items()}

    def changed(self) -> dict[str, Any]:
        changes = {}
        for name, value in self._current().items():
            initial, writes = self._initial.get(name, (_MISSING, 0))
            if isinstance(value, Tensor):
                if value is not initial or _writes(value) != writes:
                    changes[name] = value.detach().to("cpu", copy=True)
            elif type(value) is not type(initial) or value != initial:
                changes[name] = value
        for prefix, module in self._model.named_modules():
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                changes[f"{prefix}.{_EXTRA_STATE}"] = module.get_extra_state()
        return changes

    def restore(self, changes: dict[str, Any], device: torch.device) -> None:
        set_attributes(self._model, changes, device)
        for name in changes:  # they count as changed, even where the model arrived with these values
            self._initial.pop(name, None)

    def _current(self) -> dict[str, Any]:
        values = {}
        for prefix, module in self._model.named_modules():
            buffers = internals.tensor_tables(module)[1]
            unsaved = {key: buffer for key, buffer in buffers.items() if not internals.is_persistent(module, key)}
            for key, value in {**vars(module), **unsaved}.items():
                if key != "training" and (type(value) in _PLAIN_TYPES or type(value) is Tensor):
                    values[f"{prefix}.{key}"] = value
        return values


class Fingerprint:
    """Notices any change to a model but that of the values inside its tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [table for module in model.modules() for table in internals.module_tables(module)]
        self._values = self._current_values()  # held, so that no new object can take an old one's identity
        self._tensors = [each for each in self._values if isinstance(each, Tensor) and each.layout == torch.strided]
        self._places = self._current_places()

    def matches(self) -> bool:
        values = self._current_values()
        same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return same and self._places == self._current_places()

    def _current_values(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))

    def _current_places(self) -> list[tuple]:
        return [(each.data_ptr(), each.requires_grad, each.numel()) for each in self._tensors]


def refuse_unshareable(model: nn.Module, device: torch.device) -> None:
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"`{name}` belongs to a lazy layer that has not run yet. Call the model on one batch first."
            )
        if tensor.device.type not in ("cpu", device.type):
            cure = "Move the model to the CPU" + (", or train with device='cuda'." if tensor.is_cuda else ".")
            raise ValueError(f"`{name}` is on {tensor.device}, where it cannot be shared for work on {device}. {cure}")


def set_attributes(model: nn.Module, changes: dict[str, Any], device: torch.device) -> None:
    modules = dict(model.named_modules())
    for name, value in changes.items():
        prefix, _, key = name.rpartition(".")
        if (module := modules.get(prefix)) is None:
            continue
        old = getattr(module, key, None)
        if key == _EXTRA_STATE:
            module.set_extra_state(value)
        elif not isinstance(value, Tensor):
            setattr(module, key, value)
        else:
            setattr(module, key, value.to(old.device if isinstance(old, Tensor) else device, copy=True))


def _writes(value: Any) -> int:
    return internals.write_count(value) if isinstance(value, Tensor) else 0
