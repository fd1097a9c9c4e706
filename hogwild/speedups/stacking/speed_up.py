"""Takes a stack through the gate."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from hogwild.data import batches
from hogwild.jit.arguments import settings
from hogwild.jit.check.snapshot import Snapshot
from hogwild.jit.refusal import Refusal
from hogwild.jit.update.gradients import Gradients
from hogwild.runtime import randomness
from hogwild.runtime.operations import VmapCheck
from hogwild.speedups.stacking import likeness
from hogwild.speedups.stacking.batches import Batches
from hogwild.speedups.stacking.forms import StackedForms
from hogwild.speedups.stacking.stack import Stack, StackResult
from hogwild.speedups.step import GatedStep, SourceError
from hogwild.verify.copies import ModelCopies
from hogwild.verify.gate import Candidate
from hogwild.verify.observation import Observation, nodes_of
from hogwild.verify.steps import Compute, Results, compare_steps
from hogwild.worker.learner import Learner


class Members(Protocol):
    learners: list[Learner]
    """Those that take this turn."""
    steps: list[GatedStep]
    given: Batches


class Stacked(Candidate):
    def __init__(self, members: Members, seen: Observation) -> None:
        self._members = members
        self._learners = members.learners
        nodes = [node for learner in members.learners[1:] for node in nodes_of(learner.task)]
        self._snapshot = Snapshot([*seen.nodes, *nodes], watch_values=lambda _: False)
        for slot in seen.globals:
            self._snapshot.add_slot(slot)
        self._settings = settings()
        self._stack = Stack(members.learners, list(seen.written), bool(seen.draws))

    def change(self, thorough: bool) -> str | None:
        if self._members.learners != self._learners:
            return "the set of members that still train"
        if not thorough:
            return None
        changed = self._snapshot.changed()
        return f"`{changed}`" if changed else None if settings() == self._settings else "one of torch's global settings"

    def bind(self) -> Callable[[Any], StackResult]:
        def source(batch: Any) -> StackResult:
            try:
                return self._stack(batch)
            except Exception as error:
                raise SourceError from error

        return source


class Stacking:
    def __init__(self, members: Members) -> None:
        self._members = members

    def kind_of(self, given: Batches) -> Hashable:
        return given.kind

    def prepare(self, seen: Observation) -> Stacked:
        self._refuse_what_a_trial_would_miss(seen)
        return Stacked(self._members, seen)

    def check(self, candidate: Stacked, seen: Observation) -> None:
        seen.refuse_what_needs_python()
        members = self._members
        given = members.given
        device = members.learners[0].config.device
        generator = randomness.generator_on(device)

        def alone(index: int) -> tuple[Gradients | None, Results]:
            generator.set_state(members.learners[index].random.state_on(device))
            batch = seen.batch() if index == 0 else batches.deep_copy(given.batch_of(index))
            gradients = members.steps[index].gradients(batch)
            return gradients, {"the random state": generator.get_state()} if seen.draws else {}

        def together() -> Compute:
            try:
                result = candidate.bind()(batches.deep_copy(given.stacked))
            except SourceError as error:
                raise error.__cause__ or error from None
            states = [{"the random state": state} for state in result.random_states]
            return lambda index: (result.take(index), states[index] if states else {})

        subjects = [step.subject(f" of {step.placement.name}") for step in members.steps]
        compare_steps(subjects, seen, alone, together)

    def _refuse_what_a_trial_would_miss(self, seen: Observation) -> None:
        seen.refuse_what_needs_python()
        if seen.uses_worker:
            raise Refusal("a step logs values or calls current_worker()")
        likeness.refuse_unlike(self._members.learners)
        task = self._members.learners[0].task
        check = VmapCheck()

        def forward() -> None:
            with StackedForms([]), check:
                task.loss(task.model, seen.batch())

        ModelCopies({"": task.model}, leaves=seen.leaves, written=seen.written.keys()).run(forward)
        if check.unknown:
            raise Refusal(f"the step needs {check.unknown}, of which it is not known that a stack keeps its meaning")
