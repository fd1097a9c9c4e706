"""What a model's attributes held before training, so that a checkpoint can leave out all that is still the same.

A dict of settings in which a step changes one entry may hold a key or the data in another.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from hogwild.jit.check.snapshot import Snapshot, is_same
from hogwild.model.encoding import Encoded, Unchanged, is_kept, parts_in, with_parts
from hogwild.runtime.serialization import reachable

_DEEPEST = 50


class Original:
    def __init__(self, value: Any, skip: Callable[[Any], bool], known: dict[int, "Original"], depth: int = 0) -> None:
        """`skip` is true of what is never saved. `known` has those that are built already, by their value's id."""
        known[id(value)] = self
        self._value = value
        self._entries: dict[Any, Any] | None = None
        self._contents: Snapshot | None = None
        self._is_saved = False
        entries = None if skip(value) or depth == _DEEPEST else _entries_of(value)
        if entries is None:
            self._contents = Snapshot(reachable.walk({"": value}, skip=skip))
            return
        self._entries = dict(entries)
        for key, item in entries.items():
            if type(item) not in reachable.PLAIN_TYPES:
                self._entries[key] = known.get(id(item)) or Original(item, skip, known, depth + 1)

    def marked(self, encoded: Encoded, value: Any) -> Encoded:
        """The same encoding of the present value, with a mark on each part that has not changed."""
        entries = _entries_of(value) if type(value) is type(self._value) else None
        parts = parts_in(encoded)
        if entries is None or self._entries is None or len(parts) != len(entries):
            return encoded
        marked = []
        for (_, part), (key, item) in zip(parts, entries.items(), strict=True):
            original = self._entries.get(key, _ABSENT)
            if not isinstance(part, int | float) and _matches(original, item, set()):
                marked.append(Unchanged(part))
            else:
                marked.append(original.marked(part, item) if isinstance(original, Original) else part)
        return with_parts(encoded, marked)

    def note_saved(self, encoded: Encoded) -> None:
        """A resumed model arrives with these changes, and the next checkpoint must have them too."""
        self._is_saved = True
        for key, part in parts_in(encoded) if self._entries else ():
            assert self._entries is not None
            if not is_kept(part) and type(key) in reachable.PLAIN_TYPES | {tuple}:
                original = self._entries.get(key)
                if isinstance(original, Original):
                    original.note_saved(part)
                else:
                    self._entries.pop(key, None)

    def matches(self, value: Any, seen: set[int]) -> bool:
        if value is not self._value or self._is_saved or isinstance(value, Iterator):
            return False
        if id(value) in seen:
            return True
        seen.add(id(value))
        if self._entries is None:
            return self._contents is not None and self._contents.changed() is None
        entries = _entries_of(value) or {}
        if entries.keys() != self._entries.keys():
            return False
        return all(_matches(self._entries[key], item, seen) for key, item in entries.items())


_ABSENT = object()


def _matches(original: object, value: object, seen: set[int]) -> bool:
    return original.matches(value, seen) if isinstance(original, Original) else is_same(original, value)


def _entries_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if type(value) is list or isinstance(value, tuple):
        return dict(enumerate(value))
    has_only_attributes = hasattr(value, "__dict__") and not isinstance(value, Tensor | list | set | type)
    return vars(value) if has_only_attributes else None
