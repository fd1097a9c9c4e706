"""Decides whether a worker's ensemble members train as one stack: only if that is the same and faster."""

import dataclasses
import warnings
from collections.abc import Sequence

import torch
from torch import optim

from hogwild.data.sources import Columns, IndexedSource
from hogwild.runtime import internals, randomness
from hogwild.runtime.serialization import cloning
from hogwild.scheduling.counters import Counter
from hogwild.scheduling.scheduler import Assignment
from hogwild.tuning import layout
from hogwild.tuning.stack import TRIAL_STEPS, Stack
from hogwild.worker.learner import Learner, Trainable

# Each treats every element on its own, so a stack of members gets each member's own update.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad),
    *(optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam),
)
_WARM_UP_STEPS = layout.TRIAL_STEPS + 1


class Stacker:
    """Decides whose turn it is. Members first train alone, which shows what they do and how fast."""

    def __init__(self, learners: Sequence[Learner]) -> None:
        self._learners = learners
        self._possible = (
            len(learners) > 1
            and learners[0].config.tune
            and not torch.are_deterministic_algorithms_enabled()  # a clock's choice would differ between runs
            and isinstance(learners[0].task.source, IndexedSource)
            and isinstance(learners[0].task.source.load, Columns)
        )
        self._stack: Stack | None = None
        self._solo_end: int | None = None
        self._last: tuple[int, float, list[randomness.State]] | None = None

    def turns(self, busy: Sequence[Learner], assignments: dict[int, Assignment]) -> list[tuple[Trainable, Assignment]]:
        if self._stack is not None and self._stack.gave_up:
            self.unstack_optimizer_state()
            self._stack, self._possible = None, False
        if self._possible and self._stack is None:
            steps = [int(each.counters.row[Counter.STEPS]) for each in self._learners]
            self._solo_end = self._solo_end or max(steps) + _WARM_UP_STEPS
            if min(steps) < self._solo_end:
                ends = {slot: min(assignment.end, self._solo_end) for slot, assignment in assignments.items()}
                return [
                    (each, dataclasses.replace(assignments[each.placement.slot], end=ends[each.placement.slot]))
                    for each in busy
                ]
            self._observe(self._solo_end, assignments[busy[0].placement.slot])
            return []
        if self._stack is not None:
            return [(self._stack, assignments[busy[0].placement.slot])]
        return [(each, assignments[each.placement.slot]) for each in busy]

    def unstack_optimizer_state(self) -> None:
        if self._stack is not None:
            self._stack.unstack_optimizer_state()

    def _observe(self, steps: int, assignment: Assignment) -> None:
        """Called twice: before and after the timed steps that each member takes alone."""
        cells = (Counter.DATA_SECONDS, Counter.MODEL_SECONDS, Counter.UPDATE_SECONDS)
        seconds = sum(each.counters.row[cell] for each in self._learners for cell in cells)
        draws = [each.random.state for each in self._learners]
        if self._last is None:
            self._last, self._solo_end = (steps, seconds, draws), steps + TRIAL_STEPS
            return
        steps_before, seconds_before, draws_before = self._last
        drew = not all(map(randomness.same_state, draws, draws_before))
        self._possible = not drew and _alike(self._learners)
        if self._possible:
            with randomness.PrivateRNG(0).active(), torch.enable_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # vmap's notes on slow paths; the clock will tell
                try:
                    stack = Stack(self._learners, (seconds - seconds_before) / (steps - steps_before))
                    self._stack = stack if stack.matches_members(assignment) else None
                except Exception:  # vmap refuses much that a model may do, such as .item() or `if tensor`
                    self._stack = None
            self._possible = self._stack is not None


def _alike(learners: Sequence[Learner]) -> bool:
    def signature(learner: Learner) -> list:
        model = learner.task.model
        names = {parameter: name for name, parameter in model.named_parameters()}
        settings = [
            (type(each), [{**group, "params": [names[p] for p in group["params"]]} for group in each.param_groups])
            for each in learner.optimizers.all
        ]
        return [repr(model), [each.requires_grad for each in names], repr(settings)]

    def is_simple(learner: Learner) -> bool:
        model = learner.task.model
        parameters = list(model.parameters())
        tensors = [each for each in cloning.pieces_of(model) if isinstance(each, torch.Tensor)]
        return (
            all(type(each) in _ELEMENTWISE and not internals.has_step_hooks(each) for each in learner.optimizers.all)
            and not any(any(internals.tensor_hooks(each)) for each in parameters)
            and not any(each.grad is not None and each.grad.is_sparse for each in parameters)
            and len(tensors) == len(cloning.storages_of(model))  # stacking would part a view from its base
            and all(each.is_contiguous() for each in parameters)  # as the optimizer state that a stack hands back
            and not learner.attributes.changed()
        )

    return all(is_simple(each) and signature(each) == signature(learners[0]) for each in learners)
