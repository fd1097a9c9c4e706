"""How many workers the measured harm of staleness allows. docs/many-workers.md has the rule and the evidence."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from hogwild.scheduling.findings import Harm

_LIMIT = 0.35
"""Of the harm, as a share of the gain."""
_TOLERATED = 1.3
"""Times the limit, before workers are given back. Samples are noisy, and each change costs a pause."""
_POWER = 1.5
"""The harm grows with this power of the lag: 1 if the updates are unrelated, and 2 if they all go one way."""
_SAMPLES = 8
_MOST_AGEING = 4
"""A sample is dropped when the model has taken this many times its steps."""
_SAMPLES_BEFORE_GROWTH = 4
"""Half as many do if they show a quarter of the harm."""
_MOST_GROWTH = 4
_LEAST_GROWTH = 1.2
_STEPS_FOR_A_WORKER = 8
"""A young model changes so fast that its samples say little of the next steps."""
_MOST_RISE_OF_RATE = 2
_JUMP_OF_RATE = 4
_STEPS_AFTER_JUMP = 100
"""The weights swing after a jump of the rate, and samples from one swing can all look harmless."""


class WorkerCount:
    def __init__(self, most: int) -> None:
        self.most = most
        self.count = 1
        self._samples: deque[Harm] = deque(maxlen=_SAMPLES)
        self._since_change = 0
        self._rate = 0.0
        self._grows_from = 0
        """The step before which the count may only fall."""
        self.has_measured = False

    @property
    def highest_rate(self) -> float:
        """The learning rate up to which the count holds."""
        return _MOST_RISE_OF_RATE * self._rate if self.count > 1 else math.inf

    @property
    def harm_is_dense(self) -> bool:
        return 2 * sum(sample.dense_harm for sample in self._samples) > sum(sample.harm for sample in self._samples)

    def add(self, sample: Harm) -> None:
        if not (sample.gain > 0 and math.isfinite(sample.gain + sample.harm)):
            return
        self._rescale_to(sample)
        if self._samples and self._samples[-1].steps < self._grows_from <= sample.steps:
            self._samples.clear()  # the large gains of the swing would hide the harm after it
            self._since_change = 0
        self._samples.append(sample)
        while len(self._samples) > 2 and _MOST_AGEING * self._samples[0].steps < sample.steps:
            self._samples.popleft()
        self._since_change = min(self._since_change + 1, len(self._samples))
        if self._allowed(_TOLERATED * _LIMIT, self._recent_harm()) < self.count:
            self._change(self._allowed(_LIMIT, self._recent_harm()), sample.rate)
        elif 2 * self._since_change >= _SAMPLES_BEFORE_GROWTH and sample.steps >= self._grows_from:
            self.has_measured = True
            harm = max(self._recent_harm(), _harm_of_one(list(self._samples)[-self._since_change :]))
            harm *= max(1, _SAMPLES_BEFORE_GROWTH / self._since_change) ** 2
            allowed = min(
                self._allowed(_LIMIT, harm), _MOST_GROWTH * self.count, 2 + sample.steps // _STEPS_FOR_A_WORKER
            )
            if allowed > self.count and (allowed >= _LEAST_GROWTH * self.count or allowed == self.most):
                self._change(allowed, sample.rate)

    def note_rate(self, rate: float) -> None:
        """The harm grows with the rate, so the count falls before any sample can show it."""
        if rate > self.highest_rate:
            self._change(max(1, int(self.count * self._rate / rate)), rate)

    def dense_weights_bear(self, lag: float) -> bool:
        harm = sum(sample.dense_harm * (lag / sample.lag) ** _POWER for sample in self._samples)
        return bool(self._samples) and harm <= _LIMIT * sum(sample.gain for sample in self._samples)

    def _rescale_to(self, new: Harm) -> None:
        """The gain grows with the rate and the harm with its square, so samples at a lower rate still tell much."""
        for index, old in enumerate(list(self._samples)):
            rise = new.rate / old.rate if old.rate else 1.0
            if rise > _JUMP_OF_RATE:
                self._grows_from = new.steps + _STEPS_AFTER_JUMP
                self._since_change = 0
            if rise > 1:
                self._samples[index] = replace(
                    old,
                    harm=old.harm * rise**2,
                    dense_harm=old.dense_harm * rise**2,
                    gain=old.gain * rise,
                    rate=new.rate,
                )

    def _recent_harm(self) -> float:
        """Each sample counts half as much as the next, so that one which is far off acts at once."""
        return _harm_of_one(self._samples, forgetting=0.5)

    def _allowed(self, limit: float, harm_of_one: float) -> int:
        """A worker's gradient misses one update of each other worker, less those that land while it loads data."""
        lag = (limit / harm_of_one) ** (1 / _POWER) if harm_of_one else math.inf
        return int(min(self.most, lag / self._samples[-1].exposure + 1))

    def _change(self, count: int, rate: float) -> None:
        self.count = count
        self._rate = rate
        self._since_change = 0


def _harm_of_one(samples: Sequence[Harm], forgetting: float = 1.0) -> float:
    """At a lag of one update, as a share of the gain."""
    usual_gain = statistics.median(sample.gain for sample in samples)
    harm = gain = 0.0
    for sample in samples:
        weight = min(1.0, 2 * usual_gain / sample.gain)  # one huge gradient must not hide the other samples
        harm = forgetting * harm + weight * sample.harm / sample.lag**_POWER
        gain = forgetting * gain + weight * sample.gain
    return harm / gain
