"""A run's seconds. They stand still before the first step, while the compiler is awaited, and after the last step."""

import math
import time


class RunClock:
    def __init__(self, seconds: float, limit: float | None, stands_still: bool) -> None:
        """`seconds` are those that the run had before it was resumed."""
        self.at_start = seconds
        self.started = time.monotonic()
        self._limit = limit or math.inf
        self._stopped_at: float | None = seconds if stands_still else None
        self._origin = self.started - seconds

    @property
    def is_running(self) -> bool:
        return self._stopped_at is None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin if self._stopped_at is None else self._stopped_at

    @property
    def origin(self) -> float:
        """When the seconds were 0, on the host's monotonic clock. It is infinite while they stand still."""
        return self._origin if self.is_running else math.inf

    @property
    def is_out_of_time(self) -> bool:
        return self.seconds >= self._limit

    def start(self) -> None:
        self._origin = time.monotonic() - self.seconds
        self._stopped_at = None

    def stop_at(self, seconds: float) -> None:
        self._stopped_at = seconds
