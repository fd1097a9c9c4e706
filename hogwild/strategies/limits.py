"""Refuses an ensemble that cannot fit into memory, as soon as its first members show that."""

from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from hogwild.runtime.process.cpus import available_memory
from hogwild.runtime.process.limits import refuse_too_large
from hogwild.sweeps import Settings

_EVIDENCE = 4
"""So many members of one size show which settings do not change it."""


class EnsembleSize:
    def __init__(self, settings: Sequence[Settings]) -> None:
        """One dict for each member."""
        self._settings = settings
        self._free = available_memory()
        self._by_size: dict[int, list[Settings]] = defaultdict(list)
        self._sizes = [0] * len(settings)
        """As far as they are known."""
        self._total = 0

    def add(self, index: int, member: nn.Module) -> None:
        """Call it for each member as it is built."""
        size = sum(tensor.numel() * tensor.element_size() for tensor in [*member.parameters(), *member.buffers()])
        self._note(index, size)
        alike = self._by_size[size]
        alike.append(self._settings[index])
        if len(alike) == _EVIDENCE:
            common = {
                name: value
                for name, value in alike[0].items()
                if all(member_settings.get(name) == value for member_settings in alike)
            }
            for later in range(index + 1, len(self._settings)):
                if all(self._settings[later].get(name) == value for name, value in common.items()):
                    self._note(later, size)
        refuse_too_large(self._total, self._free, f"{len(self._settings):,} `members`")

    def _note(self, index: int, size: int) -> None:
        self._total += size - self._sizes[index]
        self._sizes[index] = size
