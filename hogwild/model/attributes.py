"""What training changes in a model besides its weights."""

from typing import Any

import torch
from torch import Tensor, nn

from hogwild.runtime import internals

_PLAIN_TYPES = (bool, int, float, str, type(None))
_EXTRA_STATE = "_extra_state"
_MISSING = object()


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

    def load_changes(self, changes: dict[str, Any], device: torch.device) -> None:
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
