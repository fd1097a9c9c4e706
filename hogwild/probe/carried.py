"""Tells state that a step carries over to the next step from scratch space, which it only overwrites.

One batch is trained twice in a sandbox: from an earlier private state, and from the present one. If both trials end
alike, the step does not depend on what the steps between have left.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hogwild.data import batches
from hogwild.jit.check.comparison import Effect
from hogwild.jit.check.side_effects import CallWatch
from hogwild.model.attributes import parts_of
from hogwild.probe.staleness import is_library_optimizer
from hogwild.probe.step_state import StepState, is_alike
from hogwild.runtime import internals, randomness
from hogwild.runtime.serialization.reachable import Node
from hogwild.verify.copies import ModelCopies
from hogwild.worker.step import LossStep, Outcome, UpdateObserver

_FIRST_LOOKS = (1, 2, 4)
_FIRST_TRIALS = 6
"""A running maximum looks like scratch space whenever the last batch has raised it."""
_LOOKING_SHARE = 0.005
_LARGEST_TRIED = 1 << 28
_RATE = "the learning rate"


@dataclass(frozen=True)
class Carried:
    name: str
    obstacle: str | None = None
    """Why no trial could be made, so that it may as well be scratch space."""


@dataclass(frozen=True)
class _Ending:
    """Of one trial."""

    state: StepState
    differing: list[str]
    """The names of what differs from the trial before."""
    rates: list[float]
    effect: Effect


class _UsersCode(UpdateObserver):
    """Watches the calls of a step, without those of its update."""

    def __init__(self) -> None:
        self.outside_call: str | None = None
        self._calls = CallWatch(lambda _: False, self._note)
        self._stack = ExitStack()

    def _note(self, what: str, has_effect: bool) -> None:
        if has_effect and not self.outside_call:
            self.outside_call = what

    def before_update(self, optimizers: Sequence[Optimizer]) -> None:
        self._stack.close()

    def after_update(self) -> None:
        self._stack.close()
        self._stack.enter_context(self._calls.active())

    @contextmanager
    def watched(self) -> Iterator[None]:
        with self._stack:
            self._stack.enter_context(self._calls.active())
            yield


class StateWatch:
    """Build it before the learner's first step."""

    def __init__(self, step: LossStep) -> None:
        self._step = step
        self._model = step.task.model
        self._optimizers = step.updater.optimizers if step.config.has_own_step else []
        self._copied: set[int] = set()
        self._first_step = step.steps
        self._tried: set[str] = set()
        self._trials = 0
        self._next_trial = 0
        self._next_look = 0.0
        self._changed: list[str] = []
        self.found: Carried | None = None
        self.forget_changes()

    @property
    def wants_trial(self) -> bool:
        return bool(self._changed) and self.found is None

    @property
    def steps_until_look(self) -> int | None:
        done = self._step.steps - self._first_step
        return next((look - done for look in _FIRST_LOOKS if look > done), None)

    def forget_changes(self) -> None:
        """Compare with the state as it is now, as after the caller has changed it."""
        self._earlier = self._snapshot()
        self._earlier_rates = self._rates()

    def look(self) -> None:
        """Between two steps."""
        started = time.monotonic()
        done = self._step.steps - self._first_step
        if self.found or self._changed or not (done in _FIRST_LOOKS or (done and started >= self._next_look)):
            return
        changed = self._earlier.snapshot.changes()
        names = [change.name for change in changed]
        names += [_RATE] if self._rates() != self._earlier_rates else []
        large = [node for node in changed if isinstance(node, Node) and id(node.value) in self._earlier.uncopied]
        if self._earlier.iterators:
            self.found = Carried(self._earlier.iterators[0], "it is an iterator")
        elif sum(node.value.nbytes for node in large) > _LARGEST_TRIED:
            self.found = Carried(large[0].name, "it is too large to copy")
        elif large:
            self._copied.update(id(node.value) for node in large)
            self.forget_changes()
            self._changed = names
        elif done >= self._next_trial or not self._tried.issuperset(names):
            self._changed = names
        self._next_look = started + (time.monotonic() - started) / _LOOKING_SHARE

    def step_and_try(self, batch: Any, rate_scale: float) -> Outcome:
        """The real step, and then the trials."""
        try:
            copy = batches.deep_copy(batch)  # a step may change its batch
        except Exception:
            self.found = Carried(self._changed[0], "a batch cannot be copied")
            return self._step.run_eagerly(batch, rate_scale)
        after_first_step = self._snapshot() if self._step.steps == self._first_step + 1 else None
        code = _UsersCode()
        with code.watched(), self._step.observed_by(code):
            outcome = self._step.run_eagerly(batch, rate_scale)
        present = self._snapshot()
        obstacle = code.outside_call or self._obstacle(present)
        if (
            obstacle and after_first_step and not after_first_step.snapshot.changes()
        ):  # the first step has filled a cache
            self._changed = []
            self.forget_changes()
            return outcome
        self.found = Carried(self._changed[0], obstacle) if obstacle else self._try(copy, present)
        self._trials += 1
        if self._trials >= _FIRST_TRIALS:
            self._tried.update(self._changed)
            self._changed = []
            self._next_trial = 4 * (self._step.steps - self._first_step)
            self.forget_changes()
        return outcome

    def _obstacle(self, present: StepState) -> str | None:
        for name in present.iterators + present.foreign_memory:
            return f"`{name}` could not be put back"
        for optimizer in self._optimizers:
            values = [value for state in optimizer.state.values() for value in state.values()]
            if not is_library_optimizer(optimizer) or any(isinstance(value, list | dict) for value in values):
                return f"the state of {type(optimizer).__name__} could not be put back"
        return None

    def _try(self, batch: Any, present: StepState) -> Carried | None:
        buffers = [name for name, _ in self._model.named_buffers()]
        leaves = [tensor for tensor in present.shared_tensors if tensor.requires_grad]
        sandbox = ModelCopies({"": self._model}, leaves, buffers, self._optimizers)
        shared = {tensor: tensor.detach().clone() for tensor in present.shared_tensors + self._earlier.shared_tensors}
        generators = [(generator, randomness.state_of(generator)) for generator in present.generators]

        def put_back(state: StepState) -> None:
            state.snapshot.restore()
            for generator, generator_state in generators:
                randomness.load_state(generator, generator_state)

        def trial(state: StepState, rates: list[float], before: _Ending | None = None) -> _Ending:
            endings = []

            def step() -> dict[str, Tensor]:
                put_back(state)
                for group, rate in zip(self._groups(), rates, strict=False):
                    group["lr"] = rate
                with _private_copies(shared):
                    self._step.rehearse(batches.deep_copy(batch))
                    written = {str(index): tensor.detach() for index, tensor in enumerate(shared)}
                is_equal = partial(is_alike, shared=self._models_tensors())
                differing = before.state.snapshot.changes(is_equal) if before else []
                names = sorted((change.name for change in differing), key=lambda name: name.count("."))
                endings.append((self._snapshot(), names, self._rates()))
                return written

            try:
                effect = sandbox.experiment(step)(0)
            finally:
                put_back(present)
            return _Ending(*endings[0], effect)

        try:
            from_earlier = trial(self._earlier, self._earlier_rates)
            from_present = trial(present, self._rates(), from_earlier)
        except Exception as error:
            return Carried(self._changed[0], f"a second call raised {type(error).__name__}")
        if from_present.differing:
            return Carried(from_present.differing[0])
        if from_earlier.rates != from_present.rates:
            return Carried(_RATE)
        return None if _is_same_effect(from_earlier.effect, from_present.effect) else Carried(self._changed[0])

    def _models_tensors(self) -> set[int]:
        return {key for key, part in parts_of(self._model).items() if not isinstance(part, nn.Module)}

    def _snapshot(self) -> StepState:
        name = "step" if self._step.config.has_own_step else "loss"
        roots = {"model": self._model, name: self._step.task.loss, "a hook for all modules": internals.module_hooks()}
        return StepState(roots, self._models_tensors(), self._copied)

    def _groups(self) -> list[dict[str, Any]]:
        """Those whose rate only the user's own step changes."""
        optimizers = [] if self._step.task.scheduler else self._optimizers
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        return [group for group in groups if isinstance(group.get("lr"), float)]

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self._groups()]


@contextmanager
def _private_copies(values: dict[Tensor, Tensor]) -> Iterator[None]:
    homes = {tensor: tensor.data for tensor in values}
    try:
        for tensor, start in values.items():
            tensor.data = start.clone()
        yield
    finally:
        for tensor, home in homes.items():
            tensor.data = home


def _is_same_effect(first: Effect, second: Effect) -> bool:
    """Up to the order in which threads add."""
    if first.keys() != second.keys():
        return False
    pairs = [(first[name][1], second[name][1]) for name in first]
    return all(one.shape == other.shape and torch.allclose(one, other, 1e-4, equal_nan=True) for one, other in pairs)
