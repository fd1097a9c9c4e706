"""Which learner sits in which worker, on which node."""

from dataclasses import dataclass

from hogwild.modes.cluster import Nodes
from hogwild.parts.board import Seat
from hogwild.run.options import Options


@dataclass
class Seating:
    teams: list[range]
    """The slots of each model: one team of all workers, or one of a single slot for each member."""
    owners: list[int]
    """The node of each slot."""
    workers: dict[int, list[Seat]]
    """This node's workers, by their rank over all nodes."""
    processes: int
    """How many worker processes this node has; 0 if the caller does the work."""
    all_processes: int


def seat(options: Options, nodes: Nodes, saved_members: int | None) -> Seating:
    cpus = max(1, nodes.cpus() // options.threads)
    wanted = cpus if options.workers is None else options.workers
    if options.mode == "sync":
        return Seating([range(1)], [0], {0: [Seat(0, 0, range(1), range(1))]}, wanted, wanted)
    counts = [max(1, count) for count in nodes.gather(wanted)]
    if options.mode == "shared":
        first, team = sum(counts[: nodes.rank]), range(sum(counts))
        local = range(first, first + counts[nodes.rank])
        owners = [node for node, count in enumerate(counts) for _ in range(count)]
        workers = {slot: [Seat(slot, 0, team, local)] for slot in local}
        return Seating([team], owners, workers, wanted, sum(nodes.gather(wanted)))
    members = options.members or saved_members or sum(counts)
    if options.workers is None and options.device.type == "cuda":
        counts = [1] * nodes.count  # processes only take turns on a GPU; a stack fills it
    # Across the nodes first, so that a small ensemble still uses all of them.
    hosts = [node for turn in range(max(counts)) for node, count in enumerate(counts) if turn < count][:members]
    teams = [range(member, member + 1) for member in range(members)]
    workers = {
        rank: [Seat(member, member, teams[member], teams[member]) for member in range(rank, members, len(hosts))]
        for rank, node in enumerate(hosts)
        if node == nodes.rank
    }
    owners = [hosts[member % len(hosts)] for member in range(members)]
    processes = len(workers) if wanted else 0
    return Seating(teams, owners, workers, processes, sum(nodes.gather(processes)))
