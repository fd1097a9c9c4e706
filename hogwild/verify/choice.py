"""Asks the gates of a step in turn, with one observed eager step for all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hogwild.verify.gate import Gate
from hogwild.verify.observation import Observation


@dataclass
class Choice:
    gate: Gate | None = None
    source: Callable | None = None
    seen: Observation | None = None
    """An eager step that was begun for a check. It is undone if there is a `source`, and else must be finished."""


def choose(
    gates: Sequence[Gate[Observation]], batch: Any, steps: int, version: int, observe: Callable[[], Observation] | None
) -> Choice:
    """The first of these speed-ups that is trusted for this batch. Without `observe`, checks wait for another."""
    choice = Choice()

    def observe_once() -> Observation | None:
        if observe is None:
            return None
        choice.seen = choice.seen or observe()
        return choice.seen if choice.seen.has_loss else None

    for gate in gates:
        source = gate.source_for(batch, steps, version, observe_once)
        # Undone, so that the result is the same wherever the checks fall, as they do elsewhere after a resume.
        if source and (choice.seen is None or choice.seen.undo()):
            return Choice(gate, source, choice.seen)
        if source:
            break
    return choice
