"""A run's seconds. They start at the first step, and stand still after the last."""

import math
import time


class RunClock:
    def __init__(self, seconds: float, limit: float | None) -> None:
        """`seconds` are those that the run had before it was resumed."""
        self.at_start = seconds
        self.started = time.monotonic()
        self.origin = self.started - seconds
        """When the seconds were 0, on the host's monotonic clock."""
        self._limit = limit or math.inf
        self._stopped_at: float | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.origin if self._stopped_at is None else self._stopped_at

    @property
    def is_out_of_time(self) -> bool:
        return self.seconds >= self._limit

    def stop_at(self, seconds: float) -> None:
        self._stopped_at = seconds
