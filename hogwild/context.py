"""`current_worker`: what the user's functions can learn about the run that calls them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hogwild.jit import seams


@dataclass(frozen=True)
class Worker:
    """Tells a function which worker calls it, and how far the run has come."""

    rank: int
    count: int
    member: int | None = 0
    """None only while an ensemble is evaluated as a whole."""
    epoch: int = 0
    seed: int = 0
    """Differs between workers, members and epochs, and repeats in a seeded run."""
    _settings: Mapping[str, object] | None = field(default=None, repr=False, compare=False)

    @property
    def settings(self) -> dict[str, Any]:
        """This member's dict in `members=[...]`, or an empty one. It is a copy, so changing it changes nothing."""
        return copy.deepcopy(dict(self._settings or {}))

    @property
    def step(self) -> int:
        """The steps that this model has taken, over all its workers."""
        return _live(_step)

    @property
    def progress(self) -> float:
        """From 0 to 1, as `schedule` sees it."""
        return _live(_progress)

    def log(self, **values: Any) -> None:
        """Numbers to average, for the bar, the metrics and `Evaluation.train`."""
        log(values)


class Context:
    """Answers for `current_worker`. This one stands still; a learner's follows its counters."""

    def __init__(self, worker: Worker, step: Any = 0, progress: Any = 0.0) -> None:
        self._worker = worker
        self._step = step
        self._progress = progress

    @property
    def worker(self) -> Worker:
        return self._worker

    @property
    def step(self) -> int:
        return self._step

    @property
    def progress(self) -> float:
        return self._progress

    def log(self, values: Mapping[str, Any]) -> None:
        """Nothing is being trained, so there is nothing to log to."""

    def take_logged(self) -> list[tuple[str, float]]:
        """In a trial: what the step has logged."""
        return []

    def frozen(self) -> "Context":
        """For a trial step, which sees the run stand still and whose logs go nowhere."""
        return self

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = activate(self)
        try:
            yield
        finally:
            activate(outer)


_active = Context(Worker(0, 1))


def active_context() -> Context:
    return _active


def activate(context: Context) -> Context:
    """Returns the one that was active."""
    global _active
    outer = _active
    _active = context
    return outer


def current_worker() -> Worker:
    """The worker that runs this code. Outside a run it is rank 0 of 1, and its `log` does nothing."""
    if not seams.this_thread.rehearsal:
        return _active.worker
    return replace(_active.worker, **{name: _live(read) for name, read in _FIELDS.items()})


def log(values: Mapping[str, Any]) -> None:
    rehearsal = seams.this_thread.rehearsal
    if not rehearsal:
        _active.log(values)
    elif values:
        is_single = {name: hasattr(value, "numel") and value.numel() == 1 for name, value in values.items()}
        rehearsal.later(
            log, {name: rehearsal.number_of(value) if is_single[name] else value for name, value in values.items()}
        )


def _live(read: Callable[[], Any]) -> Any:
    """A replay reads it anew."""
    rehearsal = seams.this_thread.rehearsal
    return rehearsal.live(read) if rehearsal else read()


def _step() -> int:
    return _active.step


def _progress() -> float:
    return _active.progress


def _field(name: str) -> Any:
    return getattr(_active.worker, name)


_FIELDS = {name: partial(_field, name) for name in ("rank", "count", "member", "epoch", "seed")}
