"""Brings the nodes' models together while their workers go on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from hogwild.distributed.cluster import Nodes
from hogwild.distributed.moves import combined
from hogwild.distributed.touched import TouchedRows

_BUCKET = 1 << 22


def _tensors(model: nn.Module) -> list[Tensor]:
    saved = model.state_dict(keep_vars=True).values()
    return list(
        {id(each): each for each in saved if isinstance(each, Tensor) and each.layout == torch.strided}.values()
    )


def copy_from(nodes: Nodes, source: int, model: nn.Module) -> None:
    for tensor in _tensors(model):
        nodes.broadcast(tensor, source)


def copy_from_leader(nodes: Nodes, model: nn.Module) -> None:
    if nodes.count == 1:
        return
    outlines = nodes.gather([(name, each.shape, each.dtype) for name, each in model.named_parameters()])
    if any(outline != outlines[0] for outline in outlines):
        raise ValueError("every node must build the same model, but their parameters differ in name, shape or type.")
    copy_from(nodes, 0, model)


class Merger(Protocol):
    def merge(self, resting: bool) -> None:
        """Every node must call it. While all workers are `resting`, it leaves the nodes with identical weights."""


class Gatherer(Merger):
    """Independent mode: each member is trained on one node, and copied to the others."""

    def __init__(self, nodes: Nodes, members: Sequence[nn.Module], owners: Sequence[int]) -> None:
        self._nodes, self._members = nodes, list(zip(owners, members, strict=True))

    def merge(self, resting: bool) -> None:
        for owner, member in self._members:
            copy_from(self._nodes, owner, member)


@dataclass
class _Block:
    """Some rows of a tensor."""

    live: Tensor
    anchor: Tensor
    is_parameter: bool
    has_momentum: bool
    momentum: Tensor | None = None


class Averager(Merger):
    """Shared mode. The anchor is the last model that all nodes agreed on; each reports its way from there."""

    def __init__(self, nodes: Nodes, model: nn.Module, touched: TouchedRows | None = None) -> None:
        self._nodes, flags = nodes, touched.flags if touched else {}
        self._tables: Merger | None = None
        if flags:
            from hogwild.distributed.tables import SparseAverager  # only now, since it loads Numba

            self._tables = SparseAverager(nodes, flags)
        tensors = [each for each in _tensors(model) if each not in flags]
        self._counters = [each for each in tensors if not (each.is_floating_point() or each.is_complex())]
        self._buckets: list[list[_Block]] = [[]]
        size = 0
        for tensor in tensors:
            is_parameter = isinstance(tensor, nn.Parameter)
            if not (tensor.is_floating_point() or tensor.is_complex()) or (is_parameter and not tensor.requires_grad):
                continue
            live = torch.atleast_1d(torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data)
            # In blocks of rows and without momentum, so that the anchor is the only whole copy of a large table.
            has_momentum = live.numel() <= _BUCKET
            for block in live.split(max(1, _BUCKET * len(live) // live.numel())) if live.numel() else []:
                if size + block.numel() > _BUCKET and size:
                    self._buckets.append([])
                    size = 0
                self._buckets[-1].append(_Block(block, block.clone(), is_parameter, has_momentum))
                size += block.numel()

    def merge(self, resting: bool) -> None:
        if self._tables:
            self._tables.merge(resting)
        for bucket in filter(None, self._buckets):
            # nan_to_num: an infinite entry, as in a mask, has not moved.
            moves = [(block.live - block.anchor).nan_to_num_(0.0).reshape(len(block.live), -1) for block in bucket]
            pieces = [piece for move in moves for piece in (move.flatten(), move.square().sum(1))]
            message = torch.cat(pieces).cpu()
            self._nodes.add(message)
            sums = iter(message.to(moves[0].device).split([len(piece) for piece in pieces]))
            for block, move in zip(bucket, moves, strict=True):
                total, squares = next(sums).view_as(move), next(sums)
                merged = self._merged_move(block, total, squares, resting).view(block.live.shape)
                block.anchor += merged
                if resting:
                    block.live.copy_(block.anchor)
                else:  # a correction, not a copy, keeps the updates that landed during the exchange
                    block.live += merged - move.view(block.live.shape)
        for counter in self._counters if resting else []:
            self._nodes.broadcast(counter, 0)

    def _merged_move(self, block: _Block, total: Tensor, squares: Tensor, resting: bool) -> Tensor:
        if not block.is_parameter:
            return total / self._nodes.count
        # A model at rest is saved or returned, so it gets no push that training has not checked.
        merged = combined(total, squares, self._nodes.count, None if resting else block.momentum)
        if block.has_momentum:
            block.momentum = merged
        return merged
