"""Takes steps with one program that has passed its check."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hogwild.data import batches
from hogwild.runtime import internals
from hogwild.runtime.randomness import derive_seed
from hogwild.tuning.compiled.check import set_gradients
from hogwild.tuning.compiled.program import Program
from hogwild.tuning.compiled.update import CompiledUpdate, NoKernelError
from hogwild.worker.step import EagerStep, clock


class Runner:
    def __init__(self, step: EagerStep, program: Program, inputs: Sequence[Any], batch: Any, own_masks: bool) -> None:
        """With `own_masks`, dropout draws from a faster generator than torch's."""
        self.program, self._step, self._inputs = program, step, list(inputs)
        self._dense, self._sparse = ([inputs[place] for place in own] for own in (program.dense, program.sparse))
        parts = batches.leaves(batch)
        self._from_batch = [
            (at, part) for at, each in enumerate(inputs) for part, leaf in enumerate(parts) if leaf is each
        ]
        self._seed = derive_seed(step.config.seed, "masks", step.placement.slot) << 31 if own_masks else None
        self._update: CompiledUpdate | None = None

    def accept(self, inputs: Sequence[Any]) -> bool:
        """Take the inputs that the guards have found, unless the parameters are no longer those that were checked."""
        for places, parameters in ((self.program.dense, self._dense), (self.program.sparse, self._sparse)):
            for place, parameter in zip(places, parameters, strict=True):
                if inputs[place] is not parameter or any(internals.tensor_hooks(parameter)):
                    return False
        self._inputs = list(inputs)
        if self._update and not self._update.is_current():
            self._update = None
        return True

    def replace_batch(self, columns: Sequence[Tensor]) -> None:
        """In place of `accept`, if none of the user's code has run since that."""
        for place, column in self._from_batch:
            self._inputs[place] = columns[column]

    def __call__(self, rate_scale: float) -> tuple[float, float] | None:
        """As a `Step`. None, with no weight written, if the batch is faulty: the eager step has the right error."""
        step, seed = self._step, self._seed
        try:
            numbers, gradients = self.program(self._inputs, seed and seed + int(sum(step.counters.model_steps)))
        except (RuntimeError, IndexError):
            return None
        if not math.isfinite(loss := numbers[0]):
            return None
        for name, value in zip(self.program.logged, numbers[1:], strict=True) if len(numbers) > 1 else ():
            step.context.log({name: value})
        computed = clock()
        if (update := self._update or self._build_update()) and update(gradients, rate_scale):
            if touched := step.task.touched:
                for table, (ids, _) in zip(self._sparse, gradients.sparse, strict=True):
                    touched.mark(table, ids)
            return loss, clock() - computed
        step.updater.clear()
        set_gradients(self._dense, self._sparse, gradients)
        return loss, step.finish(loss, rate_scale)[1]

    def _build_update(self) -> CompiledUpdate | None:
        try:
            self._update = CompiledUpdate(
                self._step.updater, self._dense, self._sparse, self._step.config.clip_grad_norm
            )
        except NoKernelError:
            self._update = None
        return self._update
