"""Sparse tables in a recording. The rows that a batch names get the gradient, so none has the size of a table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hogwild.speedups.graph.graph import Leaf
from hogwild.speedups.graph.recorder import Recorder


@dataclass
class Lookup:
    """One use of a table, whose gradient has arrived."""

    table: Tensor
    padding: int
    """-1 if there is none."""
    mode: str | None
    """How a bag joins its rows. None for single rows."""
    outputs: list[Tensor | Leaf]
    """The gradient and the ids. A bag has its offsets too, and its weights if there are any."""


class _Divert(torch.autograd.Function):
    """Passes its gradient to a function, and none to the table."""

    @staticmethod
    def forward(context: Any, table: Tensor, compute: Callable[[], Tensor], take: Callable[[Tensor], None]) -> Tensor:
        context.take = take
        return compute()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:  # type: ignore[override]
        context.take(gradient)
        return None, None, None


class Lookups:
    def __init__(self, recorder: Recorder, inputs: Sequence[Tensor]) -> None:
        self._recorder = recorder
        self._places = {id(tensor): place for place, tensor in enumerate(inputs)}
        self.found: list[Lookup] = []

    def embedding(
        self,
        ids: Tensor,
        table: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        if not self._is_diverted(table, sparse, max_norm is not None or scale_grad_by_freq):
            return functional.embedding(ids, table, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        padding = -1 if padding_idx is None else padding_idx % len(table)

        def take(gradient: Tensor) -> None:
            outputs: list[Tensor | Leaf] = [gradient.reshape(-1, table.shape[1]).contiguous()]
            outputs.append(ids.reshape(-1).long().contiguous())
            self.found.append(Lookup(table, padding, None, outputs))

        return _Divert.apply(table, lambda: functional.embedding(ids, table), take)

    def embedding_bag(
        self, ids: Tensor, table: Tensor, offsets: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, list[Tensor]]:
        """The bags' vectors, and those of the batch's tensors whose length they do not depend on."""
        mode = options["mode"]
        weights = options["per_sample_weights"]
        is_unusual = options["max_norm"] is not None or options["scale_grad_by_freq"] or mode == "max"
        if not self._is_diverted(table, options["sparse"], is_unusual):
            return functional.embedding_bag(ids, table, offsets, **options), []
        padding_idx = options["padding_idx"]
        padding = -1 if padding_idx is None else padding_idx % len(table)
        if offsets is None:
            counted = (ids != padding).unsqueeze(2)
            scales = counted if weights is None else counted * weights.unsqueeze(2)
            total = (self.embedding(ids, table, padding_idx, sparse=True) * scales).sum(1)
            return total / counted.sum(1).clamp(min=1) if mode == "mean" else total, []
        if weights is not None and weights.requires_grad:
            self._recorder.refuse("a sparse EmbeddingBag with offsets has learned weights for its ids")
        ragged = [ids] if weights is None else [ids, weights]
        stand_ins = [Leaf(self._places[id(part)]) if id(part) in self._places else part for part in ragged]
        settings = (mode == "mean", options["include_last_offset"], None if padding < 0 else padding)

        def compute() -> Tensor:
            views = [
                own if isinstance(own, Leaf) else self._recorder.view_of(own) for own in [table, offsets, *stand_ins]
            ]
            return self._recorder.call(bag_vectors, (settings, table, offsets, *ragged), (settings, *views))

        def take(gradient: Tensor) -> None:
            outputs = [gradient.contiguous(), stand_ins[0], offsets, *stand_ins[1:]]
            self.found.append(Lookup(table, padding, mode, outputs))

        return _Divert.apply(table, compute, take), ragged

    def joined(self) -> list[Lookup]:
        """With the single rows of each table in one, so that their gradients are computed side by side."""
        groups: dict[object, list[Lookup]] = {}
        for place, lookup in enumerate(self.found):
            groups.setdefault(place if lookup.mode else (id(lookup.table), lookup.padding), []).append(lookup)
        return [group[0] if len(group) == 1 else _concatenated(group) for group in groups.values()]

    def _is_diverted(self, table: Tensor, sparse: bool, is_unusual: bool) -> bool:
        if not (sparse and table.requires_grad and torch.is_grad_enabled()):
            return False
        if is_unusual:
            self._recorder.refuse("a sparse table has max_norm, scale_grad_by_freq or mode='max'")
        if not table.is_leaf or table.dtype not in (torch.float32, torch.float64):
            self._recorder.refuse("a sparse table is computed in the step, or is neither float32 nor float64")
        return True


def _concatenated(lookups: Sequence[Lookup]) -> Lookup:
    columns = zip(*(lookup.outputs for lookup in lookups), strict=True)
    return replace(lookups[0], outputs=[torch.cat(column) for column in columns])


def bag_vectors(settings: tuple, table: Tensor, offsets: Tensor, ids: Tensor, weights: Tensor | None = None) -> Tensor:
    is_mean, has_last_offset, padding = settings
    return torch.embedding_bag(
        table.detach(), ids, offsets, False, int(is_mean), False, weights, has_last_offset, padding
    )[0]
