"""The parts of a run that has started, and how they are saved."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from hogwild.checkpoint.folder import RunFolder
from hogwild.checkpoint.format import Checkpoint, Setup, SpeedUpState
from hogwild.checkpoint.weights import weights_of
from hogwild.config import TrainConfig
from hogwild.distributed.averaging import Merger
from hogwild.distributed.cluster import Nodes
from hogwild.driver import resuming
from hogwild.driver.worker_group import WorkerGroup
from hogwild.evaluation.scheduler import EvalScheduler
from hogwild.model.attributes import set_attributes
from hogwild.reporting.reporter import Reporter
from hogwild.results import Result
from hogwild.scheduling.placement import PlacementPlan
from hogwild.scheduling.scheduler import RunProgress
from hogwild.strategies import Strategy


@dataclass(frozen=True, kw_only=True)
class Run:
    config: TrainConfig
    strategy: Strategy
    nodes: Nodes
    plan: PlacementPlan
    setup: Setup
    seed: int
    model: nn.Module
    progress: RunProgress
    workers: WorkerGroup
    evaluations: EvalScheduler | None
    merger: Merger | None
    reporter: Reporter
    folder: RunFolder | None
    scores_at_rest: bool
    """Whether the weights are fit for a snapshot only while the workers rest."""

    def summarize(self, result: Result, avoidable_start_up: float | None) -> None:
        self.reporter.summarize(
            result,
            self.plan.all_processes,
            self.strategy.trains_ensemble,
            self.strategy.shares_updates,
            self.speed_ups(),
            avoidable_start_up,
        )

    def speed_ups(self) -> list[tuple[int, dict[str, SpeedUpState]]]:
        """For each worker: how many learners it has, and the speed-ups that the first of them has tried."""
        firsts = [(len(each), self.workers.states.get(each[0].slot)) for each in self.plan.workers.values()]
        return [(count, state.get("speed_ups", {})) for count, state in firsts if state]

    def attributes(self) -> dict[str, Any]:
        """What training has changed in the model besides its weights, as the first learner of each model has it."""
        return {
            self.strategy.attribute_name(member, name): value
            for member, slots in enumerate(self.plan.models)
            if (state := self.workers.states.get(slots.start))
            for name, value in state["attributes"].items()
        }

    def save(self, seconds: float, last: bool) -> None:
        """Write the checkpoint, and after the last step `model.pt` too. Call it while the workers rest."""
        if self.folder is None:
            return
        extra_state = {name: value for name, value in self.attributes().items() if name.endswith("._extra_state")}
        set_attributes(self.model, extra_state, self.config.device)
        content: Checkpoint = {
            "setup": self.setup,
            "seed": self.seed,
            "model": weights_of(self.model),
            "ledgers": [scheduler.state_dict() for scheduler in self.progress.schedulers],
            "learners": [self.workers.states.get(slot) for slot in range(len(self.plan.owners))],
            "shared_state": resuming.saved_form(self.workers.shared_state),
            "seconds": seconds,
            "history": [asdict(evaluation) for evaluation in self.reporter.history],
            "metrics_bytes": self.reporter.log_size,
        }
        try:
            self.folder.write_checkpoint(content)
        except TypeError:  # state that no checkpoint can hold; the weights at least are kept
            self.folder.write_model(self.model)
            raise
        if last:
            self.folder.write_model(self.model)
