"""Asks a gate for its source, and sees to the eager step that a check begins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hogwild.verify.gate import Gate
from hogwild.verify.observation import Observation


@dataclass
class Choice:
    source: Callable | None = None
    seen: Observation | None = None
    """An eager step that was begun for a check. It is undone if there is a `source`, and else must be finished."""


def choose(gate: Gate, batch: Any, steps: int, version: int, observe: Callable[[], Observation] | None) -> Choice:
    """Without `observe`, checks wait for another batch."""
    choice = Choice()

    def observe_once() -> Observation | None:
        choice.seen = observe() if observe else None
        return choice.seen if choice.seen and choice.seen.has_loss else None

    source = gate.source_for(batch, steps, version, observe_once)
    # Undone, so that the result is the same wherever the checks fall, as they do elsewhere after a resume.
    if source and (choice.seen is None or choice.seen.undo()):
        choice.source = source
    return choice
