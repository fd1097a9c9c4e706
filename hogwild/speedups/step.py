"""The step that takes its gradient from the fastest source that the gate trusts, and is eager otherwise."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hogwild.checkpoint.format import SpeedUpState
from hogwild.context import active_context
from hogwild.data import batches
from hogwild.data.columns import Columns
from hogwild.runtime.process.child import tell_caller
from hogwild.scheduling.counters import Counter
from hogwild.verify.choice import choose
from hogwild.verify.gate import Candidate, Gate
from hogwild.verify.observation import Observation
from hogwild.verify.refusal import Refusal
from hogwild.verify.steps import Compute, Results, Subject, compare_steps
from hogwild.worker.gradients import Gradients
from hogwild.worker.step import EagerStep, Outcome, StepParts, clock
from hogwild.worker.update import Updater

_STEPS = int(Counter.STEPS)


@dataclass
class Unloaded:
    """An item of the data in the place of its batch, for a source that loads it in its own way."""

    item: Any
    samples: int


@dataclass
class _Repeat:
    """A source that takes batch after batch of columns without the gate being asked, until a check is due."""

    gate: Gate
    candidate: Candidate
    source: Callable
    samples: int
    until: float


class GatedStep(EagerStep):
    def __init__(self, parts: StepParts, loads_elsewhere: bool = False) -> None:
        """With `loads_elsewhere`, the sources are given `Unloaded` batches."""
        super().__init__(parts)
        self.gates: list[Gate[Observation]] = []
        """The best first."""
        self.update_gate: Gate[Gradients] | None = None
        self.stack_gate: Gate | None = None
        """Its record is saved with this step's."""
        self.version = 0
        """Grows whenever the user's code may have run, and so may have changed something."""
        self._loads_elsewhere = loads_elsewhere
        load = self.task.source.load
        self.columns = load if isinstance(load, Columns) and load.is_dense else None
        has_rates = bool(self.config.schedule or self.task.scheduler)
        self.runs_users_code = self.columns is None or has_rates
        """Between two steps."""
        self._repeat: _Repeat | None = None
        self._samples = 0
        self._fused: Callable | None = None
        self._fused_until: float = 0
        self._has_told_of_wait = False

    def load(self, item: Any) -> tuple[Any, int]:
        if self._repeat and len(item) == self._repeat.samples:
            return Unloaded(item, self._repeat.samples), self._repeat.samples
        self._repeat = None
        if self._loads_elsewhere:
            samples = len(item) if self.task.source.load else batches.count_samples(item)
            return Unloaded(item, samples), samples
        batch, self._samples = super().load(item)
        return batch, self._samples

    def begin_turn(self) -> None:
        self.version += 1
        self._repeat = None

    def is_ready(self) -> bool:
        if self._repeat or all(gate.is_ready(self.steps) for gate in self.gates):
            return True
        self.may_wait()
        return False

    def may_wait(self) -> bool:
        """For the compiler. The caller hears of it, and so does not take it for a stall."""
        self.counters.row[Counter.HEARTBEAT] = clock()
        if self.config.progress and not self._has_told_of_wait:
            self._has_told_of_wait = True
            tell_caller("Waiting for the C++ compiler, which takes about half a minute for a new model.")
        return not self.context.must_stop()

    def __call__(self, batch: Any, rate_scale: float) -> Outcome:
        repeat = self._repeat
        if self.runs_users_code:
            self.version += 1
        if repeat is not None:
            if self.counters.row[_STEPS] < repeat.until and not repeat.candidate.change(self.runs_users_code):
                return self.finish(self._run(repeat.gate, repeat.source, batch), rate_scale)
            self._repeat = None
            batch = self._loaded(batch)
        return self.finish(self._through_gates(batch), rate_scale)

    def update(self, gradients: Gradients, rate_scale: float) -> None:
        gate = self.update_gate
        if gate and self.counters.row[_STEPS] >= self._fused_until:
            self._fused = gate.source_for(None, self.steps, self.version, lambda: gradients)
            self._fused_until = gate.quiet_until(self.steps)
        if gradients.parameters is None:
            self.version += 1
        if not (self._fused and self._fused(gradients, rate_scale, self.version)):
            self.updater(gradients, rate_scale)
            self.version += 1  # an optimizer or a hook may be the user's own
            self._repeat = None

    def gradients(self, batch: Any) -> Gradients | None:
        return super().gradients(self._loaded(batch))

    def observe(self, batch: Any) -> Observation:
        self.version += 1
        is_sole_writer = self.placement.is_sole_writer
        return Observation(self.task, self.context, is_sole_writer, lambda: self._loaded(batch), self.gradients)

    def subject(self, whose: str = "") -> Subject:
        def fast_update(updater: Updater, gradients: Gradients) -> None:
            from hogwild.speedups.fused import FusedUpdate

            if not FusedUpdate(updater)(gradients, 1.0, 0):
                updater(gradients, 1.0)

        def plain_update(updater: Updater, gradients: Gradients) -> None:
            updater(gradients, 1.0)

        is_fused = self.update_gate is not None and not self.update_gate.is_refused
        return Subject(whose, self.task.model, self.updater, fast_update if is_fused else plain_update)

    def compare(self, seen: Observation, bind: Callable[[], Callable]) -> None:
        """Raises Refusal unless the source that `bind` gives, and then the update, do what the eager step does."""

        def computing(source: Callable) -> Compute:
            def compute(_: int) -> tuple[Gradients | None, Results]:
                gradients = source(seen.batch())
                results: dict[str, Tensor] = {"the random state": torch.get_rng_state()}
                for place, (name, value) in enumerate(active_context().take_logged()):
                    results[f"logged value {place + 1}, `{name}`,"] = torch.tensor(value, device="cpu")
                return gradients, results

            return compute

        try:
            compare_steps([self.subject()], seen, computing(self.gradients), lambda: computing(bind()))
        except SourceError as error:
            raise error.__cause__ or Refusal("its loss is not finite", final=False) from None

    def state_dict(self) -> dict[str, SpeedUpState]:
        states: dict[str, SpeedUpState] = {}
        for gate in self._all_gates():
            state = gate.state_dict()
            if state:
                states[gate.name] = state
        return states

    def load_state_dict(self, states: dict[str, SpeedUpState]) -> None:
        for gate in self._all_gates():
            if gate.name in states:
                gate.load_state_dict(states[gate.name])

    def close(self) -> None:
        for gate in self.gates:
            gate.close()

    def _all_gates(self) -> list[Gate]:
        return [gate for gate in (self.update_gate, *self.gates, self.stack_gate) if gate]

    def _through_gates(self, batch: Any) -> Gradients | None:
        steps = self.steps
        choice = choose(self.gates, batch, steps, self.version, lambda: self.observe(batch))
        if choice.gate is None or choice.source is None:
            return choice.seen.gradients if choice.seen else self.gradients(batch)
        if choice.seen and not isinstance(batch, Unloaded):
            batch = choice.seen.batch()
        candidate = choice.gate.candidate
        if self.columns and candidate and candidate.is_recorded:
            asked = self.gates[: self.gates.index(choice.gate) + 1]
            until = min((gate.quiet_until(steps) for gate in asked), default=math.inf)
            self._repeat = _Repeat(choice.gate, candidate, choice.source, self._samples, until)
        return self._run(choice.gate, choice.source, batch)

    def _run(self, gate: Gate, source: Callable, batch: Any) -> Gradients | None:
        try:
            return source(batch)
        except SourceError as error:
            self._repeat = None
            self.context.pending.clear()
            failure = error.__cause__
        gradients = self.gradients(batch)  # if the batch is at fault, this raises torch's own error
        if isinstance(failure, Exception):
            gate.refuse(failure, self.steps)
        return gradients

    def _loaded(self, batch: Any) -> Any:
        return super().load(batch.item)[0] if isinstance(batch, Unloaded) else batch


class SourceError(Exception):
    """A source has no gradient for this batch, so the eager step takes it. One with a cause refuses the speed-up."""
