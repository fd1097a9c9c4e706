"""A learner's step under `jit`, with what only `train` knows: its columns, and when the user's code has run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hogwild.data import batches
from hogwild.data.columns import Columns
from hogwild.jit.arguments import settings
from hogwild.jit.capture.graph import Miss
from hogwild.jit.recording import Failure, Recording
from hogwild.jit.replayer import NOT_REPLAYED, Replayer
from hogwild.jit.schedule import Schedule, SpeedUpState
from hogwild.runtime.internals import has_values
from hogwild.runtime.process.child import warn_caller

FIRST_REPLAY = 30
"""A shorter run would not gain back what recording costs."""
_CANNOT_REPLAY = "`compile` is set, but the step cannot be replayed: {}. Change that, or leave `compile` out."
_FEW_CALLS = 8


class Abandoned(BaseException):
    """The run must stop while code is being generated. The step has changed nothing, and is taken after a resume."""


@dataclass
class Unloaded:
    """An item of the data in the place of its batch, for a step that loads it in its own way."""

    item: Any
    samples: int


@dataclass
class _Repeat:
    """A recording into whose inputs the rows of batch after batch are gathered."""

    recording: Recording
    gather: Callable[[Any], None]
    samples: int
    surroundings: tuple
    version: int = -1
    is_settled: bool = True


class StepReplay:
    def __init__(
        self,
        function: Callable[[Any], Any],
        roots: Mapping[str, Any],
        columns: Columns | None,
        is_required: bool,
        must_stop: Callable[[], bool],
    ) -> None:
        schedule = Schedule(1 if is_required else FIRST_REPLAY, is_required)
        self.replayer = Replayer(function, schedule, roots, self._poll, warn_caller)
        self._schedule = schedule
        self._columns = columns
        self._is_required = is_required
        self._must_stop = must_stop
        self._has_bags = any(isinstance(layer, nn.EmbeddingBag) and layer.sparse for layer in roots["model"].modules())
        self._repeat: _Repeat | None = None
        self._spare: _Repeat | None = None
        self.samples = 0
        """Those of the batch that was last loaded."""

    @property
    def is_closed(self) -> bool:
        return self._schedule.calls < self._schedule.closed_until

    def unloaded(self, item: Any) -> Unloaded | None:
        repeat = self._repeat
        return Unloaded(item, repeat.samples) if repeat and len(item) == repeat.samples else None

    def repeat(self, batch: Unloaded, version: int) -> Any:
        """The loss, or NOT_REPLAYED if the batch must go the usual way. `version` grows when other code has run."""
        repeat = self._repeat
        schedule = self._schedule
        if repeat is None or schedule.calls >= schedule.next_check:
            return NOT_REPLAYED
        if repeat.version != version:
            if repeat.recording.changes() or repeat.surroundings != self._surroundings():
                return NOT_REPLAYED
            repeat.version = version
        repeat.gather(batch.item)
        repeat.is_settled = True  # a failure leaves nothing of use in the buffers
        try:
            loss = repeat.recording.repeat()
        except (Miss, Failure):
            return NOT_REPLAYED
        repeat.is_settled = False
        schedule.calls += 1
        schedule.replayed += 1
        return loss

    def __call__(self, batch: Any) -> Any:
        """The loss, or NOT_REPLAYED."""
        self.settle()
        self._repeat = None
        replayer = self.replayer
        earlier = replayer.latest
        if self._has_bags and not self.is_closed:
            batch = batches.with_csr_parts(batch)
        try:
            loss = replayer((batch,), {})
        except Abandoned:
            self._schedule.calls -= 1
            raise
        if replayer.latest:
            # Where Python's decisions keep going other ways, a repeat would mostly miss.
            if replayer.latest is earlier or not replayer.latest.lines:
                self._prepare_repeat(replayer.latest)
        elif self._is_required and replayer.has_given_up and self._schedule.replayed < _FEW_CALLS:
            raise ValueError(_CANNOT_REPLAY.format("; ".join(replayer.causes)))
        return loss

    def settle(self) -> None:
        """Before any other code runs."""
        if self._repeat and not self._repeat.is_settled:
            self._repeat.is_settled = True
            self._repeat.recording.settle()

    def state_dict(self) -> SpeedUpState:
        state = self.replayer.state_dict()
        if self.replayer.is_only_new and not self.replayer.has_given_up:
            state["reason"] = None
        return state

    def _prepare_repeat(self, recording: Recording) -> None:
        columns = self._columns
        if columns is None or recording.needs_check or not recording.is_self_contained:
            return
        surroundings = self._surroundings()
        if not (self._spare and self._spare.recording is recording and self._spare.surroundings == surroundings):
            self._spare = _Repeat(recording, columns.gatherer(recording.program.inputs), self.samples, surroundings)
        self._repeat = self._spare
        self._repeat.version = -1

    def _surroundings(self) -> tuple:
        """What a recording's kind and the gathering depend on."""
        columns: list[Tensor] = (
            [column for column in self._columns.columns if has_values(column)] if self._columns else []
        )
        return settings(), [(column.data_ptr(), column.shape, column.dtype) for column in columns]

    def _poll(self) -> None:
        if self._must_stop():
            raise Abandoned
