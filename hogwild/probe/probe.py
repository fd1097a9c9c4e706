"""Runs a learner's loop, and now and then takes one of its steps under observation."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from hogwild.model.sharing import named_buffers_and_attributes
from hogwild.probe import retention
from hogwild.probe.carried import Carried, StateWatch
from hogwild.probe.sampler import HarmSampler
from hogwild.probe.tape import Tape
from hogwild.runtime import internals
from hogwild.runtime.internals import has_values
from hogwild.runtime.process.child import warn_caller
from hogwild.scheduling.findings import BufferRules, Finding, OneWriter
from hogwild.scheduling.scheduler import Assignment
from hogwild.worker.learner import Learner, Probe
from hogwild.worker.step import LossStep, Outcome, Step

_MOST_BUFFER_TRIALS = 64
Take = Callable[[Any, float], Outcome]


class _ObservedStep(Step):
    def __init__(self, step: LossStep, take: Take) -> None:
        self._step = step
        self._take = take

    def load(self, item: Any) -> tuple[Any, int]:
        return self._step.load_now(item)

    def __call__(self, batch: Any, rate_scale: float) -> Outcome:
        return self._take(batch, rate_scale)

    def begin_turn(self) -> None:
        self._step.begin_turn()

    def end_turn(self) -> None:
        self._step.end_turn()


class _BufferTrials:
    """Finds how the writes of several workers or nodes to a buffer combine, and which buffers are scratch space."""

    def __init__(self, step: LossStep, findings: list[Finding]) -> None:
        self._step = step
        self._findings = findings
        tensors = named_buffers_and_attributes(step.task.model)
        self._unknown = {name: tensor for name, tensor in tensors.items() if has_values(tensor) and tensor.numel()}
        self._writes = {name: internals.write_count(tensor) for name, tensor in self._unknown.items()}
        self._trials = 0
        self._overwritten: dict[str, Tensor] = {}
        """In the last step. One that is overwritten only now and then, as a target network is, must stay shared."""

    @property
    def is_due(self) -> bool:
        if self._overwritten:
            return True
        if not self._unknown or self._trials >= _MOST_BUFFER_TRIALS:
            return False
        if self._step.bindings.assigned & self._unknown.keys():
            return True
        is_written = any(internals.write_count(self._unknown[name]) != self._writes[name] for name in self._unknown)
        return is_written or not self._trials

    def step_and_try(self, batch: Any, rate_scale: float) -> Outcome:
        tape = Tape([*self._unknown.values(), *self._overwritten.values()])
        with tape.around_step(), self._step.observed_by(tape):
            outcome = self._step.run_eagerly(batch, rate_scale)
        scratch = retention.scratch_space_in(tape, self._unknown | self._overwritten)
        for name in scratch & self._overwritten.keys():
            self._step.bindings.make_private(self._overwritten[name])
        self._overwritten = {name: tensor for name, tensor in self._unknown.items() if name in scratch}
        rules = retention.combining_of(tape, self._unknown)
        self._trials += 1
        self._unknown = {name: tensor for name, tensor in self._unknown.items() if name not in rules}
        self._writes = {name: internals.write_count(tensor) for name, tensor in self._unknown.items()}
        self._step.bindings.rules |= rules
        if rules and self._step.spans_nodes:
            self._findings.append(BufferRules({name: rule.value for name, rule in rules.items()}))
        return outcome


class LearnerProbe(Probe):
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._step = learner.step
        self._placement = learner.placement
        self._findings = learner.findings
        is_first = self._placement.slot == 0
        self._state = StateWatch(self._step) if self._placement.is_measured or is_first else None
        self._buffers = None if self._placement.is_sole_writer else _BufferTrials(self._step, self._findings)
        self._sampler = None
        if self._placement.is_measured:
            self._sampler = HarmSampler(self._step, self._findings, learner.cursor.may_use_model)

    def run(self, assignment: Assignment, origin: float, until: float) -> None:
        sampler = self._sampler if assignment.measures else None
        if sampler:
            sampler.set_writers(assignment.writers)
        take, most_steps = self._next(sampler)
        if most_steps:
            assignment = replace(assignment, end=min(assignment.end, self._step.steps + most_steps))
        loop = self._learner.loop
        loop.alarming_loss = sampler.alarming_loss if sampler and not take else math.inf
        loop.run(_ObservedStep(self._step, take) if take else self._step, assignment, origin, until)
        if sampler and loop.is_alarmed:
            sampler.raise_alarm()
        self._look_at_state()
        if sampler and self._sampler:
            sampler.after_steps()

    def forget_changes(self) -> None:
        if self._state:
            self._state.forget_changes()
        if self._sampler:
            self._sampler.drop_open_sample()

    def _next(self, sampler: HarmSampler | None) -> tuple[Take | None, int | None]:
        """What takes the next step in place of the usual code, and how many steps may follow before a new choice."""
        if self._buffers and self._buffers.is_due:
            return self._buffers.step_and_try, 1
        if self._state and self._state.wants_trial:
            return self._state.step_and_try, 1
        until_sample = sampler.steps_until_due() if sampler else None
        if sampler and until_sample == 0:
            return sampler.taped_step, 1
        until_look = self._state.steps_until_look if self._state else None
        return None, min(filter(None, (until_sample, until_look)), default=None)

    def _look_at_state(self) -> None:
        rebound = self._step.bindings.rebound_parameter
        if rebound and self._sampler:
            self._ask_to_be_alone(f"a step gives `{rebound}` new memory, which would erase other workers' updates")
        if self._state is None:
            return
        self._state.look()
        carried = self._state.found
        if carried is None:
            return
        self._state = None
        if self._placement.is_measured:
            self._ask_to_be_alone(_reason_of(carried), carried.name)
        elif carried.obstacle is None:
            self._warn_of(carried.name)

    def _ask_to_be_alone(self, reason: str, name: str | None = None) -> None:
        self._sampler = None
        self._findings.append(OneWriter(self._placement.slot, reason, name))

    def _warn_of(self, name: str) -> None:
        """Only the user can tell a count, which comes out too low, from a hidden state, which does no harm."""
        if self._placement.members == 1:
            warn_caller(
                f"each step carries `{name}` over to the next, and each worker has a copy of its own. If it must cover "
                "all steps, as a count must, leave `workers` out or make it a buffer of the model."
            )
        elif self._learner.private_state.outside.changed_tensors():
            warn_caller(
                f"each step carries `{name}` over to the next. Of what lies beside the model each member has a copy, "
                "and only the first member's comes back. To get every member's, make it a part of the model."
            )


def build_probe(learner: Learner) -> Probe | None:
    placement = learner.placement
    is_first_of_ensemble = placement.members > 1 and placement.slot == 0
    return LearnerProbe(learner) if is_first_of_ensemble or not placement.is_sole_writer else None


def _reason_of(carried: Carried) -> str:
    if carried.obstacle:
        return f"a step may carry `{carried.name}` over to the next, which could not be tried as {carried.obstacle}"
    return f"each step carries `{carried.name}` over to the next"
