"""The model that independent mode returns."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """It has the signature of a member's, by which `torch.export` matches arguments with their shapes."""

        def average(*args: Any, **kwargs: Any) -> Any:
            return self._average(*args, **kwargs)

        if not torch.compiler.is_dynamo_compiling():
            vars(average)["__signature__"] = inspect.signature(self.members[0].forward)
        return vars(self).get("forward", average)

    @forward.setter
    def forward(self, replacement: Callable[..., Any]) -> None:
        vars(self)["forward"] = replacement

    def _average(self, *args: Any, **kwargs: Any) -> Any:
        outputs = [member(*args, **kwargs) for member in self.members]
        return _combine(outputs, lambda tensors: torch.stack(tensors).sum(0) / len(tensors))

    def outputs(self, *args: Any, **kwargs: Any) -> Any:
        """The members' outputs, stacked along a new first dimension."""
        return _combine([member(*args, **kwargs) for member in self.members], torch.stack)


def _combine(outputs: Sequence[Any], join: Callable[[list[Tensor]], Tensor]) -> Any:
    """Of the same type and structure as each output."""
    first = outputs[0]
    if isinstance(first, Tensor):
        return join(list(outputs))
    if dataclasses.is_dataclass(first) and not isinstance(first, type):  # a Hugging Face ModelOutput is one
        names = [field.name for field in dataclasses.fields(first) if field.init]
        if not isinstance(first, Mapping) or set(first) <= set(names):
            return type(first)(
                **{name: _combine([getattr(output, name) for output in outputs], join) for name in names}
            )
    if isinstance(first, Mapping):
        combined = copy.copy(first) if isinstance(first, dict) else {}
        for key in first:
            combined[key] = _combine([output[key] for output in outputs], join)
        return combined
    if isinstance(first, tuple | list):
        parts = [_combine(column, join) for column in zip(*outputs, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    if first is None:
        return None
    raise TypeError(
        f"an Ensemble combines tensors, also in tuples, dicts and dataclasses, but got a {type(first).__name__}."
    )
