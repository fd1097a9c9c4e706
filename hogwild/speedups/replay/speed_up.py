"""Takes the replayed step through the gate."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from hogwild.speedups.convolution.layout import ChannelsLast
from hogwild.speedups.convolution.sizes import has_small_convolutions
from hogwild.speedups.graph.recording import Recording, StepRecorder
from hogwild.speedups.replay.program import Program, replay_of
from hogwild.speedups.replay.source import RecordedSource
from hogwild.speedups.step import GatedStep
from hogwild.verify.gate import Candidate
from hogwild.verify.observation import Observation


@dataclass
class Replay(Candidate):
    recording: Recording
    step: GatedStep
    has_bags: bool
    build_program: Callable[[], Program]
    is_recorded = True

    def change(self, thorough: bool) -> str | None:
        return self.recording.change(thorough)

    def bind(self) -> Callable:
        return RecordedSource(self.recording, self.build_program(), self.step.columns, self.has_bags)


class Replaying:
    def __init__(self, step: GatedStep) -> None:
        self._step = step
        self._recorder = StepRecorder(step)
        self._is_convolutional = has_small_convolutions(step.task.model)

    def kind_of(self, batch: Any) -> Hashable:
        return self._recorder.kind_of(batch)

    def prepare(self, seen: Observation) -> Replay:
        recording = self._recorder.record(seen, ChannelsLast if self._is_convolutional else nullcontext)
        return Replay(recording, self._step, self._recorder.has_bags, replay_of(recording.graph))

    def check(self, candidate: Replay, seen: Observation) -> None:
        seen.refuse_what_needs_python()
        self._step.compare(seen, candidate.bind)
