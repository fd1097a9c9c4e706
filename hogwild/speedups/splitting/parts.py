"""What a worker does with one part of a batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from hogwild.context import Worker
from hogwild.data.generators import generators_in
from hogwild.model import losses
from hogwild.model.attributes import Attributes
from hogwild.model.outside import OutsideTensors
from hogwild.runtime import randomness
from hogwild.speedups.splitting.weighting import PartNote, Weighting, divisors_of
from hogwild.worker.context import TrialContext
from hogwild.worker.task import Task


@dataclass
class Part:
    item: Any
    samples: int
    position: tuple[Worker, int, float]
    """The learner's worker, step and progress."""
    weighting: Weighting


class PartLoss:
    def __init__(self, task: Task, reseeds: bool) -> None:
        self._model = task.model
        self._load = task.source.load
        self._loss = task.loss
        self._reseeds = reseeds
        self._calls = 0

    def __call__(self, part: Part) -> tuple[Tensor | None, PartNote]:
        """In a worker."""
        attributes, outside = self._watched
        for generator in self._generators:  # each worker has a copy of it, and all would draw alike
            randomness.reseed(generator, randomness.draw_seed())
        result = self.weighted(part)
        self._calls += 1
        if self._calls.bit_count() == 1:  # ever more rarely
            names = [f"model.{name.removeprefix('.')}" for name in attributes.changed() if name in self._numbers]
            for name in names + outside.changed_tensors():
                raise RuntimeError(
                    f"a step changes `{name}`, but only now and then, so the batch was split and the change is in one "
                    "worker alone. Pass workers=0, or make the change in `callback`."
                )
        return result

    def weighted(self, part: Part) -> tuple[Tensor | None, PartNote]:
        """The loss to differentiate, if the part counts for anything."""
        context = TrialContext(*part.position)
        with context.active():
            batch = self._load(part.item) if self._load else part.item
            loss, extras = losses.split(self._loss(self._model, batch))
        context.log(extras)
        logged = context.take_logged()
        if loss is None:
            return None, PartNote(None, part.samples, (), logged)
        note = PartNote(loss.item(), part.samples, divisors_of(loss), logged)
        weight = part.weighting.weight_of(note)
        return loss * weight if weight else None, note  # if all its targets are ignored, its mean is NaN

    @cached_property
    def _generators(self) -> list[randomness.Generator]:
        return generators_in([self._load, self._model, self._loss]) if self._reseeds else []

    @cached_property
    def _watched(self) -> tuple[Attributes, OutsideTensors]:
        return Attributes(self._model), OutsideTensors({"loss": self._loss}, self._model)

    @property
    def _numbers(self) -> set[str]:
        """A cache that fills is harmless."""
        return {name for name, value in self._watched[0].changed().items() if isinstance(value, int | float)}
