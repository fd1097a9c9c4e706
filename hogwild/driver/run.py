"""The parts of a run that has started, and how they are saved."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from hogwild.checkpoint.folder import RunFolder
from hogwild.checkpoint.format import Checkpoint, Setup
from hogwild.checkpoint.weights import weights_of
from hogwild.config import TrainConfig
from hogwild.distributed.averaging import Merger
from hogwild.distributed.cluster import Nodes
from hogwild.driver import resuming
from hogwild.driver.worker_group import WorkerGroup
from hogwild.errors import MemberDivergedError
from hogwild.evaluation.scheduler import EvalScheduler
from hogwild.evaluation.scores import Scores
from hogwild.model.attributes import set_attributes
from hogwild.reporting.logged import Logged
from hogwild.reporting.reporter import Reporter
from hogwild.reporting.summary import Summary
from hogwild.results import Result
from hogwild.scheduling.placement import PlacementPlan
from hogwild.scheduling.scheduler import RunProgress
from hogwild.strategies import Strategy
from hogwild.worker.divergence import Diverged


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

    scores: Scores | None
    diverged: list[Diverged] = field(default_factory=list)

    def take_news(self, news: list[Logged | Diverged]) -> None:
        for each in news:
            self.reporter.add(each) if isinstance(each, Logged) else self.diverged.append(each)

    def restore_best(self) -> bool:
        """With `patience`. The checkpoint keeps the last weights, from which a resumed run goes on."""
        if not (self.scores and self.config.patience):
            return False
        models = self.strategy.models_in(self.model)
        for member, best in self.scores.best.items():
            models[member].load_state_dict(best["weights"])
            for slot in self.plan.models[member]:  # or the last extra state would be put back over the best
                if state := self.workers.states.get(slot):
                    state["attributes"] = {
                        k: v for k, v in state["attributes"].items() if not k.endswith("._extra_state")
                    }
        if self.folder:
            self.folder.write_model(self.model)
        return True

    def summarize(self, result: Result, metrics: dict[str, float] | None, avoidable_start_up: float | None) -> None:
        states = [self.workers.states.get(slot) for slot in range(len(self.plan.owners))]
        summary = Summary(
            result=result,
            config=self.config,
            progress=self.progress,
            processes=self.plan.all_processes,
            is_ensemble=self.strategy.trains_ensemble,
            has_staleness=self.strategy.shares_updates,
            speed_ups=[state.get("speed_ups", {}) if state else {} for state in states],
            restored=self.scores.best if self.scores else {},
            metrics=metrics or (result.history[-1].metrics if result.history else {}),
            avoidable_start_up=avoidable_start_up,
        )
        self.reporter.summarize(summary)

    def raise_if_diverged(self, result: Result) -> None:
        if diverged := sorted(self.diverged, key=lambda each: each.member):
            numbers = ", ".join(str(each.member) for each in diverged)
            error = MemberDivergedError(
                f"{len(diverged)} of {len(self.plan.models)} members diverged ({numbers}). The rest have finished, "
                f"and this error's `result` holds all. FloatingPointError: {diverged[0].text}",
                rank=diverged[0].member % max(1, self.plan.all_processes),
            )
            error.result = result
            raise error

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
            "logged": self.reporter.since_evaluation.state_dict(),
            "scores": self.scores.state_dict() if self.scores else None,
        }
        try:
            self.folder.write_checkpoint(content)
        except TypeError:  # state that no checkpoint can hold; the weights at least are kept
            self.folder.write_model(self.model)
            raise
        if last:
            self.folder.write_model(self.model)
