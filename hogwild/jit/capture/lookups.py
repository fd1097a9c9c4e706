"""Sparse tables in a recording. The rows that a batch names get the gradient, so none has the size of a table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hogwild.jit.capture.graph import Call, Variable
from hogwild.jit.capture.recorder import Recorder, Unwatched
from hogwild.runtime import internals

_LOOKUPS = "rows_of_lookups"


@dataclass
class Lookup:
    """One use of a table, whose gradient has arrived."""

    padding: int
    """-1 if there is none."""
    mode: str | None
    """How a bag joins its rows. None for single rows."""
    outputs: list[Tensor | Variable]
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
        self._inputs = {id(tensor): index for index, tensor in enumerate(inputs)}
        self.ragged: set[int] = set()
        """The inputs that a bag takes as they come, at any length."""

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
            outputs: list[Tensor | Variable] = [gradient.reshape(-1, table.shape[1]).contiguous()]
            outputs.append(ids.reshape(-1).long().contiguous())
            self._add(table, Lookup(padding, None, outputs))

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
            self._recorder.causes.abort("a sparse EmbeddingBag with offsets has learned weights for its ids")
        ragged = [ids] if weights is None else [ids, weights]
        stand_ins = [Variable(self._inputs[id(part)]) if id(part) in self._inputs else part for part in ragged]
        self.ragged.update(part.index for part in stand_ins if isinstance(part, Variable))
        settings = (mode == "mean", options["include_last_offset"], None if padding < 0 else padding)

        def compute() -> Tensor:
            recorder = self._recorder
            with Unwatched():
                given = [recorder.sandbox.current(part) for part in (offsets, *ragged)]
                vectors = _bag_vectors(settings, recorder.sandbox.current(table, given[1]), *given)
                recorder.sandbox.adopt(vectors)
                parts = [vectors, table, offsets, *stand_ins]
                operands = [part if isinstance(part, Variable) else recorder.view_of(part) for part in parts]
                writes = {recorder.view_of(vectors).buffer}
            recorder.graph.steps.append(Call(_fill_bags, (settings, *operands), writes=writes, can_fail=True))
            return vectors

        def take(gradient: Tensor) -> None:
            outputs = [gradient.contiguous(), stand_ins[0], offsets, *stand_ins[1:]]
            self._add(table, Lookup(padding, mode, outputs))

        return _Divert.apply(table, compute, take), ragged

    def _add(self, table: Tensor, lookup: Lookup) -> None:
        """An empty sparse tensor in `.grad` carries the lookups, so that `zero_grad` drops them."""
        with Unwatched():
            if table.grad is None:
                indices = torch.empty(1, 0, dtype=torch.int64, device="cpu")
                values = table.new_empty(0, *table.shape[1:])
                table.grad = torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)
                vars(table.grad)[_LOOKUPS] = []
                self._recorder.sandbox.adopt(table.grad)
            earlier = vars(table.grad).get(_LOOKUPS)
        if earlier is None:
            self._recorder.causes.abort("a sparse gradient is added to one that is dense, or from an earlier call")
        earlier.append(lookup)

    def _is_diverted(self, table: Tensor, sparse: bool, is_unusual: bool) -> bool:
        if not (sparse and table.requires_grad and torch.is_grad_enabled()):
            return False
        if is_unusual:
            self._recorder.causes.abort("a sparse table has max_norm, scale_grad_by_freq or mode='max'")
        if not table.is_leaf or table.dtype not in (torch.float32, torch.float64):
            self._recorder.causes.abort("a sparse table is computed in the step, or is neither float32 nor float64")
        if any(internals.tensor_hooks(table)):
            self._recorder.causes.abort("a sparse table has a hook")
        return True


def lookups_in(gradient: Tensor) -> list[Lookup] | None:
    """None for a dense gradient. Single rows come in one lookup, so that their gradients are computed side by side."""
    found = vars(gradient).get(_LOOKUPS)
    if found is not None:
        groups: dict[object, list[Lookup]] = {}
        for lookup in found:
            groups.setdefault(id(lookup) if lookup.mode else (lookup.padding,), []).append(lookup)
        found[:] = [group[0] if len(group) == 1 else _concatenated(group) for group in groups.values()]
    return found


def _concatenated(lookups: Sequence[Lookup]) -> Lookup:
    columns: Any = zip(*(lookup.outputs for lookup in lookups), strict=True)
    return replace(lookups[0], outputs=[torch.cat(column) for column in columns])


def _fill_bags(settings: tuple, vectors: Tensor, *operands: Tensor) -> None:
    vectors.copy_(_bag_vectors(settings, *operands))


def _bag_vectors(settings: tuple, table: Tensor, offsets: Tensor, ids: Tensor, weights: Tensor | None = None) -> Tensor:
    is_mean, has_last_offset, padding = settings
    return torch.embedding_bag(
        table.detach(), ids, offsets, False, int(is_mean), False, weights, has_last_offset, padding
    )[0]
