"""What a source of the gradient hands to the update."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Rows = tuple[np.ndarray, np.ndarray]
"""Row numbers, and a gradient for each. A row may come more than once."""


@dataclass(eq=False)
class Gradients:
    """Its memory belongs to the source, which may write over it in its next step."""

    loss: float | None
    parameters: Sequence[Tensor] | None = None
    """Those with a dense gradient. None if all gradients are in `.grad`, as after `backward`."""
    dense: Sequence[Tensor] = ()
    """Contiguous."""
    tables: Sequence[Tensor] = ()
    rows: Sequence[Rows] = ()
    is_fixed: bool = False
    """Whether the source returns this very object at each step, with `dense` in the same memory."""

    def copies(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with a gradient of its own, laid out as autograd would leave it."""
        found = [
            (parameter, gradient.clone() if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient))
            for parameter, gradient in zip(self.parameters or (), self.dense, strict=True)
        ]
        for table, (ids, values) in zip(self.tables, self.rows, strict=True):
            parts = torch.tensor(ids, device="cpu")[None], torch.tensor(values, device="cpu")
            found.append((table, torch.sparse_coo_tensor(*parts, table.shape, check_invariants=False, device="cpu")))
        return found

    def store(self, all_parameters: Iterable[Tensor]) -> None:
        """Leave copies in `.grad`, for an optimizer that takes its own step."""
        if self.parameters is None:
            return
        for parameter in all_parameters:
            parameter.grad = None
        for parameter, gradient in self.copies():
            parameter.grad = gradient
