"""When a run saves, and what."""

import time
from dataclasses import asdict

from hogwild.checkpoint.format import Checkpoint, LearnerState
from hogwild.checkpoint.weights import weights_of
from hogwild.driver import resuming
from hogwild.driver.evaluating import Evaluating
from hogwild.driver.run import Run
from hogwild.model.attributes import without_extra_state
from hogwild.model.encoding import storable

FIRST_CHECKPOINT_SECONDS = 5.0
CHECKPOINT_SECONDS = 30.0
SAVING_SHARE = 0.02


class Saver:
    """Only the leader's has a folder. Call it while the workers rest."""

    def __init__(self, run: Run, evaluating: Evaluating) -> None:
        self._run = run
        self._evaluating = evaluating
        self._due = run.clock.at_start + FIRST_CHECKPOINT_SECONDS

    @property
    def is_due(self) -> bool:
        return self._run.folder is not None and self._run.clock.seconds >= self._due

    def save_and_go_on(self, rested_at: float) -> None:
        """`rested_at` is when the workers' states were asked for, on the monotonic clock."""
        self._write_checkpoint()
        pause = (time.monotonic() - rested_at) / SAVING_SHARE
        self._due = self._run.clock.seconds + max(CHECKPOINT_SECONDS, pause)

    def save_last(self) -> None:
        self._write_checkpoint()
        self._write_model()

    def _write_model(self) -> None:
        if self._run.folder:
            self._run.folder.write_model(self._run.model)

    def _learner_states(self) -> list[LearnerState | None]:
        """A model's extra state is among its weights, so a learner keeps its own only where that differs."""
        run = self._run
        states: list[LearnerState | None] = []
        for slots, in_model in zip(run.plan.models, run.attributes(), strict=True):
            for state in map(run.workers.states.get, slots):
                attributes = without_extra_state(state["attributes"], in_model) if state else {}
                states.append(state and storable(state | {"attributes": attributes}))
        return states

    def _write_checkpoint(self) -> None:
        run = self._run
        if run.folder is None:
            return
        unscored = self._evaluating.unscored_state()
        logged = run.reporter.since_evaluation.so_far()
        if unscored is None:
            logged.merge(self._evaluating.unrecorded_sums())
        content: Checkpoint = {
            "setup": run.setup,
            "seed": run.seed,
            "model": weights_of(run.model),
            "ledgers": [scheduler.state_dict() for scheduler in run.progress.schedulers],
            "learners": self._learner_states(),
            "shared_state": resuming.saved_form(run.workers.shared_state),
            "seconds": run.clock.seconds,
            "history": [asdict(evaluation) for evaluation in run.reporter.history],
            "metrics_bytes": run.reporter.log_size,
            "logged": logged.totals,
            "scores": run.best.state_dict(),
            "unscored": unscored,
        }
        try:
            run.folder.write_checkpoint(content)
        except TypeError:  # state that no checkpoint can hold; the weights at least are kept
            self._write_model()
            raise
