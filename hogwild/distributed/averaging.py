"""Brings the nodes' models together while their workers go on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from hogwild.distributed.buffers import BufferMerger
from hogwild.distributed.cluster import Nodes
from hogwild.distributed.moves import combined
from hogwild.distributed.tables import SparseAverager
from hogwild.distributed.touched import TouchedRows
from hogwild.model.bindings import Combining
from hogwild.model.sharing import named_buffers_and_attributes

_BUCKET = 1 << 22


def _common(nodes: Nodes, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that all nodes have alike."""
    outline = {name: (tensor.shape, tensor.dtype) for name, tensor in named.items() if tensor.layout == torch.strided}
    outlines = nodes.gather(outline)
    return {
        name: named[name]
        for name in sorted(outline)
        if all(node_outline.get(name) == outline[name] for node_outline in outlines)
    }


def _tensors(nodes: Nodes, model: nn.Module) -> list[Tensor]:
    return list(_common(nodes, dict(model.named_parameters()) | named_buffers_and_attributes(model)).values())


def copy_from(nodes: Nodes, source: int, model: nn.Module) -> None:
    for tensor in _tensors(nodes, model) if nodes.count > 1 else ():
        nodes.broadcast(tensor, source)


def copy_from_leader(nodes: Nodes, model: nn.Module) -> None:
    if nodes.count == 1:
        return
    outlines = nodes.gather([(name, parameter.shape, parameter.dtype) for name, parameter in model.named_parameters()])
    if any(outline != outlines[0] for outline in outlines):
        raise ValueError("every node must build the same model, but their parameters differ in name, shape or type.")
    copy_from(nodes, 0, model)


class Merger(Protocol):
    def merge(self, resting: bool) -> None:
        """Every node must call it. While all workers are `resting`, it leaves the nodes with identical weights."""

    def note_rules(self, rules: Mapping[str, Combining]) -> None:
        """For buffers, by their names."""
        return


class Gatherer(Merger):
    """Each model is trained on one node, and copied to the others."""

    def __init__(self, nodes: Nodes, members: Sequence[nn.Module], owners: Sequence[int]) -> None:
        self._nodes = nodes
        self._members = [(owner, _tensors(nodes, member)) for owner, member in zip(owners, members, strict=True)]

    def merge(self, resting: bool) -> None:
        for owner, tensors in self._members:
            for tensor in tensors:
                self._nodes.broadcast(tensor, owner)


@dataclass
class _Block:
    """Some rows of a tensor."""

    live: Tensor
    anchor: Tensor
    has_momentum: bool
    momentum: Tensor | None = None


def _blocks_of(tensor: Tensor) -> list[_Block]:
    """In blocks of rows and without momentum, the anchor is the only whole copy of a large table."""
    live = torch.atleast_1d(torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data)
    if not live.numel():
        return []
    has_momentum = live.numel() <= _BUCKET and tensor.requires_grad
    parts = live.split(max(1, _BUCKET * len(live) // live.numel()))
    return [_Block(part, part.clone(), has_momentum) for part in parts]


class Averager(Merger):
    """Shared mode. The anchor is the last model that all nodes agreed on; each reports its way from there."""

    def __init__(self, nodes: Nodes, model: nn.Module, touched: TouchedRows | None = None) -> None:
        self._nodes = nodes
        flags = touched.flags if touched else {}
        self._tables = SparseAverager(nodes, flags) if flags else None
        named = _common(nodes, dict(model.named_parameters()))
        parameters = {
            name: tensor for name, tensor in named.items() if tensor.is_floating_point() or tensor.is_complex()
        }
        whole_numbers = {name: tensor for name, tensor in named.items() if name not in parameters}
        self._buffers = BufferMerger(nodes, _common(nodes, named_buffers_and_attributes(model)) | whole_numbers)
        self._buckets: list[list[_Block]] = [[]]
        self._frozen: list[_Block] = []
        """They cost no traffic until some node has changed them."""
        for tensor in parameters.values():
            if not tensor.requires_grad:
                self._frozen += _blocks_of(tensor)
            elif tensor not in flags:
                self._add(_blocks_of(tensor))

    def note_rules(self, rules: Mapping[str, Combining]) -> None:
        self._buffers.rules |= rules

    def _add(self, blocks: list[_Block]) -> None:
        for block in blocks:
            size = sum(entry.live.numel() for entry in self._buckets[-1])
            if size and size + block.live.numel() > _BUCKET:
                self._buckets.append([])
            self._buckets[-1].append(block)

    def _add_changed_frozen_blocks(self) -> None:
        changes = torch.tensor(
            [not torch.equal(block.live, block.anchor) for block in self._frozen], dtype=torch.int64, device="cpu"
        )
        self._nodes.add(changes)
        self._add([block for block, change in zip(self._frozen, changes, strict=True) if change])
        self._frozen = [block for block, change in zip(self._frozen, changes, strict=True) if not change]

    def merge(self, resting: bool) -> None:
        if self._tables:
            self._tables.merge(resting)
        if self._frozen:
            self._add_changed_frozen_blocks()
        for bucket in filter(None, self._buckets):
            # nan_to_num: an infinite entry, as in a mask, has not moved.
            moves = [(block.live - block.anchor).nan_to_num_(0.0).reshape(len(block.live), -1) for block in bucket]
            pieces = [piece for move in moves for piece in (move.flatten(), move.square().sum(1))]
            message = torch.cat(pieces).cpu()
            self._nodes.add(message)
            sums = iter(message.to(moves[0].device).split([len(piece) for piece in pieces]))
            for block, move in zip(bucket, moves, strict=True):
                total = next(sums).view_as(move)
                squares = next(sums)
                merged = self._merged_move(block, total, squares, resting).view(block.live.shape)
                block.anchor += merged
                if resting:
                    block.live.copy_(block.anchor)
                    continue
                # A correction, not a copy, keeps the updates that landed during the exchange.
                correction = merged - move.view(block.live.shape)
                if correction.any():
                    block.live += correction
        self._buffers.merge(resting)

    def _merged_move(self, block: _Block, total: Tensor, squares: Tensor, resting: bool) -> Tensor:
        # A model at rest is saved or returned, so it gets no push that training has not checked.
        merged = combined(total, squares, self._nodes.count, None if resting else block.momentum)
        if block.has_momentum:
            block.momentum = merged
        return merged
