"""Writes new gradients into the tensors of the last replay, if nothing but `.grad` still holds those."""

import operator
import sys

from torch import Tensor

from hogwild.jit.replay.copying import copier
from hogwild.jit.update.gradients import Gradients
from hogwild.runtime import dispatch

_GRADIENT = operator.attrgetter("grad")


class ReusableCopies:
    def __init__(self, gradients: Gradients) -> None:
        self._parameters = list(gradients.parameters or ())
        self._sources = gradients.dense
        self._copies: list[Tensor] = list(map(_GRADIENT, self._parameters))
        self._held = list(map(Tensor.untyped_storage, self._copies))
        self._storages = list(map(dispatch.storage_id, self._copies))
        self._copy = copier(self._copies, self._sources)
        self._state = self._current_state()

    @classmethod
    def of(cls, gradients: Gradients) -> "ReusableCopies | None":
        """Right after they were stored."""
        parameters = gradients.parameters or ()
        is_usual = all(weight.is_contiguous() for weight in parameters)
        return cls(gradients) if parameters and is_usual and not gradients.tables else None

    def refill(self) -> bool:
        """False if they must be left to whoever holds them."""
        is_same = all(map(operator.is_, map(_GRADIENT, self._parameters), self._copies))
        if not is_same or self._current_state() != self._state:
            return False
        self._copy()
        return True

    def _current_state(self) -> tuple:
        """Holders in Python, holders in C++, and views."""
        addresses = list(map(Tensor.data_ptr, self._copies))
        references = list(map(sys.getrefcount, self._copies)) + list(map(sys.getrefcount, self._held))
        return (
            addresses,
            references,
            list(map(dispatch.tensor_holders, self._copies)),
            list(map(dispatch.storage_holders, self._storages)),
        )
