"""A model's weights on their way to a file, and back."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn


def load_weights(model: nn.Module, weights: object, path: Path) -> None:
    """Checks first: `load_state_dict` would change the matching half of a model before it raises."""
    model.load_state_dict(refuse_other_model(model, weights, path))


def refuse_other_model(model: nn.Module, weights: object, path: Path) -> dict:
    def outline(state: dict) -> dict[str, str]:
        return {
            key: f"{tuple(each.shape)} {each.dtype}" if isinstance(each, Tensor) else "set"
            for key, each in state.items()
        }

    if not isinstance(weights, dict):
        raise ValueError(f"{path} holds a {type(weights).__name__}, not a state_dict.")
    ours, theirs = outline(model.state_dict()), outline(weights)
    for key in [*ours, *theirs]:
        if ours.get(key) != theirs.get(key):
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
        return {key: plain(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value
