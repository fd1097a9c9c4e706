"""A step that is not replayed may still take its gradient from a faster source, once a gate trusts that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hogwild.context import active_context
from hogwild.data import batches
from hogwild.jit.schedule import SpeedUpState
from hogwild.jit.update.gradients import Gradients
from hogwild.verify.choice import choose
from hogwild.verify.gate import Gate
from hogwild.verify.observation import Observation
from hogwild.verify.steps import Compute, Results, Subject, compare_steps
from hogwild.worker.replayed import Unloaded
from hogwild.worker.step import LossStep, Outcome, StepParts


class SourceError(Exception):
    """A source has no gradient for this batch, so the eager step takes it. One with a cause refuses the speed-up."""


class GatedStep(LossStep):
    def __init__(self, parts: StepParts, loads_elsewhere: bool = False) -> None:
        """With `loads_elsewhere`, the source is given `Unloaded` batches."""
        super().__init__(parts)
        self.gate: Gate | None = None
        self.stack_gate: Gate | None = None
        """Its record is saved with this step's."""
        self._loads_elsewhere = loads_elsewhere

    def load(self, item: Any) -> tuple[Any, int]:
        if not self._loads_elsewhere:
            return super().load(item)
        samples = len(item) if self.task.source.load else batches.count_samples(item)
        return Unloaded(item, samples), samples

    def run_unreplayed(self, batch: Any, rate_scale: float) -> Outcome:
        if self.gate is None or (self.replay and not self.replay.replayer.has_given_up):
            return self.run_eagerly(batch, rate_scale)
        self.note_eager_call()
        choice = choose(self.gate, batch, self.steps, self.version, lambda: self.observe(batch))
        if choice.source is None:
            return self.finish(choice.seen.gradients if choice.seen else self.gradients(batch), rate_scale)
        if choice.seen and not isinstance(batch, Unloaded):
            batch = choice.seen.batch()
        return self.finish(self._run(self.gate, choice.source, batch), rate_scale)

    def gradients(self, batch: Any) -> Gradients | None:
        return super().gradients(self._loaded(batch))

    def observe(self, batch: Any) -> Observation:
        self.version += 1
        is_sole_writer = self.placement.is_sole_writer
        return Observation(self.task, self.context, is_sole_writer, lambda: self._loaded(batch), self.gradients)

    def subject(self, whose: str = "") -> Subject:
        return Subject(whose, self.task.model, self.updater.named)

    def compare(self, seen: Observation, source: Callable) -> None:
        """Raises Refusal unless the source does what the eager step does."""

        def computing(source: Callable) -> Compute:
            def compute(_: int) -> tuple[Gradients | None, Results]:
                gradients = source(seen.batch())
                results: dict[str, Tensor] = {"the random state": torch.get_rng_state()}
                for index, (name, value) in enumerate(active_context().take_logged()):
                    results[f"logged value {index + 1}, `{name}`,"] = torch.tensor(value, device="cpu")
                return gradients, results

            return compute

        compare_steps([self.subject()], seen, computing(self.gradients), lambda: computing(source))

    def state_dict(self) -> dict[str, SpeedUpState]:
        states = {gate.name: gate.state_dict() for gate in (self.gate, self.stack_gate) if gate}
        return super().state_dict() | {name: state for name, state in states.items() if state}

    def load_state_dict(self, states: dict[str, SpeedUpState]) -> None:
        super().load_state_dict(states)
        for gate in (self.gate, self.stack_gate):
            if gate and gate.name in states:
                gate.load_state_dict(states[gate.name])

    def _run(self, gate: Gate, source: Callable, batch: Any) -> Gradients | None:
        try:
            return source(batch)
        except SourceError as error:
            self.context.pending.clear()
            failure = error.__cause__
        gradients = self.gradients(batch)  # if the batch is at fault, this raises torch's own error
        if isinstance(failure, Exception):
            gate.refuse(failure, self.steps)
        return gradients

    def _loaded(self, batch: Any) -> Any:
        return self.load_now(batch.item)[0] if isinstance(batch, Unloaded) else batch
