"""Brings together what the nodes have written into their buffers, so that a count has every node's share."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hogwild.distributed.cluster import Nodes
from hogwild.model.bindings import Combining

Entries = tuple[Tensor, Tensor]
"""Indices into a flattened buffer, and the values there."""


class BufferMerger:
    def __init__(self, nodes: Nodes, buffers: Mapping[str, Tensor]) -> None:
        self._nodes = nodes
        self._live = {name: buffer.detach() for name, buffer in buffers.items()}
        self._anchors = {name: buffer.flatten().cpu().clone() for name, buffer in self._live.items()}
        self.rules: dict[str, Combining] = {}
        """As far as the workers have found them. The other buffers are merged only at rest."""

    def merge(self, resting: bool) -> None:
        names = [name for name in self._live if resting or name in self.rules]
        if not names:
            return
        seen = {name: self._live[name].flatten().cpu().clone() for name in names}
        changed_here = {name: _changed_entries(seen[name], self._anchors[name]) for name in names}
        changes = self._nodes.gather({name: entries for name, entries in changed_here.items() if len(entries[0])})
        for name in names:
            entries = [of_node[name] for of_node in changes if name in of_node]
            if entries:
                rule = self.rules.get(name) or _usual_rule(seen[name])
                _combine(self._anchors[name], entries, rule)
                self._correct(name, seen[name], keeps_sums=rule is Combining.SUM and not resting)

    def _correct(self, name: str, seen: Tensor, keeps_sums: bool) -> None:
        """What a worker has written during the exchange stays, and is reported next time."""
        live = self._live[name]
        indices, agreed = (part.to(live.device) for part in _changed_entries(self._anchors[name], seen))
        before = seen.to(live.device)[indices]
        if keeps_sums:
            live.put_(indices, agreed - before, accumulate=True)
        else:
            is_untouched = ~_differ(live.take(indices), before)
            live.put_(indices[is_untouched], agreed[is_untouched])


def _differ(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def _changed_entries(values: Tensor, before: Tensor) -> Entries:
    indices = _differ(values, before).nonzero()[:, 0]
    return indices, values[indices]


def _usual_rule(buffer: Tensor) -> Combining:
    """For a buffer that is written so rarely that no trial has seen it."""
    is_whole_number = not (buffer.is_floating_point() or buffer.is_complex() or buffer.dtype == torch.bool)
    return Combining.SUM if is_whole_number else Combining.REPLACE


def _combine(anchor: Tensor, entries: Sequence[Entries], rule: Combining) -> None:
    indices = torch.cat([node_indices for node_indices, _ in entries])
    values = torch.cat([node_values for _, node_values in entries])
    if rule is Combining.SUM:
        anchor.index_add_(0, indices, values - anchor[indices])
    elif rule is not Combining.REPLACE:
        anchor.scatter_reduce_(0, indices, values, "amax" if rule is Combining.MAXIMUM else "amin", include_self=False)
    elif anchor.is_floating_point() or anchor.is_complex():  # such as a running mean
        writers = torch.bincount(indices)[indices]
        anchor.index_fill_(0, indices, 0).index_add_(0, indices, values / writers)
    else:
        for own_indices, own_values in reversed(entries):
            anchor[own_indices] = own_values
