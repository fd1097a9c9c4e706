"""The one gate that every speed-up passes. It goes by counts of steps, so that a seeded run repeats."""

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, Protocol, TypeVar

from hogwild.checkpoint.format import SpeedUpState
from hogwild.verify.refusal import Refusal

Seen = TypeVar("Seen", contravariant=True)
_EARLY_CHECKS = (32, 512)
_CHECK_GROWTH = 4
_LONGEST_GAP = 100_000
_FEWEST_BATCHES = 3
_FIRST_KINDS = 4
_STEPS_FOR_A_KIND = 100
_MOST_COUNTED_KINDS = 4096
_LASTING_STEPS = 200
_POLL_SECONDS = 0.05
_UNCHECKED = "too few batches of one shape came after it was prepared"


class State(Enum):
    """That of one kind of batch."""

    WAITING = auto()
    """It is too early for it, or such batches are too rare."""
    PREPARING = auto()
    """It exists, and awaits the compiler or its check."""
    TRUSTED = auto()
    REFUSED = auto()


class Candidate(Protocol):
    """A speed-up as it was prepared for one kind of batch."""

    is_recorded: bool = False
    """Whether it was made from one batch, so that only another can check it."""

    def is_ready(self) -> bool:
        return True

    def change(self, thorough: bool) -> str | None:
        """What has changed so that it no longer means the same. Unless `thorough`, none of the user's code has run."""
        return None

    def wants_check(self) -> bool:
        """Before its next step, whatever the schedule says."""
        return False

    def bind(self) -> Callable:
        """The code that trains, on the memory that the model has now: a sandbox's, or the real."""

    def close(self) -> None:
        return


class SpeedUp(Protocol[Seen]):
    """It keeps no schedule and no record. Any of its methods may raise, which refuses it."""

    def kind_of(self, batch: Any) -> Hashable:
        """None for a batch that it leaves alone."""

    def prepare(self, seen: Seen) -> Candidate: ...

    def check(self, candidate: Any, seen: Seen) -> None:
        """Try it in a sandbox, and raise Refusal unless it does what the eager step does."""


@dataclass(frozen=True)
class Policy:
    first_step: int = 0
    least_batches: int = 1
    """How often a kind of batch must be expected to come again. The first needs less if most batches are like it."""
    least_share: float = 1 / 64
    most_kinds: int = 64
    required: str | None = None
    """If the user has asked for it: the error, with a place for the reason, in case it never works."""
    outlook: Callable[[], float] = lambda: 1.0
    """How many times the steps so far are expected to follow."""


@dataclass
class _Entry:
    candidate: Candidate
    version: int
    source: Callable | None = None


