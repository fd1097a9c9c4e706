"""The model that independent mode returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Ensemble(nn.Module):
    """Calling it averages its members' outputs. In its `state_dict`, member 2 is under `members.2.`."""

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        if not self.members:
            raise ValueError("an Ensemble needs at least one member.")

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int | slice) -> nn.Module:
        return Ensemble(self.members[index]) if isinstance(index, slice) else self.members[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.members)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _mean([member(*args, **kwargs) for member in self.members])


def _mean(outputs: Sequence[Any]) -> Any:
    first = outputs[0]
    if isinstance(first, Tensor):
        return torch.stack(list(outputs)).sum(0) / len(outputs)
    if isinstance(first, Mapping):
        return {key: _mean([output[key] for output in outputs]) for key in first}
    if isinstance(first, tuple | list):
        parts = [_mean(column) for column in zip(*outputs, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    if first is None:
        return None
    raise TypeError(f"an Ensemble averages tensors, also in tuples and dicts, but got a {type(first).__name__}.")
