"""A model's weights on their way to a file, and back."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from hogwild.ensemble import Ensemble

_EXTRA_STATE = "_extra_state"


def load_weights(model: nn.Module, weights: object, path: Path) -> None:
    """Checks first: `load_state_dict` would change the matching half of a model before it raises."""
    load_extra_state(model, weights)
    checked = refuse_other_model(model, weights, path)
    if not isinstance(model, Ensemble):
        model.load_state_dict(checked, strict=False)
        return
    # Torch would go through all the weights for each member.
    for member, member_weights in zip(model, by_member(checked, len(model)), strict=True):
        member.load_state_dict(member_weights, strict=False)


def by_member(weights: dict, count: int) -> list[dict]:
    """From an ensemble's `state_dict` to that of each member."""
    parts: list[dict] = [OrderedDict() for _ in range(count)]
    for part in parts:
        vars(part)["_metadata"] = OrderedDict()
    for name, value in weights.items():
        _, member, key = name.split(".", 2)
        parts[int(member)][key] = value
    for name, versions in getattr(weights, "_metadata", {}).items():
        if name.startswith("members."):
            member, _, key = name.removeprefix("members.").partition(".")
            vars(parts[int(member)])["_metadata"][key] = versions
    return parts


def load_extra_state(model: nn.Module, weights: object) -> None:
    """It comes first, since it may give a table its size, as a vocabulary does."""
    for prefix, module in model.named_modules():
        key = f"{prefix}.{_EXTRA_STATE}".removeprefix(".")
        has_extra_state = type(module).set_extra_state is not nn.Module.set_extra_state
        if has_extra_state and isinstance(weights, dict) and key in weights:
            module.set_extra_state(weights[key])


def refuse_other_model(model: nn.Module, weights: object, path: Path) -> dict:
    def outline(state: dict) -> dict[str, str]:
        return {
            key: f"{tuple(value.shape)} {value.dtype}" if isinstance(value, Tensor) else "set"
            for key, value in state.items()
        }

    if not isinstance(weights, dict):
        raise ValueError(f"{path} holds a {type(weights).__name__}, not a state_dict.")
    ours = outline(model.state_dict())
    theirs = outline(weights)
    for key in [*ours, *theirs]:
        has_gained_extra_state = key.endswith(_EXTRA_STATE) and key not in theirs
        if ours.get(key) != theirs.get(key) and not has_gained_extra_state:
            raise ValueError(
                f"{path} is for another model: `{key}` is {theirs.get(key, 'absent')} there and "
                f"{ours.get(key, 'absent')} here. Build the model as it was when the file was written."
            )
    return weights


def weights_of(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    weights = OrderedDict(plain(state))
    vars(weights)["_metadata"] = OrderedDict(getattr(state, "_metadata", {}))
    return weights


def plain(value: Any) -> Any:
    """On the CPU, and without the NumPy numbers that `weights_only` refuses. CPU tensors are not copied."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if type(value) in (list, tuple) and not set(map(type, value)) <= {int}:  # as Python's long random state is
        return type(value)(map(plain, value))
    return value
