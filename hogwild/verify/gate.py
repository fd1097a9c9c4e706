"""The gate for a speed-up that still runs the user's code. It goes by counts of steps, so that a seeded run repeats."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from hogwild.jit.refusal import Refusal, reason_of
from hogwild.jit.schedule import SpeedUpState, check_after
from hogwild.verify.observation import Observation

_FIRST_KINDS = 4
_STEPS_FOR_A_KIND = 100
_MOST_KINDS = 64
_MOST_COUNTED_KINDS = 4096
_LASTING_STEPS = 200


class Candidate(Protocol):
    """A speed-up as it was prepared for one kind of batch."""

    def change(self, thorough: bool) -> str | None:
        """What has changed so that it no longer means the same. Unless `thorough`, none of the user's code has run."""
        return None

    def wants_check(self) -> bool:
        """Before its next step, whatever the schedule says."""
        return False

    def bind(self) -> Callable:
        """The code that trains."""


class SpeedUp(Protocol):
    """It keeps no schedule and no record. Any of its methods may raise, which refuses it."""

    def kind_of(self, batch: Any) -> Hashable:
        """None for a batch that it leaves alone."""

    def prepare(self, seen: Observation) -> Candidate: ...

    def check(self, candidate: Any, seen: Observation) -> None:
        """Try it in a sandbox, and raise Refusal unless it does what the eager step does."""


@dataclass
class _Trusted:
    candidate: Candidate
    version: int


class Gate:
    def __init__(self, name: str, build: Callable[[], SpeedUp]) -> None:
        """`build` is called at the first need, so that a name which torch has dropped costs only this speed-up."""
        self.name = name
        self.closed_until: float = 0
        """The step before which it lets nothing through."""
        self.reason: str | None = None
        self._build = build
        self._speed_up: SpeedUp | None = None
        self._trusted: dict[Hashable, _Trusted] = {}
        self._admitted: list[str] = []
        self._counts: dict[str, int] = {}
        self._next_check = 0
        self._changed_at = 0
        self._backoff = 0

    @property
    def is_refused(self) -> bool:
        return self.closed_until == math.inf

    def source_for(
        self, batch: Any, steps: int, version: int, observe: Callable[[], Observation | None]
    ) -> Callable | None:
        """The trusted code for this batch, if there is any. `version` grows whenever the user's code may have run.

        `observe` begins the real eager step. It is called only if something is to be prepared or checked.
        """
        if steps < self.closed_until:
            return None
        try:
            self._speed_up = self._speed_up or self._build()
            kind = self._speed_up.kind_of(batch)
            self._drop_if_changed(kind, steps, version)
        except Exception as error:
            self.refuse(error, steps)
            return None
        trusted = self._trusted.get(kind)
        if trusted is None and not self._is_worth_preparing(kind, steps):
            return None
        if trusted is None or steps >= self._next_check or trusted.candidate.wants_check():
            seen = observe()  # an error here is the step's own
            if seen is None:
                return None
            try:
                trusted = trusted or _Trusted(self._speed_up.prepare(seen), version)
                self._speed_up.check(trusted.candidate, seen)
            except Exception as error:
                self.refuse(error, steps)
                return None
            self._trust(kind, trusted, steps)
        return trusted.candidate.bind()

    def refuse(self, error: Exception, steps: int) -> None:
        self._trusted.clear()
        self.reason = reason_of(error)
        if not isinstance(error, Refusal) or error.final:
            self.closed_until = math.inf
        else:
            self.closed_until = check_after(steps) if steps else 1  # a first step often fills a cache

    def state_dict(self) -> SpeedUpState | None:
        if not (self._admitted or self.reason or self._counts):
            return None
        return {
            "next_check": self._next_check,
            "shapes": self._admitted,
            "reason": self.reason,
            "final": self.is_refused,
            "closed_until": self.closed_until,
            "counts": self._counts,
        }

    def load_state_dict(self, state: SpeedUpState) -> None:
        """A resumed run chooses as it would have without the stop, but checks again before it trusts."""
        if "counts" not in state:  # release 0.2.0 had other speed-ups under these names
            return
        self._next_check = state["next_check"]
        self._admitted = list(state["shapes"])
        self._counts = dict(state["counts"])
        self.reason = state["reason"]
        self.closed_until = state["closed_until"]

    def _trust(self, kind: Hashable, trusted: _Trusted, steps: int) -> None:
        self._trusted[kind] = trusted
        self.reason = None
        if repr(kind) not in self._admitted:
            self._admitted.append(repr(kind))
        if steps >= self._next_check:
            self._next_check = check_after(steps)

    def _drop_if_changed(self, kind: Hashable, steps: int, version: int) -> None:
        trusted = self._trusted.get(kind)
        if trusted is None:
            return
        change = trusted.candidate.change(thorough=trusted.version != version)
        trusted.version = version
        if change is None:
            return
        del self._trusted[kind]
        # What keeps changing is prepared for ever more rarely, so that it costs next to nothing.
        is_soon = steps - self._changed_at < _LASTING_STEPS
        self.closed_until = steps + self._backoff * is_soon
        self._backoff = 2 * self._backoff + 4 if is_soon else 0
        self._changed_at = int(self.closed_until)
        if self._backoff > _LASTING_STEPS:
            self.reason = f"{change} keeps changing"

    def _is_worth_preparing(self, kind: Hashable, steps: int) -> bool:
        if kind is None or steps < self.closed_until:
            return False
        name = repr(kind)
        if name in self._admitted or not self._admitted:
            return True
        if len(self._counts) >= _MOST_COUNTED_KINDS:
            self._counts.clear()
        self._counts[name] = self._counts.get(name, 0) + 1
        is_common = self._counts[name] * _MOST_KINDS >= steps
        return is_common and len(self._admitted) < min(_MOST_KINDS, _FIRST_KINDS + steps // _STEPS_FOR_A_KIND)
