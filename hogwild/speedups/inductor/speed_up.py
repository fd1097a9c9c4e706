"""Takes the compiled step through the gate, and holds the one rule for when compiling pays."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hogwild.data import batches
from hogwild.data.sources import IndexedSource
from hogwild.runtime import inductor
from hogwild.runtime.randomness import derive_seed
from hogwild.speedups.codegen.plan import generate
from hogwild.speedups.graph.graph import Graph, Operation
from hogwild.speedups.graph.recording import Recording, StepRecorder
from hogwild.speedups.inductor.library import Library, refuse_without_compiler
from hogwild.speedups.inductor.partition import partition
from hogwild.speedups.inductor.program import CompiledProgram
from hogwild.speedups.inductor.source import Source
from hogwild.speedups.replay.source import RecordedSource
from hogwild.speedups.step import GatedStep
from hogwild.verify.gate import Candidate, Gate
from hogwild.verify.observation import Observation
from hogwild.verify.refusal import Refusal

CALLS_TO_REPAY = 10_000_000
"""Replaying this many kernels takes at least as long as compiling does."""
LOSS_ALLOWED = 0.05
LEAST_SHARE = 0.5
"""Of the kernels, which the replay must leave to torch. Its generated ones are as fast as the compiler's."""
_LARGEST_MEAN_BYTES = 1 << 15
_MOST_KERNELS = 1000


class Compiled(Candidate):
    is_recorded = True

    def __init__(self, recording: Recording, step: GatedStep, has_bags: bool, own_masks: bool) -> None:
        self._recording = recording
        self._step = step
        self._has_bags = has_bags
        self._own_masks = own_masks
        self._torchs, compiled = partition(recording.graph)
        self._source = Source(recording.graph, compiled)
        self._library = Library(self._source.text)

    def is_ready(self) -> bool:
        return self._library.poll()

    def change(self, thorough: bool) -> str | None:
        return self._recording.change(thorough)

    def bind(self) -> Callable:
        step = self._step
        seed = derive_seed(step.config.seed, "masks", step.placement.slot) << 31
        return self.source((lambda: seed + int(sum(step.counters.model_steps))) if self._own_masks else None)

    def source(self, mask_seed: Callable[[], int] | None = None) -> RecordedSource:
        assert self._library.run is not None
        program = CompiledProgram(self._recording.graph, self._torchs, self._source, self._library.run, mask_seed)
        return RecordedSource(self._recording, program, self._step.columns, self._has_bags)

    def close(self) -> None:
        self._library.close()


class Compiling:
    def __init__(self, step: GatedStep, replay: Gate | None) -> None:
        """`replay` is the gate of the replayed step, which this has to beat. None if the user has asked to compile."""
        self._step = step
        self._replay = replay
        self._recorder = StepRecorder(step)
        source = step.task.source
        self._full = min(source.batch_size, source.size) if isinstance(source, IndexedSource) else 0

    def kind_of(self, batch: Any) -> Hashable:
        is_short = self._step.columns is not None and batches.count_samples(batch) < self._full
        return None if is_short else self._recorder.kind_of(batch)

    def prepare(self, seen: Observation) -> Compiled:
        recording = self._recorder.record(seen, self._forms_for_the_compiler)
        compiled = Compiled(recording, self._step, self._recorder.has_bags, own_masks=self._replay is None)
        if self._replay:
            _refuse_unless_it_pays(recording.graph, self._replay, self._step.steps)
        return compiled

    def check(self, candidate: Compiled, seen: Observation) -> None:
        seen.refuse_what_needs_python()
        self._step.compare(seen, candidate.source)  # with torch's own masks, so that both steps get the same

    @contextmanager
    def _forms_for_the_compiler(self) -> Iterator[None]:
        with ExitStack() as stack:
            if any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in self._step.task.model.modules()):
                stack.enter_context(inductor.python_dispatcher())
            stack.enter_context(_BareMasks())
            yield


class _BareMasks(TorchFunctionMode):
    """Torch divides dropout's mask in place, which would cost a kernel outside the library."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return (_dropout if function is functional.dropout else function)(*args, **(kwargs or {}))


def _dropout(values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and 0 < p < 1 and values.numel()):
        return functional.dropout(values, p, training, inplace)
    mask = torch.empty_like(values).bernoulli_(1 - p) / (1 - p)
    return values.mul_(mask) if inplace else values * mask


def _refuse_unless_it_pays(graph: Graph, replay: Gate, steps: int) -> None:
    """A run compiles once it has lasted so long that it loses under 5% even if it ends right then."""
    kernels = sum(isinstance(step, Operation) and step.is_plain for step in generate(graph)[1])
    computed = sum(buffer.size for buffer in graph.buffers if buffer.owner is None)
    if replay.kinds > 2:
        raise Refusal("the batches come in many shapes, and each would need the compiler")
    is_heavy = any(operation.name == "convolution" for operation in graph.operations)
    is_heavy = is_heavy or computed > len(graph.operations) * _LARGEST_MEAN_BYTES
    if is_heavy or not LEAST_SHARE * len(graph.operations) <= kernels <= _MOST_KERNELS:
        raise Refusal("it would gain little over the replayed step")
    refuse_without_compiler()
    repaid_at = CALLS_TO_REPAY // min(
        len(graph.operations), 100
    )  # beyond that, compiling takes longer as the graph grows
    if steps < 2 * repaid_at:
        raise Refusal("the run is too short to gain from it", retry_at=2 * repaid_at)
    if steps < repaid_at / LOSS_ALLOWED:
        advice = "the run is too short to be sure of a gain. For a run as long as this one, compile=True will pay"
        raise Refusal(advice, retry_at=int(repaid_at / LOSS_ALLOWED) + 1)
