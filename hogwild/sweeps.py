"""The settings of a sweep's members: what they may hold, and how they are shown."""

import math
from collections.abc import Iterable, Mapping, Sized

import numpy as np

Settings = dict[str, object]
MOST_MEMBERS = 20_000
_MOST_VALUES = 1000
_DEEPEST = 8
_LONGEST_SHOWN = 40


def settings_in(members: object) -> list[Settings]:
    """Copies of them, with Python's numbers in place of NumPy's. There are none if `members` is only a count."""
    if isinstance(members, Mapping):
        raise TypeError(
            "`members` must be a list with a dict of settings for each member, not one dict. "
            "For all combinations of some values, pass sklearn.model_selection.ParameterGrid(...)."
        )
    if isinstance(members, str | np.ndarray) or not (isinstance(members, Iterable) and isinstance(members, Sized)):
        return []
    if not 1 <= len(members) <= MOST_MEMBERS:
        raise ValueError(f"`members` must have from 1 to {MOST_MEMBERS:,} entries, not {len(members):,}.")
    found = []
    for index, given in enumerate(members):
        if not isinstance(given, Mapping):
            raise TypeError(f"`members[{index}]` must be a dict of settings, as in {{'lr': 0.1}}, not {given!r:.80}.")
        found.append(_Copier().settings(given, f"members[{index}]", 0))
    return found


class _Copier:
    def __init__(self) -> None:
        self._values = 0

    def settings(self, given: Mapping, name: str, depth: int) -> Settings:
        for key in given:
            if not isinstance(key, str):
                raise TypeError(f"the names in `{name}` must be text, not {key!r:.80}.")
        return {str(key): self._value(value, f"{name}[{key!r}]", depth + 1) for key, value in given.items()}

    def _value(self, value: object, name: str, depth: int) -> object:
        self._values += 1
        if depth > _DEEPEST or self._values > _MOST_VALUES:
            raise ValueError(
                f"a member may have {_MOST_VALUES:,} values, {_DEEPEST} levels deep. `{name:.80}` is past that."
            )
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, Mapping):
            return self.settings(value, name, depth)
        if isinstance(value, list | tuple):
            parts = [self._value(part, name, depth + 1) for part in value]
            return parts if isinstance(value, list) else tuple(parts)
        if type(value) not in (type(None), bool, int, float, str):
            raise TypeError(
                f"`{name}` is {value!r:.80}, but a setting is a number, a text, None, or a list or dict of those. "
                "Give it a name, and look that up in your function."
            )
        if isinstance(value, float) and math.isnan(value):
            raise ValueError(f"`{name}` is NaN. For a setting that is left out, use None.")
        return value


def shown(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_SHOWN else text[: _LONGEST_SHOWN - 3] + "..."
