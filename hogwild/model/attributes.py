"""What training changes in a model besides its weights: attributes, extra state, and which layers are frozen."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.jit.check.snapshot import Snapshot
from hogwild.model.encoding import Encoded, Encoder, decode
from hogwild.model.originals import Original
from hogwild.runtime import internals
from hogwild.runtime.serialization import reachable

EXTRA_STATE = "_extra_state"
_NEEDS_GRADIENT = ":requires_grad"
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
_SCALARS = (type(None), bool, int, float, str)
Changes = dict[str, Encoded]
"""By names such as `encoder.calls`. An attribute of the model itself is `.calls`."""


class Attributes:
    """Compares a model with what it was when this was built. What has changed once counts as changed from then on."""

    def __init__(self, model: nn.Module, marks_unchanged: bool = False) -> None:
        """With `marks_unchanged`, the parts of a changed attribute that are still the same are marked for a file."""
        self._model = model
        self._parts = parts_of(model)
        self._initial = dict(_attributes(model))
        self._known: dict[int, Any] = {}
        self._contents: dict[str, Snapshot] = {}
        self._changed: set[str] = set()
        self._originals: dict[str, Original] = {}
        for name, value in self._initial.items():
            if type(value) not in _SCALARS and id(value) not in self._parts:
                nodes = list(reachable.walk({name: value}, skip=self._is_foreign))
                self._known.update((id(node.value), node.value) for node in nodes)
                self._contents[name] = Snapshot(nodes)
                if marks_unchanged:
                    self._originals[name] = Original(value, self._is_foreign, {})

    def changed(self) -> dict[str, Any]:
        """The values themselves."""
        current = dict(_attributes(self._model))
        self._changed.update(name for name in current.keys() - self._changed if self._differs(name, current[name]))
        return {name: value for name, value in current.items() if name in self._changed}

    def encode_changes(self) -> Changes:
        encoder = Encoder(self._known, self._parts)
        changes = {}
        for name, value in self.changed().items():
            encoded = encoder.encode(value)
            changes[name] = self._originals[name].marked(encoded, value) if name in self._originals else encoded
        return changes

    def load_changes(self, changes: Changes) -> None:
        set_attributes(self._model, changes)
        self._changed.update(changes)  # even where the model arrived with these values
        for name in changes.keys() & self._originals.keys():
            self._originals[name].note_saved(changes[name])

    def _differs(self, name: str, value: Any) -> bool:
        if name not in self._initial:
            return True
        initial = self._initial[name]
        if type(value) in _SCALARS:
            return value is not initial and (type(value) is not type(initial) or value != initial)
        return value is not initial or (name in self._contents and self._contents[name].changed() is not None)

    def _is_foreign(self, value: object) -> bool:
        return id(value) in self._parts or reachable.is_code(value)


def parts_of(model: nn.Module) -> dict[int, nn.Module | Tensor]:
    """Its layers and the tensors of its `state_dict`, by id."""
    parts: list[nn.Module | Tensor] = [*model.modules(), *model.parameters()]
    for module in model.modules():
        parts += [buffer for key, buffer in module.named_buffers(recurse=False) if internals.is_persistent(module, key)]
    return {id(part): part for part in parts}


def extra_state(model: nn.Module) -> Changes:
    return {
        f"{prefix}.{EXTRA_STATE}": module.get_extra_state()
        for prefix, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def scalar_attributes(model: nn.Module) -> Changes:
    return {name: value for name, value in _attributes(model) if type(value) in _SCALARS}


def learned(changes: Changes) -> Changes:
    """What belongs with a model's weights: not its modes, nor the extra state that its `state_dict` has anyway."""
    left_out = (".training", _NEEDS_GRADIENT, EXTRA_STATE)
    return {name: value for name, value in changes.items() if not name.endswith(left_out)}


def without_extra_state(changes: Changes, saved: Changes) -> Changes:
    """Less the extra state that is the same in `saved`."""
    extra = [name for name in changes if name.endswith(EXTRA_STATE) and name in saved]
    repeated = {name for name in extra if _is_equal(changes[name], saved[name])}
    return {name: value for name, value in changes.items() if name not in repeated}


def _is_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.layout == second.layout == torch.strided and torch.equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_is_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    return (first == second) is True


def set_attributes(model: nn.Module, changes: Changes, overwrite_shared: bool = False) -> None:
    modules = dict(model.named_modules()) if changes else {}
    for name, encoded in changes.items():
        prefix, _, key = name.rpartition(".")
        module = modules.get(prefix)
        if module is None:
            continue
        if key == EXTRA_STATE:
            module.set_extra_state(encoded)
        elif key.endswith(_NEEDS_GRADIENT):
            getattr(module, key.removesuffix(_NEEDS_GRADIENT)).requires_grad_(encoded)
        else:
            old = getattr(module, key, None)
            value = decode(encoded, old, overwrite_shared)
            if value is not old or not hasattr(module, key):
                setattr(module, key, value)


def _attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, module in model.named_modules():
        parameters, buffers = internals.tensor_tables(module)
        for key, value in vars(module).items():
            if key not in _TORCHS_OWN:
                yield f"{prefix}.{key}", value
        for key, layer in module.named_children():
            yield f"{prefix}.{key}", layer
        for key, buffer in buffers.items():
            if not internals.is_persistent(module, key):
                yield f"{prefix}.{key}", buffer
        for key, parameter in parameters.items():
            if parameter is not None:
                yield f"{prefix}.{key}{_NEEDS_GRADIENT}", parameter.requires_grad
