"""When a worker measures the harm of staleness, and over how many updates."""

import math
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hogwild.probe.staleness import TapedStep, is_library_optimizer
from hogwild.scheduling.counters import Counter
from hogwild.scheduling.findings import Finding, Harm, OneWriter, Unmeasured
from hogwild.worker.step import LossStep, Outcome, clock

_FIRST_SAMPLES = 4
"""At the start, and whenever the number of workers has changed."""
_TRIES_OF_AN_OPTIMIZER = 12
"""One such as Lookahead sets the weights only in every fifth or sixth step."""
_MOST_FAILURES = 16
_GROWTH = 1.2
"""A young model changes fastest, so a sample is due whenever the steps have grown by this factor."""
_CALM_HARM = 0.15
_CALM_SPACING = 4
"""Samples are this much rarer while all workers train and the harm is far below its limit."""
_FREE_SECONDS = 0.1
_SHARE_OF_TIME = 0.01
"""Of all workers' time. Samples that are due may take more, and the free seconds for each worker."""
_MOST_SHARE_OF_OWN_TIME = 0.2
_LEAST_EXPOSURE = 0.25
"""Loading may get faster at any time, as when a cache has filled."""
_LEAST_JUMP = 0.1
"""Of one step's loss over the recent mean. The jump that calls for a sample doubles with each alarm."""


@dataclass
class _Open:
    """A sample that waits for the weights to move."""

    taped: TapedStep
    weights: list[Tensor]
    steps: float
    rate: float


