"""Builds the model or the ensemble, and the task that trains each."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hogwild.modes.ensemble import Ensemble
from hogwild.modes.learner import Task
from hogwild.parts import convolution, layout
from hogwild.parts.bindings import refuse_unshareable
from hogwild.parts.data import Numbered, Source
from hogwild.parts.losses import Loss
from hogwild.parts.optimizers import sparse_tables
from hogwild.run.options import Options
from hogwild.runtime import cloning, memory
from hogwild.runtime.randomness import Stream, derive_seed


def build(
    template: Any, source: Source, loss: Loss, options: Options, seed: int, count: int
) -> tuple[nn.Module, list[Task]]:
    """The model that `train` returns, and `count` tasks."""
    if options.mode != "independent":
        model = _checked(template if isinstance(template, nn.Module) else _from_factory(template, seed, 0), options)
        return model, [Task(model, source, loss, options.optimizer)]
    if isinstance(template, nn.Module):
        _checked(template, options)
        if cloning.refers_to(options.evaluate, template):
            raise ValueError("`evaluate` closes over the template, which an ensemble never trains. Use its argument.")
    tasks = []
    for member in range(count):
        # A stream has a position and user code may have state, so each member gets its own.
        companions = [loss, options.optimizer, None if isinstance(source, Numbered) else source]
        if isinstance(template, nn.Module):
            model, (own_loss, own_optimizer, own_source) = cloning.clone(template, companions)
        else:  # cloned too: a factory may put one layer, or one tensor, into every model that it builds
            built = _checked(_from_factory(template, seed, member), options)
            model, (own_loss, own_optimizer, own_source) = cloning.clone(built, companions)
        tasks.append(Task(model, own_source or source, own_loss, own_optimizer))
    ensemble = Ensemble(task.model for task in tasks)
    ensemble.training = tasks[0].model.training
    return ensemble, tasks


@contextmanager
def lent(model: nn.Module, tasks: list[Task], device: torch.device, share: bool) -> Iterator[None]:
    """The model on its device and in shared memory. Afterwards it is an ordinary model again."""
    home = next(model.parameters()).device
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    moved: list[Any] = []
    try:
        if device.type != "cpu":
            model.zero_grad()
            for module in [model, *[getattr(task.loss, "criterion", model) for task in tasks]]:
                module.to(device)
        if share:
            moved = memory.share(cloning.storages_of(model))
        yield
    finally:
        memory.unshare(moved)
        model.zero_grad()
        if device.type != "cpu":
            for module in [model, *[getattr(task.loss, "criterion", model) for task in tasks]]:
                module.to(home)
        for parameter, gradient in gradients.items():
            if gradient is not None:
                parameter.grad = gradient


def kernel_modules(model: nn.Module, options: Options) -> list[str]:
    """The compiled code that workers will want. The fork server loads it once for all of them."""
    modules = ["hogwild.optim.kernels"] if sparse_tables(model) else []
    if options.tune and options.device.type == "cpu" and layout.can_tune(model) and convolution.may_help(model):
        modules += layout.KERNEL_MODULES
    return modules


def _from_factory(factory: Any, seed: int, member: int) -> Any:
    with Stream(derive_seed(seed, "weights", member)).active():
        return factory()


def _checked(model: Any, options: Options) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the function given as `model` must return an nn.Module, not {type(model).__name__}.")
    refuse_unshareable(model, options.device)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("`model` has no parameter that needs a gradient, so there is nothing to train.")
    if not model.training:
        warnings.warn(
            "the model is in eval mode and is trained so. Call model.train() if that is not meant.",
            stacklevel=2,
        )
    return model
