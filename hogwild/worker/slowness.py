"""Tells the user, once and early, why a run is much slower than it could be."""

import math

from hogwild.jit.refusal import SlowStepWarning, explained
from hogwild.jit.replayer import Replayer
from hogwild.runtime.process.child import warn_caller
from hogwild.scheduling.counters import Counter
from hogwild.worker.context import LearnerContext
from hogwild.worker.replayed import FIRST_REPLAY

_SECONDS_OF_OVERHEAD = 60e-6
"""For each kernel. A step that takes longer spends most of its time on arithmetic, where a replay gains little."""
_KERNELS_FOR_A_PARAMETER = 8
"""For a step whose rehearsal has ended early."""
_FEWEST_STEPS_LEFT = 100
_SECONDS_OF_LOADING = 2.0
_LOADING_SHARE = 0.7
_SLOW_LOADING = (
    "Loading the data takes most of the time. If it fits into memory, prepare it once and pass it as a tuple of "
    "tensors. Otherwise do less for each sample, as by giving the dataset a `__getitems__` that reads a whole batch."
)


class SlownessWatch:
    def __init__(self, context: LearnerContext, parameters: int, makes_data_itself: bool) -> None:
        """A function that `makes_data_itself` may be the very work, as an agent's episodes are."""
        self._context = context
        self._row = context.counters.row
        self._fewest_kernels = _KERNELS_FOR_A_PARAMETER * parameters
        self._watches_loading = not makes_data_itself
        self._has_warned = False
        self._fastest = math.inf
        self._before = self._steps_and_seconds()

    def look(self, replayer: Replayer) -> None:
        """After a turn."""
        if self._has_warned:
            return
        steps, seconds = self._steps_and_seconds()
        if steps > self._before[0]:
            self._fastest = min(self._fastest, (seconds - self._before[1]) / (steps - self._before[0]))
        self._before = steps, seconds
        loading = self._row[Counter.DATA_SECONDS]
        is_loading = self._watches_loading and loading > _LOADING_SHARE * (loading + seconds)
        is_python = self._fastest < _SECONDS_OF_OVERHEAD * max(replayer.operations, self._fewest_kernels)
        if replayer.has_given_up and is_python and self._is_worth_it(replayer):
            self._warn(explained("The step", replayer.causes) + f"\n{_SLOW_LOADING}" * is_loading)
        elif is_loading and loading > _SECONDS_OF_LOADING:
            self._warn(_SLOW_LOADING)

    def _is_worth_it(self, replayer: Replayer) -> bool:
        fraction = self._context.fraction()
        calls = replayer.schedule.calls
        return not fraction or calls / fraction - replayer.schedule.replayed - FIRST_REPLAY >= _FEWEST_STEPS_LEFT

    def _steps_and_seconds(self) -> tuple[float, float]:
        return self._row[Counter.STEPS], self._row[Counter.MODEL_SECONDS] + self._row[Counter.UPDATE_SECONDS]

    def _warn(self, text: str) -> None:
        self._has_warned = True
        warn_caller(text, SlowStepWarning)
