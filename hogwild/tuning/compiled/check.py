"""Compares the compiled gradient and the compiled update with the eager step's."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hogwild.data import batches
from hogwild.runtime import internals, randomness
from hogwild.tuning.chooser import Refusal
from hogwild.tuning.compiled.program import Gradients, Program
from hogwild.tuning.compiled.update import CompiledUpdate, NoKernelError
from hogwild.tuning.observation import Observation
from hogwild.tuning.trial import Sandbox, compare
from hogwild.worker.step import EagerStep
from hogwild.worker.update import Updater


def refuse_what_a_graph_would_miss(step: EagerStep, seen: Observation) -> None:
    seen.refuse_side_effects()
    if others := [name for name in seen.draws if name != "torch"]:
        raise Refusal(f"a step draws numbers from {others[0]}")
    if name := next((name for name, each in step.updater.named.items() if any(internals.tensor_hooks(each))), None):
        raise Refusal(f"`{name}` has a hook", final=False)
    parts = batches.leaves(seen.batch())
    if not any(isinstance(each, Tensor) for each in parts) or any(type(each) in (int, float) for each in parts):
        raise Refusal("a batch holds Python's own numbers or objects, for which each batch would need a graph")


def set_gradients(dense: Sequence[Tensor], sparse: Sequence[Tensor], gradients: Gradients) -> None:
    for parameter, gradient in zip(dense, gradients.dense, strict=True):
        parameter.grad = gradient
    for table, (ids, rows) in zip(sparse, gradients.sparse, strict=True):
        indices, values = torch.from_numpy(ids)[None], torch.from_numpy(rows)
        table.grad = torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)


def compare_gradients(step: EagerStep, seen: Observation, program: Program, inputs_for: Callable[[Any], tuple]) -> None:
    def outcome(loss: float | None) -> dict[str, Tensor]:
        return {"the loss": torch.tensor(loss or 0.0), "the random state": randomness.get_state()["torch"]}

    def compiled() -> dict[str, Tensor]:
        inputs = inputs_for(seen.batch())
        numbers, gradients = program(inputs, None)
        set_gradients([inputs[each] for each in program.dense], [inputs[each] for each in program.sparse], gradients)
        return outcome(numbers[0])

    sandbox = Sandbox({"": step.task.model}, leaves=seen.leaves)
    compare(sandbox.experiment(lambda: outcome(EagerStep.backward(step, seen.batch()))), sandbox.experiment(compiled))


def compare_updates(step: EagerStep) -> None:
    """Both get the gradient that is in `.grad`, so that rounding in the gradient cannot hide a fault in the update."""
    real, clip = step.updater, step.config.clip_grad_norm
    given = {each: each.grad for each in real.named.values() if each.grad is not None}
    dense, sparse = ([each for each, own in given.items() if own.is_sparse == kind] for kind in (False, True))

    def outcome(compiled: bool) -> dict[str, Tensor]:
        if stabilizer := copy.copy(real.stabilizer):
            stabilizer.previous = {each: old.clone() for each, old in stabilizer.previous.items()}
        updater = Updater(real.named, real.optimizers, stabilizer)
        if compiled:
            parts = [internals.sparse_parts(given[each]) for each in sparse]
            rows = [(ids[0].numpy().copy(), values.numpy().copy()) for ids, values in parts]
            copies = [given[each].clone(memory_format=torch.contiguous_format) for each in dense]
            CompiledUpdate(updater, dense, sparse, clip)(Gradients(copies, rows), 1.0)
        else:
            for parameter, gradient in given.items():
                parameter.grad = gradient.clone() if gradient.is_sparse else gradient.contiguous().clone()
            step.update(updater, 0.0, 1.0)
        return {}

    with suppress(NoKernelError):  # then the optimizer takes its own steps, and must not take one more here
        CompiledUpdate(real, dense, sparse, clip)
        sandbox = Sandbox({"": step.task.model}, real.optimizers)
        compare(*(sandbox.experiment(partial(outcome, each), gradients=False) for each in (False, True)))
