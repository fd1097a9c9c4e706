"""The parts of a run that has started."""

import math
from dataclasses import asdict, dataclass, field

from torch import nn

from hogwild.checkpoint.folder import RunFolder
from hogwild.checkpoint.format import Setup, UnscoredState
from hogwild.config import TrainConfig
from hogwild.distributed.averaging import Merger
from hogwild.distributed.cluster import Nodes
from hogwild.driver.clock import RunClock
from hogwild.driver.private_state import CallersCopy
from hogwild.driver.worker_group import News, WorkerGroup
from hogwild.errors import MemberDivergedError
from hogwild.evaluation.best import BestWeights
from hogwild.evaluation.scheduler import EvalScheduler
from hogwild.jit.schedule import SpeedUpState
from hogwild.model.attributes import Changes
from hogwild.model.bindings import Combining
from hogwild.reporting.logged import Logged
from hogwild.reporting.reporter import Reporter
from hogwild.reporting.summary import Summary
from hogwild.results import Evaluation, Result
from hogwild.scheduling.active import ActiveWorkers
from hogwild.scheduling.findings import BufferRules
from hogwild.scheduling.placement import PlacementPlan
from hogwild.scheduling.scheduler import RunProgress
from hogwild.strategies import Strategy
from hogwild.worker.divergence import Diverged
from hogwild.worker.private_state import PrivateChanges
from hogwild.worker.step import REPLAYED

_CLEARLY_WORSE = 0.5
"""As a share of the first loss, which is that of only a few batches."""


@dataclass(frozen=True, kw_only=True)
class Run:
    config: TrainConfig
    strategy: Strategy
    nodes: Nodes
    plan: PlacementPlan
    setup: Setup
    seed: int
    model: nn.Module
    clock: RunClock
    progress: RunProgress
    workers: WorkerGroup
    active: ActiveWorkers | None
    """Only if their number is measured."""
    callers_copy: CallersCopy
    evaluations: EvalScheduler | None
    unscored: UnscoredState | None
    """The evaluation that the checkpoint's run has left to this one."""
    best: BestWeights
    merger: Merger | None
    reporter: Reporter
    folder: RunFolder | None
    optimizer_has_modes: bool
    """Whether the optimizer puts other weights in place for as long as it trains."""
    diverged: list[Diverged] = field(default_factory=list)

    @property
    def scores_at_rest(self) -> bool:
        """Whether a snapshot is right only if the workers rest for it."""
        return self.optimizer_has_modes or (self.callers_copy.is_needed and self.config.evaluate is not None)

    @property
    def outlives_a_worker(self) -> bool:
        return self.plan.outlives_a_worker and not (self.active and self.active.one_writer)

    def attributes(self) -> list[Changes]:
        """What training has changed in each model besides its weights, when the workers last rested."""
        return self.callers_copy.attributes(self.workers.states)

    def take_news(self, news: list[News]) -> None:
        for notice in news:
            if isinstance(notice, Logged):
                self.reporter.add(notice)
            elif isinstance(notice, Diverged):
                self.diverged.append(notice)
            elif isinstance(notice, PrivateChanges):
                self.callers_copy.is_needed = True
            elif isinstance(notice, BufferRules):
                assert self.merger is not None
                self.merger.note_rules({name: Combining(rule) for name, rule in notice.rules.items()})
            elif self.active:
                self.active.note(notice)

    def result(self, stopped: str) -> Result:
        history = self.reporter.history
        best = self.best.evaluation
        if self.nodes.count > 1:
            history = [Evaluation(**fields) for fields in self.nodes.from_leader(list(map(asdict, history)))]
            best_fields = self.nodes.from_leader(asdict(best) if best else None)
            best = Evaluation(**best_fields) if best_fields else None
        members = range(len(self.plan.models) if self.strategy.trains_ensemble else 0)
        returned = best if self.config.patience else next(reversed(history), None)
        records = [state.get("speed_ups", {}).get(REPLAYED) for state in self.workers.states.values() if state]
        replays = [record for record in records if record and "calls" in record]
        return Result(
            model=self.model,
            steps=self.progress.steps,
            samples=self.progress.samples,
            seconds=self.clock.seconds,
            history=history,
            stopped=stopped,
            best=best,
            best_member=self._best_of(members, returned.metrics if returned else {}),
            settings=[self.config.settings_of(member) for member in members],
            workers=self.active.mean if self.active else float(self.plan.all_processes),
            replayed_share=sum(replay["replayed"] for replay in replays)
            / max(1, sum(replay["calls"] for replay in replays)),
            reason=self._why_not_replayed(replays),
        )

    def _why_not_replayed(self, replays: list[SpeedUpState]) -> str | None:
        config = self.config
        if config.mode == "sync" or config.device.type != "cpu":
            return "there is no replay in sync mode or on a GPU"
        if config.compile is False or not (config.tune or config.compile):
            return "compile=False" if config.compile is False else "tune=False"
        reason = next(filter(None, (replay["reason"] for replay in replays)), None)
        return reason or (None if any(replay["replayed"] for replay in replays) else "the run was too short")

    def _best_of(self, members: range, metrics: dict[str, float]) -> int | None:
        scores = {member: metrics.get(f"member{member}/{self.config.metric}", math.nan) for member in members}
        scored = [member for member in members if self.config.metric and not math.isnan(scores[member])]
        return (min if self.config.minimize else max)(scored, key=scores.__getitem__, default=None)

    def summarize(self, result: Result, avoidable_start_up: float | None) -> None:
        states = [self.workers.states.get(slot) for slot in range(len(self.plan.owners))]
        restored = self.best.by_member if self.config.patience else {}
        shown = result.history[-1] if result.history else None
        if restored and self.strategy.trains_ensemble:
            shown = result.best
        losses = self.progress.first_and_recent_loss(self.active.last_writers if self.active else range(len(states)))
        summary = Summary(
            result=result,
            config=self.config,
            progress=self.progress,
            choice=self.active.describe() if self.active else self.plan.choice,
            worsening=self._worsening(losses),
            loss=losses[1] if losses else None,
            is_ensemble=self.strategy.trains_ensemble,
            has_staleness=self.strategy.shares_updates and self.plan.all_processes > 0,
            speed_ups=[state.get("speed_ups", {}) if state else {} for state in states],
            restored=restored,
            metrics=shown.metrics if shown else {},
            avoidable_start_up=avoidable_start_up,
        )
        self.reporter.summarize(summary)

    def _worsening(self, losses: tuple[float, float] | None) -> str | None:
        """For a number of racing workers that the user has given."""
        if self.active or not self.strategy.shares_updates or len(self.plan.owners) == 1 or losses is None:
            return None
        first, recent = losses
        if self.clock.at_start or recent - first <= _CLEARLY_WORSE * abs(first):
            return None
        return (
            f"The loss rose from {first:.4g} to {recent:.4g}. With {len(self.plan.owners)} workers, staleness is the "
            "likely cause. Leave `workers` out, and the run takes only as many as the model bears."
        )

    def raise_if_diverged(self, result: Result) -> None:
        diverged = sorted(self.diverged, key=lambda notice: notice.member)
        if not diverged:
            return
        numbers = ", ".join(str(notice.member) for notice in diverged)
        error = MemberDivergedError(
            f"{len(diverged)} of {len(self.plan.models)} members diverged ({numbers}). The rest have finished, "
            f"and this error's `result` holds all. FloatingPointError: {diverged[0].text}",
            rank=diverged[0].member % max(1, self.plan.all_processes),
        )
        error.result = result
        raise error
