"""Takes the splitting of batches through the gate."""

from collections.abc import Callable, Hashable

from hogwild.errors import WorkerError
from hogwild.jit.refusal import Refusal
from hogwild.jit.update.gradients import Gradients
from hogwild.pool.dispatcher import Dispatcher
from hogwild.speedups.splitting.parts import PartLoss
from hogwild.speedups.splitting.splitter import Splitter
from hogwild.speedups.step import GatedStep, SourceError
from hogwild.verify.copies import ModelCopies
from hogwild.verify.gate import Candidate
from hogwild.verify.observation import Observation
from hogwild.worker.replayed import Unloaded


class Splitting(Candidate):
    def __init__(
        self, step: GatedStep, dispatcher: Dispatcher, part_loss: PartLoss, may_replace: Callable[[WorkerError], bool]
    ) -> None:
        self._step = step
        self._dispatcher = dispatcher
        self._splitter = Splitter(dispatcher, part_loss, may_replace, step.task, step.context)
        self._batch = Unloaded(None, 0)
        self._models_sent = 0
        self._checked_epoch: int | None = None

    def kind_of(self, batch: Unloaded) -> Hashable:
        self._batch = batch
        return "several samples" if batch.samples > 1 else None  # one sample would pass any check

    def prepare(self, seen: Observation) -> Candidate:
        return self

    def check(self, candidate: Candidate, seen: Observation) -> None:
        seen.refuse_side_effects()
        for name in seen.written:
            raise Refusal(f"a step changes `{name}`", final=False)
        sandbox = ModelCopies({"": self._step.task.model}, leaves=seen.leaves)
        self._splitter.check(self._batch.item, self._batch.samples, sandbox)
        self._dispatcher.make_ready()
        self._models_sent = self._dispatcher.models_sent
        self._checked_epoch = self._step.context.worker.epoch if seen.uses_worker else None

    def change(self, thorough: bool) -> str | None:
        self._dispatcher.make_ready()
        return None if self._dispatcher.models_sent == self._models_sent else "the model"

    def wants_check(self) -> bool:
        """A loss that asks for the epoch may gain a term in any of them. It is checked as their number doubles."""
        checked = self._checked_epoch
        return checked is not None and self._step.context.worker.epoch.bit_length() != checked.bit_length()

    def bind(self) -> Callable:
        return self._gradients

    def _gradients(self, batch: Unloaded) -> Gradients:
        self._step.updater.clear()
        loss = self._splitter.backward(batch.item, batch.samples)
        if loss is None:
            raise SourceError
        return Gradients(loss)