class Gate(Generic[Seen]):
    def __init__(
        self,
        name: str,
        build: Callable[[], SpeedUp[Seen]],
        policy: Policy,
        may_wait: Callable[[], bool] = lambda: False,
    ) -> None:
        """`build` is called at the first need, so that a name which torch has dropped costs only this speed-up."""
        self.name = name
        self._build = build
        self._policy = policy
        self._may_wait = may_wait
        self._speed_up: SpeedUp[Seen] | None = None
        self._entries: dict[Hashable, _Entry] = {}
        self._admitted: list[str] = []
        self._prepared_at: dict[str, int] = {}
        self._counts: dict[str, int] = {}
        self.closed_until: float = policy.first_step
        """The step before which it lets nothing through."""
        self._next_check = 0
        self._backoff = 0
        self._has_run = False
        self._is_resumed = False
        self.reason: str | None = None
        self.candidate: Candidate | None = None
        """That of the last source that it gave out."""

    @property
    def is_refused(self) -> bool:
        return self.closed_until == math.inf

    @property
    def kinds(self) -> int:
        return len(self._admitted)

    def state(self, kind: Hashable) -> State:
        if self.is_refused:
            return State.REFUSED
        if kind not in self._entries:
            return State.WAITING
        return State.TRUSTED if self._entries[kind].source else State.PREPARING

    def quiet_until(self, steps: int) -> float:
        """Before this step, it would answer for the same kind of batch as it has just done."""
        if steps < self.closed_until:
            return self.closed_until
        return self._next_check if self.candidate else steps

    def is_ready(self, steps: int) -> bool:
        """False while a candidate awaits the compiler."""
        try:
            return all(entry.source or entry.candidate.is_ready() for entry in self._entries.values())
        except Exception as error:
            self.refuse(error, steps)
            return True

    def source_for(self, batch: Any, steps: int, version: int, observe: Callable[[], Seen | None]) -> Callable | None:
        """The trusted code for this batch, if there is any. `version` grows whenever the user's code may have run.

        `observe` begins the real eager step. It is called only if something is to be prepared or checked.
        """
        self.candidate = None
        if steps < self.closed_until:
            return None
        try:
            self._speed_up = self._speed_up or self._build()
            kind = self._speed_up.kind_of(batch)
            self._drop_if_changed(kind, steps, version)
        except Exception as error:
            self.refuse(error, steps)
            return None
        if self._is_resumed and kind is not None and repr(kind) not in self._admitted:
            kind = self._kind_as_before(self._speed_up, batch, steps, observe())
        state = self.state(kind)
        if state is State.WAITING and not self._is_worth_preparing(kind, steps):
            return None
        if state is not State.TRUSTED or steps >= self._next_check or self._entries[kind].candidate.wants_check():
            seen = observe()  # an error here is the step's own
            if seen is None:
                return None
            try:
                self._advance(self._speed_up, seen, steps, version, batch)
            except Exception as error:
                self.refuse(error, steps)
                return None
            kind = self._speed_up.kind_of(batch)
        if self.state(kind) is not State.TRUSTED:
            return None
        self.candidate = self._entries[kind].candidate
        return self._entries[kind].source

    def refuse(self, error: Exception, steps: int) -> None:
        self.close()
        self.reason = _reason_of(error)
        if not isinstance(error, Refusal) or error.final:
            self.closed_until = math.inf
        elif error.retry_at:
            self.closed_until = error.retry_at
        else:
            self.closed_until = _check_after(steps) if steps else 1  # a first step often fills a cache
        if self._policy.required and not self._has_run and (steps or self.is_refused):
            raise ValueError(self._policy.required.format(self.reason)) from error

    def close(self) -> None:
        for entry in self._entries.values():
            entry.candidate.close()
        self._entries.clear()
        self.candidate = None

    def state_dict(self) -> SpeedUpState | None:
        if not (self._admitted or self.reason or self._next_check or self._counts):
            return None
        return {
            "next_check": self._next_check,
            "shapes": self._admitted,
            "reason": self.reason,
            "final": self.is_refused,
            "closed_until": self.closed_until,
            "counts": self._counts,
            "backoff": self._backoff,
            "prepared_at": self._prepared_at,
        }

    def load_state_dict(self, state: SpeedUpState) -> None:
        """A resumed run chooses as it would have without the stop, but checks again before it trusts."""
        if "counts" not in state:  # release 0.2.0 had other speed-ups under these names
            return
        self._next_check = state["next_check"]
        self._admitted = list(state["shapes"])
        self._counts = dict(state["counts"])
        self._backoff = state.get("backoff", 0)
        self._prepared_at = dict(state.get("prepared_at", {}))
        self._is_resumed = bool(self._admitted)
        if not self._policy.required:
            self.reason = state["reason"]
            self.closed_until = state["closed_until"]

    def _kind_as_before(self, speed_up: SpeedUp[Seen], batch: Any, steps: int, seen: Seen | None) -> Hashable:
        """A resumed speed-up must prepare once, to learn again which lengths do not matter to a batch's kind."""
        if seen is None:
            return None
        self._is_resumed = False
        try:
            speed_up.prepare(seen).close()
            return speed_up.kind_of(batch)
        except Exception as error:
            self.refuse(error, steps)
            return None

    def _advance(self, speed_up: SpeedUp[Seen], seen: Seen, steps: int, version: int, batch: Any) -> None:
        """From waiting to preparing, and from there to trusted."""
        entry = self._entries.get(speed_up.kind_of(batch))
        if entry is None:
            entry = _Entry(speed_up.prepare(seen), version)
            self._is_resumed = False
            kind = speed_up.kind_of(batch)  # preparing may have shown that some length does not matter
            self._entries[kind] = entry
            if repr(kind) not in self._admitted:
                self._admitted.append(repr(kind))
                self._prepared_at[repr(kind)] = steps
                if entry.candidate.is_recorded:
                    self.reason = None if self._has_run else _UNCHECKED
                    return
        while not entry.candidate.is_ready():  # a resumed run that finds the cache empty
            if not self._may_wait():
                return
            time.sleep(_POLL_SECONDS)
        speed_up.check(entry.candidate, seen)
        entry.source = entry.candidate.bind()
        self._has_run = True
        self.reason = None
        if steps >= self._next_check:
            self._next_check = _check_after(steps)

    def _drop_if_changed(self, kind: Hashable, steps: int, version: int) -> None:
        entry = self._entries.get(kind)
        if entry is None:
            return
        change = entry.candidate.change(thorough=entry.version != version)
        entry.version = version
        if change is None:
            return
        self._entries.pop(kind).candidate.close()
        self._admitted.remove(repr(kind))
        # What keeps changing is prepared for ever more rarely, so that it costs next to nothing.
        if steps - self._prepared_at.pop(repr(kind), 0) < _LASTING_STEPS:
            self.closed_until = steps + self._backoff
            self._backoff = 2 * self._backoff + 4
        else:
            self._backoff = 0
        if self._backoff > _LASTING_STEPS:
            raise Refusal(f"{change} keeps changing", retry_at=steps + self._backoff)

    def _is_worth_preparing(self, kind: Hashable, steps: int) -> bool:
        if kind is None or steps < self.closed_until:
            return False
        name = repr(kind)
        policy = self._policy
        if name in self._admitted or (not self._admitted and (policy.required or policy.least_batches == 1)):
            return True
        if len(self._counts) >= _MOST_COUNTED_KINDS:
            self._counts.clear()
        count = self._counts.get(name, 0) + 1
        self._counts[name] = count
        if count < min(policy.least_batches, _FEWEST_BATCHES):
            return False
        if not self._admitted and 2 * count >= sum(self._counts.values()):
            return True
        outlook = policy.outlook()
        is_common = count >= policy.least_share * steps and count * outlook >= policy.least_batches
        affordable = _FIRST_KINDS + steps * max(1.0, outlook) // _STEPS_FOR_A_KIND
        return is_common and len(self._admitted) < min(policy.most_kinds, affordable)


def _check_after(steps: int) -> int:
    later = steps + min((_CHECK_GROWTH - 1) * steps, _LONGEST_GAP)
    return next((early for early in _EARLY_CHECKS if early > steps), later)


def _reason_of(error: Exception) -> str:
    headline = str(error).strip().partition("\n")[0][:400].rstrip(".")
    if isinstance(error, Refusal):
        return headline
    if isinstance(error, ImportError) or (isinstance(error, AttributeError) and "torch" in headline):
        return f"it needs something that this version of torch or llvmlite lacks ({headline})"
    return f"it raised {type(error).__name__}: {headline}"
