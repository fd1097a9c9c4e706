"""When to record and when to check. It goes by counts of calls and never by the clock, so that a seeded run repeats."""

import math
from collections.abc import Iterable
from typing import NotRequired, TypedDict

FIRST_CALL = 2
"""The first call fills caches and creates the optimizer's state. The second shows that its shapes come again."""
_EARLY_CHECKS = (32, 512)
_CHECK_GROWTH = 4
_LONGEST_GAP = 100_000
_SIGHTINGS = 6
"""A recording costs dozens of eager calls. A path that has come this often is likely to repay that."""
_FIRST_RECORDINGS = 8
_CALLS_FOR_A_RECORDING = 24
_RARITY = 50
_REPLAYS_FOR_A_RECORDING = 120
"""A kind that comes less than once in `_RARITY` calls is recorded only when so many replays have saved the time."""
MOST_RECORDINGS = 256
_MOST_COUNTED = 4096
_PATIENCE = 128
_FREE_REPEATS = 4
_LASTING_CALLS = 100


class SpeedUpState(TypedDict):
    next_check: int
    shapes: list[str]
    """The kinds of call that it was prepared for."""
    reason: str | None
    final: bool
    closed_until: NotRequired[float]
    counts: NotRequired[dict[str, int]]
    """How often each other kind has come."""
    calls: NotRequired[int]
    replayed: NotRequired[int]
    recordings: NotRequired[int]
    idle: NotRequired[float]
    has_missed: NotRequired[bool]
    allows_winograd: NotRequired[bool]


def check_after(calls: int) -> int:
    later = calls + min((_CHECK_GROWTH - 1) * calls, _LONGEST_GAP)
    return next((early for early in _EARLY_CHECKS if early > calls), later)


class Schedule:
    """A *key* names a kind of call, and the decisions that Python has taken in it so far."""

    def __init__(self, first_call: int, is_eager_to_start: bool) -> None:
        self.calls = 0
        self.replayed = 0
        self.first_call = first_call
        self.closed_until: float = max(0, first_call - 1)
        """One call before the first is looked at, to see whether its kind comes again."""
        self.next_check = check_after(first_call)
        self.idle = 0.0
        """How much has been wasted since the last replay, in calls that had to be taken back."""
        self.allows_winograd = True
        self._is_eager_to_start = is_eager_to_start
        self.refusals_to_close = 1 if is_eager_to_start else 2
        self._admitted: set[str] = set()
        self._recordings = 0
        self._has_missed = False
        self._counts: dict[str, int] = {}
        self._refusals: dict[str, int] = {}
        self._repeats: dict[str, tuple[int, int, int]] = {}

    @property
    def has_lost_patience(self) -> bool:
        return self.idle >= _PATIENCE

    def wants(self, key: str, was_costly: bool) -> bool:
        """Counts a call that no recording serves. It `was_costly` if one was tried."""
        if key in self._admitted:
            self.idle += 1
            return self._may_repeat(key)
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
        count = self._counts.get(key, 0) + 1
        self._counts[key] = count
        self.idle += (4 if count == 1 else 1) if was_costly else 0.25
        self._has_missed |= was_costly
        if self._has_missed and not was_costly and self.replayed <= self._recordings:
            return False  # its guards have never held twice, and those of another kind would do no better
        is_rare = count * _RARITY < self.calls
        earned = self.replayed // _REPLAYS_FOR_A_RECORDING if is_rare else self.calls // _CALLS_FOR_A_RECORDING
        affordable = min(MOST_RECORDINGS, _FIRST_RECORDINGS + earned)
        return count >= self._sightings_needed() and self._recordings < affordable and self.calls > self.first_call

    def knows_form_of(self, key: str) -> bool:
        """Whether arguments that differ at most in their shapes have come before."""
        form = key.partition(" ")[0]
        return any(known.startswith(form) for known in (*self._counts, *self._admitted))

    def first_unknown(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if key not in self._admitted), None)

    def admit(self, keys: list[str], wanted: str) -> None:
        self._recordings += keys[-1] not in self._admitted
        self._admitted.update(keys)
        self._counts.pop(wanted, None)
        times, _, replayed = self._repeats.get(wanted, (0, 0, 0))
        has_lasted = self.replayed - replayed >= _LASTING_CALLS
        self._repeats[wanted] = 1 if has_lasted else times + 1, self.calls, self.replayed

    def postpone(self, key: str) -> None:
        """After a refusal. The first may be due to a cache that was being filled."""
        refusals = self._refusals.get(key, 0)
        self._refusals[key] = refusals + 1
        self._counts[key] = 2 - 4**refusals
        self._repeats[key] = _FREE_REPEATS + 2 * refusals, self.calls, self.replayed

    def close(self, for_good: bool = False) -> None:
        self.closed_until = math.inf if for_good else _CHECK_GROWTH * self.calls + _EARLY_CHECKS[-1]
        self.idle = 0.0

    def state_dict(self, reason: str | None) -> SpeedUpState:
        return {
            "next_check": self.next_check,
            "shapes": sorted(self._admitted),
            "reason": reason,
            "final": self.closed_until == math.inf,
            "closed_until": self.closed_until,
            "counts": dict(self._counts),
            "calls": self.calls,
            "replayed": self.replayed,
            "recordings": self._recordings,
            "idle": self.idle,
            "has_missed": self._has_missed,
            "allows_winograd": self.allows_winograd,
        }

    def load_state_dict(self, state: SpeedUpState) -> None:
        self.next_check = state["next_check"]
        self._admitted = set(state["shapes"])
        self._counts = dict(state["counts"])
        self.calls = state["calls"]
        self.replayed = state["replayed"]
        self._recordings = state["recordings"]
        self.idle = state["idle"]
        self._has_missed = state["has_missed"]
        self.allows_winograd = state["allows_winograd"]
        if not self._is_eager_to_start:
            self.closed_until = state["closed_until"]

    def _sightings_needed(self) -> int:
        """More where there are many kinds, since each is then rare, and where no recording has served twice."""
        if not self._admitted:
            return 1 if self._is_eager_to_start else 2
        return _SIGHTINGS + self._recordings // 2 if self.replayed > self._recordings else 4 * _SIGHTINGS

    def _may_repeat(self, key: str) -> bool:
        """What keeps changing is recorded ever more rarely, so that it costs next to nothing."""
        times, at, _ = self._repeats.get(key, (0, 0, 0))
        return times < _FREE_REPEATS or self.calls - at >= 8 << (times - _FREE_REPEATS)
