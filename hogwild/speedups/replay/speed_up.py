"""Takes the replayed step through the gate."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from hogwild.speedups.graph.recording import Recording, StepRecorder
from hogwild.speedups.replay.program import replay_of
from hogwild.speedups.replay.source import RecordedSource
from hogwild.speedups.step import GatedStep
from hogwild.verify.gate import Candidate
from hogwild.verify.observation import Observation


@dataclass
class Replay(Candidate):
    recording: Recording
    step: GatedStep
    has_bags: bool
    is_recorded = True

    def change(self, thorough: bool) -> str | None:
        return self.recording.change(thorough)

    def bind(self) -> Callable:
        return RecordedSource(self.recording, replay_of(self.recording.graph), self.step.columns, self.has_bags)


class Replaying:
    def __init__(self, step: GatedStep) -> None:
        self._step = step
        self._recorder = StepRecorder(step)

    def kind_of(self, batch: Any) -> Hashable:
        return self._recorder.kind_of(batch)

    def prepare(self, seen: Observation) -> Replay:
        return Replay(self._recorder.record(seen), self._step, self._recorder.has_bags)

    def check(self, candidate: Replay, seen: Observation) -> None:
        seen.refuse_what_needs_python()
        self._step.compare(seen, candidate.bind)
