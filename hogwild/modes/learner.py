"""The Hogwild loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hogwild.parts import batches, losses
from hogwild.parts.bindings import Attributes, Bindings
from hogwild.parts.board import Board, Cell, Seat
from hogwild.parts.data import Source
from hogwild.parts.feed import END, StreamFeed, feed_of
from hogwild.parts.layout import LayoutTuner
from hogwild.parts.ledger import Share
from hogwild.parts.optimizers import Optimizers
from hogwild.parts.stabilizer import HARMLESS_STALENESS, Stabilizer
from hogwild.parts.update import Updater
from hogwild.runtime.randomness import Stream, derive_seed

clock = time.monotonic


@dataclass
class Task:
    """One model and the user's code that trains it."""

    model: nn.Module
    source: Source
    loss: losses.Loss
    optimizer: Callable | None


@dataclass(frozen=True)
class Rules:
    """The arguments of `train` that a learner needs."""

    epochs: int | None
    steps: int | None
    seconds: float | None
    schedule: Callable[[float], float] | None
    clip_grad_norm: float | None
    stabilize: bool
    tune: bool
    seed: int
    device: torch.device
    mode: str


class Learner:
    """Everything private to one worker's training of one model. Only `task.model` and the board are shared."""

    def __init__(self, task: Task, rules: Rules, board: Board, seat: Seat) -> None:
        self.task, self.rules, self.board, self.seat = task, rules, board, seat
        self.line = board.line(seat.slot)
        self._team_steps = board.column(Cell.STEPS, seat.team)
        self._local_steps = board.column(Cell.STEPS, seat.neighbours)
        rank, done = seat.slot - seat.team.start, int(sum(self._team_steps))
        # The steps done keep a replacement from repeating the draws of the worker that it replaces.
        self.random = Stream(derive_seed(rules.seed, "learner", seat.member, rank, done))
        with self.random.active():
            self.optimizers = Optimizers(task.model, task.optimizer, rules.tune)
        self.feed = feed_of(task.source, seat, rules.seed, rules.epochs, self.line)
        crowded = rules.stabilize and len(seat.neighbours) - 1 > HARMLESS_STALENESS
        self.stabilizer = Stabilizer(len(seat.neighbours)) if crowded else None
        self.updater = Updater(dict(task.model.named_parameters()), self.optimizers.all, rules.tune, self.stabilizer)
        self.tuner = LayoutTuner(task.model, rules.tune)
        self.bindings, self.attributes = Bindings(task.model), Attributes(task.model)

    def run(self, share: Share, origin: float, until: float) -> None:
        """Train until the share is done, the caller halts, or the clock reads `until`."""
        line, updater = self.line, self.updater
        with self.random.active(), torch.enable_grad():
            while share.is_open(line) and not self.board.halted and (started := clock()) < until:
                if (item := self.feed.take(share, int(line[Cell.STEPS]))) is END:
                    break
                batch = self.load(item)
                loaded, read_at = clock(), sum(self._local_steps)
                updater.clear()
                loss, samples = self.backward(item, batch)
                computed = clock()
                self._check_gradient(loss)
                if self.rules.clip_grad_norm is not None:
                    updater.clip(self.rules.clip_grad_norm)
                updater.step(self.multiplier(computed - origin))
                self.bindings.keep_shared(sole_writer=len(self.seat.neighbours) == 1)
                staleness = sum(self._local_steps) - read_at
                if self.stabilizer:
                    self.stabilizer.observe(staleness)
                self._count(loss, samples, staleness, (started, loaded, computed, clock()))
        self.bindings.refuse_new_tensors()

    def load(self, item: Any) -> Any:
        batch = self.task.source.load(item) if self.task.source.load else item
        return batch if self.rules.device.type == "cpu" else batches.move(batch, self.rules.device)

    def backward(self, item: Any, batch: Any) -> tuple[float, int]:
        """Leave the gradient in `.grad`. Returns the loss and the number of samples."""
        samples = len(item) if self.task.source.load else batches.count_samples(batch)
        return self.tuner.backward(lambda: losses.scalar(self.task.loss(self.task.model, batch))).item(), samples

    def multiplier(self, seconds: float, ahead: int = 0) -> float:
        """The schedule's value, `ahead` steps past the board's count. The nearest limit sets the progress."""
        rules = self.rules
        if rules.schedule is None:
            return 1.0
        unsized = isinstance(self.feed, StreamFeed) and self.feed.length is None
        if unsized and rules.epochs == 1 and not (rules.steps or rules.seconds):
            raise ValueError("`schedule` cannot tell the progress of one epoch of data without len(). Pass `steps`.")
        steps = sum(self._team_steps) + ahead
        progress = max(
            self.feed.fraction(steps),
            steps / (rules.steps or math.inf),
            seconds / (rules.seconds or math.inf),
        )
        multiplier = float(rules.schedule(min(progress, 1.0)))
        if not 0 <= multiplier < math.inf:
            raise ValueError(f"schedule({progress}) returned {multiplier}; it must be finite and at least 0.")
        return multiplier

    def state(self) -> dict[str, Any]:
        return {
            "optimizers": self.optimizers.state(),
            "random": self.random.state,
            "layout": [self.tuner.choice, self.tuner.trials],
            "attributes": self.attributes.changed(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.optimizers.restore(state["optimizers"])
        self.random.state = state["random"] or self.random.state
        if self.tuner.choice is None:
            self.tuner.choice, self.tuner.trials = state["layout"][0], list(state["layout"][1])
        self.attributes.restore(state["attributes"], self.rules.device)

    def _check_gradient(self, loss: float) -> None:
        if not self.updater.has_gradient():
            raise ValueError(
                "the loss reached no parameter of the model. Compute it with the `model` that is passed in."
            )
        name = self.updater.first_non_finite()
        if name or not math.isfinite(loss):
            who = f"member {self.seat.member}" if self.rules.mode == "independent" else f"worker {self.seat.slot}"
            what = f"the gradient of `{name}` holds NaN or infinity" if name else "the loss is not finite"
            raise FloatingPointError(
                f"{what} in {who} at step {sum(self._team_steps) + 1:.0f} (loss {loss:.4g}). The update was not "
                "applied. Look for bad samples, or lower the learning rate."
            )

    def _count(self, loss: float, samples: int, staleness: float, times: tuple[float, float, float, float]) -> None:
        line, (started, loaded, computed, ended) = self.line, times
        self.feed.mark_trained()
        line[Cell.LOSS] += loss
        line[Cell.SAMPLES] += samples
        line[Cell.STALENESS] += staleness
        line[Cell.DATA_SECONDS] += loaded - started
        line[Cell.MODEL_SECONDS] += computed - loaded
        line[Cell.UPDATE_SECONDS] += ended - computed
        line[Cell.CHANNELS_LAST] = bool(self.tuner.choice)
        line[Cell.DAMPING] = self.updater.damping
        line[Cell.BEAT] = ended
        line[Cell.STEPS] += 1  # last: a step that a kill cuts short is trained again, never skipped
