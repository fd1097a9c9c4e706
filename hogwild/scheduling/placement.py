"""Which learner runs in which worker, on which node."""

from dataclasses import dataclass, field

from hogwild.sweeps import Settings


@dataclass(frozen=True)
class Placement:
    """The place of one learner: a worker in shared mode, or a member of an ensemble."""

    name: str
    slot: int
    """Its number among all the learners of the run, and its row of the counters."""
    member: int
    model_slots: range
    """The learners that train this model, on all nodes."""
    local_slots: range
    """Those of them that write this node's copy of it."""
    in_worker: int = 1
    """How many learners its worker has."""
    members: int = 1
    """How many models the run has."""
    settings: Settings = field(default_factory=dict, compare=False)
    is_measured: bool = False
    """Whether the run measures how many of this model's learners may train at once."""

    @classmethod
    def alone(
        cls,
        name: str = "worker 0",
        slot: int = 0,
        in_worker: int = 1,
        members: int = 1,
        settings: Settings | None = None,
    ) -> "Placement":
        return cls(name, slot, slot, range(slot, slot + 1), range(slot, slot + 1), in_worker, members, settings or {})

    @property
    def rank(self) -> int:
        return self.slot - self.model_slots.start

    @property
    def is_sole_writer(self) -> bool:
        """A node's only worker is not: the averaging writes to the model while it steps."""
        return len(self.model_slots) == 1


@dataclass(frozen=True)
class PlacementPlan:
    models: list[range]
    """The slots of each model."""
    owners: list[int]
    """The node of each slot."""
    workers: dict[int, list[Placement]]
    """This node's workers, by their rank over all nodes."""
    processes: int
    """How many worker processes this node has; 0 if the caller does the work."""
    all_processes: int
    learners_in_caller: bool
    choice: str | None = None
    """For the summary, if the user has left the number of workers open and it is settled before the run."""
    is_measured: bool = False
    """If so, there is a slot for each worker that may be needed, and each starts when it first is."""

    @property
    def outlives_a_worker(self) -> bool:
        """False if a killed worker may have been the only writer of a model, in the middle of an update."""
        return self.learners_in_caller or len(self.owners) > len(self.models)
