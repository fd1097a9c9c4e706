"""When the nodes bring their models together while the workers train."""

import time

from hogwild.distributed.averaging import Merger

_SHARE_OF_CPU = 0.04
_SHARE_OF_TIME = 0.5
"""Waiting for the network costs the workers nothing, but the link and the caller have other work too."""
_EARLY_INTERVAL_SHARE = 0.3


class Merging:
    def __init__(self, merger: Merger | None, every: float | None) -> None:
        self._merger = merger
        self._every = every
        self._due = time.monotonic()

    @property
    def is_due(self) -> bool:
        return self._merger is not None and time.monotonic() >= self._due

    def merge(self, seconds_trained: float) -> None:
        assert self._merger is not None
        started = time.monotonic()
        cpu_before = time.process_time()
        self._merger.merge(resting=False)
        interval = self._every
        if interval is None:
            cheap = max(
                (time.process_time() - cpu_before) / _SHARE_OF_CPU, (time.monotonic() - started) / _SHARE_OF_TIME
            )
            # A young model moves fastest, and nodes that drift apart then learn features that do not match.
            interval = min(cheap, _EARLY_INTERVAL_SHARE * seconds_trained)
        self._due = started + interval
