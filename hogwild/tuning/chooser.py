"""Decides when a faster way of taking a step is trusted. It goes by counts of steps, never by the clock."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from hogwild.checkpoint.format import SpeedUpState

_EARLY_CHECKS = (32, 512, 2048)
_LONGEST_GAP = 100_000
_FIRST_SHAPES = 4
_STEPS_FOR_A_SHAPE = 400


class Choice(Enum):
    EAGER = auto()
    CHECK = auto()
    FAST = auto()


class Refusal(Exception):
    """Its text says why a speed-up is not used. One that is not `final` is tried again later."""

    def __init__(self, reason: str, final: bool = True) -> None:
        super().__init__(reason)
        self.final = final


@dataclass
class SpeedUp:
    """One learner's record of one speed-up. A check costs a few steps, so checks grow rarer as the run goes on."""

    next_check: int = 0
    shapes: list[str] = field(default_factory=list)
    """The kinds of batch that it is used for. Others go eagerly until enough steps have passed to pay for a check."""
    reason: str | None = None
    final: bool = False
    _checked: set[Hashable] = field(default_factory=set)

    def choose(self, steps: int, shape: Hashable = None) -> Choice:
        if self.final:
            return Choice.EAGER
        if steps >= self.next_check:
            return Choice.CHECK
        if self.reason:
            return Choice.EAGER
        if shape in self._checked:
            return Choice.FAST
        affordable = len(self.shapes) < _FIRST_SHAPES + steps // _STEPS_FOR_A_SHAPE
        return Choice.CHECK if affordable or repr(shape) in self.shapes else Choice.EAGER

    def check(self, steps: int, shape: Hashable, trial: Callable[[], object]) -> bool:
        """Whether the trial passes. It fails by raising."""
        self.schedule_next(steps)
        try:
            trial()
        except Exception as error:
            self.refuse(error)
            if steps == 0:  # a first step often fills a cache, or imports something
                self.next_check = 1
            return False
        self.reason = None
        self._checked.add(shape)
        self.shapes += [repr(shape)] * (repr(shape) not in self.shapes)
        return True

    def schedule_next(self, steps: int) -> None:
        """If a check is due, count it as done."""
        if steps >= self.next_check:
            self.next_check = next((each for each in _EARLY_CHECKS if each > steps), steps + min(steps, _LONGEST_GAP))

    def refuse(self, error: Exception) -> None:
        headline = str(error).strip().partition("\n")[0][:400].rstrip(".")
        self.reason = headline if isinstance(error, Refusal) else f"it raised {type(error).__name__}: {headline}"
        self.final = not isinstance(error, Refusal) or error.final


class Chooser:
    """Holds one learner's speed-ups by their names in the summary."""

    def __init__(self) -> None:
        self._speed_ups: dict[str, SpeedUp] = {}

    def __getitem__(self, name: str) -> SpeedUp:
        return self._speed_ups.setdefault(name, SpeedUp())

    def share(self, name: str, other: "Chooser") -> None:
        """Keep one record of a speed-up that several learners use together."""
        self._speed_ups[name] = other[name]

    def state_dict(self) -> dict[str, SpeedUpState]:
        return {
            name: {"next_check": each.next_check, "shapes": each.shapes, "reason": each.reason, "final": each.final}
            for name, each in self._speed_ups.items()
            if each.shapes or each.reason
        }

    def load_state_dict(self, states: dict[str, SpeedUpState]) -> None:
        """A resumed run chooses as it would have without the stop, but checks again before it trusts."""
        for name in states.keys() & self._speed_ups.keys():
            own, state = self._speed_ups[name], states[name]
            if not own.final:
                own.next_check, own.shapes = state["next_check"], list(state["shapes"])
                own.reason, own.final = state["reason"], state["final"]