class _Cost:
    """Of one part of sampling, in CPU time, which other processes on the machine do not inflate."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_FIRST_SAMPLES)
        self._count = 0

    @property
    def total(self) -> float:
        """By the cheapest of the last times, since a step may also load libraries or generate code."""
        return self._count * min(self._seconds, default=0.0)

    @contextmanager
    def charged(self) -> Iterator[None]:
        before = time.thread_time()
        yield
        self._seconds.append(time.thread_time() - before)
        self._count += 1


class HarmSampler:
    def __init__(self, step: LossStep, findings: list[Finding], data_uses_model: bool) -> None:
        self._step = step
        self._findings = findings
        self._data_uses_model = data_uses_model
        self._counters = step.counters
        self._writers = 1
        self._most_writers = 1
        self._attempts = 0
        self._samples_at_this_count = 0
        self._failures = 0
        self._next_step = 0.0
        self._jump = _LEAST_JUMP
        self._is_alarmed = False
        self._harm = 0.0
        self._gain = 0.0
        self._taping = _Cost()
        self._waiting = _Cost()
        self._replaying = _Cost()
        self._step_seconds = 0.0
        self._taped: tuple[TapedStep, float] | None = None
        self._open: _Open | None = None
        is_known = all(map(is_library_optimizer, step.updater.optimizers))
        self._optimizer_tries = 0 if is_known else _TRIES_OF_AN_OPTIMIZER

    @property
    def alarming_loss(self) -> float:
        """Racing workers can diverge within a few dozen steps, which is long before the next sample."""
        recent = self._counters.row[Counter.RECENT_LOSS]
        return recent + self._jump * abs(recent) if self._writers > 1 and recent else math.inf

    def raise_alarm(self) -> None:
        self._is_alarmed = True
        self._jump *= 2

    def set_writers(self, writers: int) -> None:
        """Those that train on this node now."""
        if writers != self._writers:
            self._writers = writers
            self._most_writers = max(self._most_writers, writers)
            self._samples_at_this_count = 0
            self._open = None

    def steps_until_due(self) -> int | None:
        """Of this worker's own. None if only time can make a sample due."""
        if self._failures >= _MOST_FAILURES:
            return None
        if self._optimizer_tries or self._is_alarmed or (self._attempts < _FIRST_SAMPLES and self._writers == 1):
            return 0
        spent = self._taping.total + self._waiting.total + self._replaying.total
        share = min(_MOST_SHARE_OF_OWN_TIME, _SHARE_OF_TIME * self._writers)
        has_all = self._writers == len(self._step.placement.model_slots)
        is_calm = has_all and self._harm < _CALM_HARM * self._gain
        spacing = _CALM_SPACING if is_calm else 1
        if spent * spacing < share * self._counters.seconds or not self._attempts:
            return 0
        most_share = 2 * share if has_all else _MOST_SHARE_OF_OWN_TIME  # a sample may win idle CPUs
        if spent > most_share * self._counters.seconds + _FREE_SECONDS * self._most_writers:
            return 1 if self._open else None
        steps_left = self._next_step * spacing - sum(self._counters.model_steps)
        if steps_left <= 0 or (self._samples_at_this_count < _FIRST_SAMPLES and not is_calm):
            return 0
        return 1 if self._open else int(steps_left / self._writers) + 1

    def taped_step(self, batch: Any, rate_scale: float) -> Outcome:
        started = clock()
        step = self._step
        taped = TapedStep(list(step.updater.named.values()), self._writers == 1, self._optimizer_tries > 0)
        with self._taping.charged(), taped.tape.around_step(), step.observed_by(taped):
            outcome = step.run_eagerly(batch, rate_scale)
        self._taped = taped, rate_scale * step.updater.highest_rate()
        self._step_seconds = clock() - started
        return outcome

    def after_steps(self) -> None:
        """Once they are counted."""
        taped = self._taped
        self._taped = None
        try:
            if self._open and sum(self._counters.local_steps) > self._open.steps:
                self._close(self._open)
            if taped:
                self._begin(*taped)
        except Exception as error:  # the real step has succeeded, so this is no fault of the user's
            self._open = None
            self._failures += 1
            self._findings.append(Unmeasured(str(error).strip().partition("\n")[0][:200].rstrip(".")))

    def drop_open_sample(self) -> None:
        """Other code may move the weights before the next step."""
        self._open = None

    def _begin(self, taped: TapedStep, rate: float) -> None:
        self._attempts += 1
        self._is_alarmed = False
        self._optimizer_tries = max(0, self._optimizer_tries - 1)
        self._next_step = _GROWTH * sum(self._counters.model_steps)
        has_updated = taped.end()
        if taped.needs_one_writer:
            self._findings.append(OneWriter(self._step.placement.slot, taped.needs_one_writer))
        if taped.needs_one_writer or self._optimizer_tries > _FIRST_SAMPLES or not has_updated:
            return
        self._open = _Open(taped, *self._weights_now(taped), rate)
        if self._writers > 1 and self._wait_for_others(self._open.steps):
            self._close(self._open)

    def _wait_for_others(self, steps: float) -> bool:
        """False if they are still starting, so that this worker's next step has to move the weights."""
        deadline = clock() + 2 * self._step_seconds
        lag = max(1, (self._writers - 1) * self._exposure())
        with self._waiting.charged():
            while sum(self._counters.local_steps) < steps + lag and clock() < deadline and not self._counters.halt[0]:
                os.sched_yield()
        return sum(self._counters.local_steps) > steps

    def _close(self, sample: _Open) -> None:
        self._open = None
        weights, steps = self._weights_now(sample.taped)
        lag = steps - sample.steps
        if lag > 4 * self._writers:  # this process was held up, and the sample would say little of a small lag
            return
        with self._replaying.charged():
            harm, dense_harm = sample.taped.harm(sample.weights, weights)
        self._findings.append(
            Harm(
                int(sum(self._counters.model_steps)),
                lag,
                harm,
                dense_harm,
                sample.taped.gain,
                sample.rate,
                self._exposure(),
            )
        )
        self._samples_at_this_count += 1
        self._failures = 0
        self._harm = self._harm / 2 + harm / max(1.0, lag / max(1, self._writers - 1))
        self._gain = self._gain / 2 + sample.taped.gain
        if harm > sample.taped.gain and self._writers > 1:
            self._next_step = 0
            self._jump = max(_LEAST_JUMP, self._jump / 4)

    def _weights_now(self, taped: TapedStep) -> tuple[list[Tensor], float]:
        before = sum(self._counters.local_steps)
        weights = taped.weights()
        return weights, (before + sum(self._counters.local_steps)) / 2

    def _exposure(self) -> float:
        loading = 0.0 if self._data_uses_model else self._counters.row[Counter.DATA_SECONDS]
        return max(_LEAST_EXPOSURE, 1 - loading / self._counters.seconds)
