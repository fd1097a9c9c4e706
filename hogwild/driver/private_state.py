"""Carries state that is not in shared memory from the workers to the caller, and a callback's changes the other way."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from hogwild.checkpoint.format import LearnerState
from hogwild.distributed.cluster import Nodes
from hogwild.model.attributes import Attributes, Changes, scalar_attributes, set_attributes
from hogwild.model.encoding import sendable
from hogwild.model.outside import OutsideChanges, OutsideTensors, set_outside_tensors
from hogwild.runtime import internals
from hogwild.scheduling.placement import PlacementPlan
from hogwild.worker.service import CallersChanges


class CallersCopy:
    def __init__(
        self, model: nn.Module, members: Sequence[nn.Module], functions: Mapping[str, Any], plan: PlacementPlan
    ) -> None:
        self._model = model
        self._members = members
        self._functions = functions
        self._plan = plan
        self.initial = [scalar_attributes(member) for member in members]
        """Each model's plain attributes as the user has built it."""
        self.is_needed = False
        """Whether any learner has changed such state."""
        self.unsent: list[CallersChanges] = []

    def attributes(self, states: Mapping[int, LearnerState]) -> list[Changes]:
        """For each model. Where its learners differ, the first one's value holds."""
        merged: list[Changes] = [{} for _ in self._plan.models]
        for changes, slots in zip(merged, self._plan.models, strict=True):
            for slot in filter(states.__contains__, reversed(slots)):
                changes.update(states[slot]["attributes"])
        return merged

    def outside(self, states: Mapping[int, LearnerState]) -> OutsideChanges:
        merged: OutsideChanges = {}
        for slot in sorted(states, reverse=True):
            merged.update(states[slot].get("outside", {}))
        return merged

    def update(self, states: Mapping[int, LearnerState]) -> None:
        for member, changes in zip(self._members, self.attributes(states), strict=True):
            set_attributes(member, changes)
        set_outside_tensors(self._functions, self._model, self.outside(states))

    def take_unsent(self, nodes: Nodes) -> list[CallersChanges]:
        """Every node must call it, and gets the leader's."""
        unsent = self.unsent
        self.unsent = []
        told = nodes.from_leader([sendable((changes.attributes, changes.outside)) for changes in unsent])
        return unsent or [CallersChanges(*fields) for fields in told]

    @contextmanager
    def forwarding_changes(self) -> Iterator[None]:
        """Around the callback. What it changes in the caller's copy goes to the workers, or is refused."""
        watched = [Attributes(member) for member in self._members]
        outside = OutsideTensors(self._functions, self._model)
        structure = _structure(self._model)
        yield
        differing = structure.items() ^ _structure(self._model).items()
        if differing and self._plan.processes:
            name = min(name for name, _ in differing)
            raise RuntimeError(
                f"`callback` changed the layers, hooks or tensors of `{name}`, and that cannot reach the workers. "
                "Change tensors in place, or make the change in `loss`, by current_worker().epoch."
            )
        changes = CallersChanges([attributes.encode_changes() for attributes in watched], outside.encode_changes())
        if any(changes.attributes) or changes.outside:
            self.unsent.append(changes)


def _structure(model: nn.Module) -> dict[str, tuple]:
    structure = {}
    for prefix, module in model.named_modules(prefix="model"):
        held = [id(value) for table in internals.module_tables(module)[1:] for value in table.values()]
        for parameter in module.parameters(recurse=False):
            held += [parameter.data_ptr(), *(len(hooks or ()) for hooks in internals.tensor_hooks(parameter))]
        structure[prefix] = tuple(held)
    return structure
