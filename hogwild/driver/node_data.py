"""Finds out whether the nodes of a run hold the same data, or each a part of its own."""

from hogwild.data.sources import IndexedSource, Source
from hogwild.distributed.cluster import Nodes
from hogwild.scheduling.placement import PlacementPlan


def compare_data(source: Source, nodes: Nodes, plan: PlacementPlan, shares_updates: bool) -> None:
    """A stream that differs between the nodes is read whole by each. Indexed data that differs is refused."""
    if not shares_updates:
        return
    checksums = nodes.gather(source.checksums())
    if None in checksums or all(node_checksums == checksums[0] for node_checksums in checksums):
        return
    if isinstance(source, IndexedSource):
        raise ValueError(
            "`data` differs between the nodes. train() gives each node its share of the samples, so the rest of a "
            "node's own would be left out. Pass all the data, in one order, on every node, and seed any random split. "
            "For shards, pass an IterableDataset or a function data(worker)."
        )
    source.split_by_node(nodes.rank, [plan.owners.count(node) for node in range(nodes.count)])
