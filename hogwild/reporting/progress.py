"""What the user sees: one bar on a terminal or in a notebook, occasional lines in a log."""

import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from hogwild.results import is_members
from hogwild.runtime.console import STREAM_ERRORS, printable, tell

_NOTEBOOK_COLUMNS = 100
_SHORTEST_BAR = 10


@dataclass
class Status:
    fraction: float
    step: int
    seconds: float
    seconds_left: float | None
    loss: float | None
    rate: float
    metrics: dict[str, float]
    logged: dict[str, float]

    def fields(self) -> list[str]:
        """The most important first; a narrow terminal drops the last."""
        named = {}
        for name, value in self.metrics.items():
            if not is_members(name):
                named[f"eval {name}" if name == "loss" or name in self.logged else name] = value
        named |= {name: value for name, value in self.logged.items() if not is_members(name)}
        scores = [f"{printable(name)} {value:.4g}" for name, value in named.items()]
        loss = [] if self.loss is None else [f"loss {self.loss:.4g}"]
        left = [] if self.seconds_left is None else [f"{tqdm.format_interval(self.seconds_left)} left"]
        return [*loss, *scores[:1], *left, f"{tqdm.format_sizeof(self.rate)} samples/s", *scores[1:]]


class _Bar(tqdm):
    """Tqdm's own monitor would leave a thread, and its own lock would fix multiprocessing's start method."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


class Display:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._notebook = type(sys.stderr).__module__.startswith("ipykernel")
        self._bar: _Bar | None = None
        self._drawn = self._next_line = 0.0
        self._metrics: dict[str, float] = {}

    def show(self, status: Status, last: bool = False) -> None:
        try:
            if self._enabled:
                self._show(status, last)
        except Exception:  # the terminal or the pipe is gone, which must not end the run
            self._bar = None

    def _show(self, status: Status, last: bool) -> None:
        if self._notebook or sys.stderr.isatty():
            if last or self._bar is None or status.seconds - self._drawn >= 0.2:
                self._drawn = status.seconds
                self._draw(status)
            return
        fresh = status.metrics is not self._metrics and status.metrics and status.seconds >= self._drawn * 1.3 + 0.5
        if not last and status.rate and (fresh or status.seconds >= max(self._next_line, 5)):
            self._drawn = status.seconds
            self._metrics = status.metrics
            self._next_line = status.seconds + min(600, max(10, status.seconds / 10))
            self.note(f"{status.fraction:4.0%}  step {status.step:,}, " + ", ".join(status.fields()))

    def note(self, text: str) -> None:
        if self._enabled:
            if self._bar is not None:
                with suppress(*STREAM_ERRORS):
                    self._bar.clear()
            tell(text)

    def summarize(self, lines: list[str]) -> None:
        self.close()
        if self._enabled:
            tell("\n".join(map(printable, lines)), stdout=True)

    def close(self) -> None:
        if self._bar is not None:
            with suppress(*STREAM_ERRORS):
                self._bar.close()
            self._bar = None

    def _draw(self, status: Status) -> None:
        if self._bar is None:
            size: dict[str, Any] = {"ncols": _NOTEBOOK_COLUMNS} if self._notebook else {"dynamic_ncols": True}
            self._bar = _Bar(total=1.0, file=sys.stderr, bar_format="{percentage:3.0f}%|{bar}| {desc}", **size)
        columns = self._bar.format_dict["ncols"] or _NOTEBOOK_COLUMNS
        fields = status.fields()
        while len(fields) > 1 and len(", ".join(fields)) + len("100%|| ") + _SHORTEST_BAR > columns:
            fields.pop()
        self._bar.n = status.fraction
        self._bar.set_description_str(", ".join(fields))
