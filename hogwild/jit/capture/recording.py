"""Records one learner's step, and says how to read its gradients from the graph's outputs."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.context import Context, active_context
from hogwild.data import batches
from hogwild.jit.capture.functions import FunctionWatch
from hogwild.jit.capture.graph import Graph, Leaf
from hogwild.jit.capture.guards import Guards
from hogwild.jit.capture.lookups import Lookup, Lookups
from hogwild.jit.capture.numbers import Number, Position
from hogwild.jit.capture.recorder import Recorder
from hogwild.jit.refusal import Refusal
from hogwild.model import losses
from hogwild.runtime import internals
from hogwild.runtime.internals import has_values
from hogwild.speedups.step import GatedStep
from hogwild.verify.copies import ModelCopies
from hogwild.verify.observation import Observation

_MOST_PARTS = 256
_SCALARS = (type(None), bool, int, float, str)


@dataclass
class Recording:
    """The graph's outputs are the loss with the logged tensors, the dense gradients, and those of each lookup."""

    graph: Graph
    guards: Guards
    parameters: list[Tensor] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    logged: list[tuple[str, Number | float | None]] = field(default_factory=list)
    """None for a value that is among the graph's outputs."""
    owners: list[Tensor] = field(default_factory=list)
    addresses: list[tuple[int, int]] = field(default_factory=list)

    def note_addresses(self, columns: Sequence[object]) -> None:
        """Call it outside the sandbox, where the model's tensors are in their own memory."""
        self.owners = [buffer.owner for buffer in self.graph.buffers if buffer.owner is not None]
        self.owners += [column for column in columns if isinstance(column, Tensor) and has_values(column)]
        self.addresses = self._addresses_now()

    def change(self, thorough: bool) -> str | None:
        position = self.graph.position
        if position.conditions and not position.conditions_hold():
            return "something that the step decides by current_worker()"
        if not thorough:
            return None
        # The kernels have these addresses, whether or not the guards can reach their tensors.
        if self.addresses != self._addresses_now():
            return self.guards.change() or "the memory of a tensor that the step reads"
        return self.guards.change()

    def _addresses_now(self) -> list[tuple[int, int]]:
        return [(owner.data_ptr(), owner.nbytes) for owner in self.owners]


class _RecordingContext(Context):
    def __init__(self, position: Position, outer: Context) -> None:
        super().__init__(position.stand_in_for(outer.worker), position.number("step"), position.number("progress"))
        self.values: list[tuple[str, Any]] = []

    def log(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, Tensor):  # copied now, since the step may go on to change it
                value = value.detach().reshape(1).to(torch.float64, copy=True)
            self.values.append((str(name), value))


class StepRecorder:
    """It learns from the first recording which of a batch's tensors may have any length."""

    def __init__(self, step: GatedStep) -> None:
        self._step = step
        self.has_bags = any(isinstance(layer, nn.EmbeddingBag) and layer.sparse for layer in step.task.model.modules())
        self._ragged: frozenset[int] | None = None

    def kind_of(self, batch: Any) -> Hashable:
        if self.has_bags:
            batch = batches.with_csr_parts(batch)
        tensors: list[Tensor] = []
        structure = _structure_of(batch, tensors)
        if not tensors or len(tensors) > _MOST_PARTS:
            raise Refusal(f"a batch must hold from 1 to {_MOST_PARTS} tensors")
        ragged = self._ragged or ()
        if self._ragged is None and self.has_bags:  # or no two batches might be of one kind, and none be recorded
            ragged = frozenset(place for place, tensor in enumerate(tensors) if tensor.dim() == 1)
        return structure, *[
            (tensor.dtype, tensor.dim()) if place in ragged else (tensor.dtype, tensor.shape, tensor.stride())
            for place, tensor in enumerate(tensors)
        ]

    def record(self, seen: Observation, surroundings: Callable[[], AbstractContextManager] = nullcontext) -> Recording:
        seen.refuse_what_needs_python()
        task = self._step.task
        batch = batches.with_csr_parts(seen.batch()) if self.has_bags else seen.batch()
        guards = Guards(seen.nodes, seen.calls.globals)
        found: list[Recording] = []

        def run() -> dict[str, Tensor]:
            with surroundings():
                found.append(self._record(batch, guards))
            return {}

        ModelCopies({"": task.model}, leaves=seen.leaves, written=seen.written.keys()).run(run)
        [recording] = found
        recording.note_addresses(self._step.columns.columns if self._step.columns else ())
        if self._ragged is None:
            self._ragged = recording.graph.ragged
        if not self._ragged <= recording.graph.ragged:
            raise Refusal("the step uses the number of ids in its bags, which changes from batch to batch")
        return recording

    def _record(self, batch: Any, guards: Guards) -> Recording:
        task = self._step.task
        position = Position(active_context())
        context = _RecordingContext(position, active_context())
        parameters: list[Tensor] = []
        found: list[Lookup] = []

        def outputs(own_batch: Any, watch: AbstractContextManager, lookups: Lookups) -> list[Tensor | Leaf]:
            with context.active(), watch:
                loss, extras = losses.split(task.loss(task.model, own_batch))
                context.log(extras)
            if loss is None:
                raise Refusal("the loss gave nothing to train on", final=False)
            with context.active():
                loss.backward()
            numbers = loss.detach().reshape(1)
            logged = [value for _, value in context.values if isinstance(value, Tensor)]
            results: list[Tensor | Leaf] = [torch.cat([numbers.double(), *logged]) if logged else numbers]
            for parameter in self._step.updater.named.values():
                if parameter.grad is not None:
                    parameters.append(parameter)
                    results.append(parameter.grad.contiguous())
            found.extend(lookups.joined())
            return results + [output for lookup in found for output in lookup.outputs]

        graph = record(outputs, batch, position, [*task.model.parameters(), *task.model.buffers()])
        for lookup in found:
            if any(lookup.table is parameter for parameter in parameters):
                raise Refusal("a table gets both a sparse and a dense gradient")
            if any(own for own in internals.tensor_hooks(lookup.table)):
                raise Refusal("a sparse table has a hook", final=False)
            lookup.outputs = [Leaf(-1)] * len(lookup.outputs)  # only their number is needed from here on
        logged = [(name, _constant_or_number(value)) for name, value in context.values]
        return Recording(graph, guards, parameters, found, logged)


def record(
    outputs: Callable[[Any, AbstractContextManager, Lookups], Sequence[Tensor | Leaf]],
    batch: Any,
    position: Position,
    owners: Iterable[Tensor],
) -> Graph:
    """`outputs` gets a copy of the batch, and a context in which to run the user's code. Call it in a sandbox."""
    if torch.is_anomaly_enabled():
        raise Refusal("anomaly detection is on", final=False)
    batch = batches.map_tensors(batch, lambda tensor: tensor.clone())
    inputs = [part for part in batches.leaves(batch) if isinstance(part, Tensor)]
    recorder = Recorder(position, filter(has_values, owners))
    graph = recorder.graph
    graph.inputs = [recorder.view_of(tensor, is_new=True) for tensor in inputs]
    lookups = Lookups(recorder, inputs)
    watch = FunctionWatch(recorder, inputs, lookups)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # the real step has given them
        stack.enter_context(recorder)
        results = outputs(batch, watch, lookups)
    if recorder.refusal:
        raise recorder.refusal
    graph.outputs = [result if isinstance(result, Leaf) else recorder.view_of(result) for result in results]
    used = {output.buffer for output in graph.outputs if not isinstance(output, Leaf)}
    for operation in graph.operations:
        used |= operation.reads
        if not operation.changes.isdisjoint(view.buffer for view in graph.inputs):
            raise Refusal("the step changes its batch in place")
    untouched = set(range(len(inputs))) - watch.touched
    graph.ragged = frozenset(place for place in untouched if graph.inputs[place].buffer not in used)
    return graph


def _constant_or_number(value: Any) -> Number | float | None:
    if isinstance(value, Tensor):
        return None
    return value if type(value) is Number else losses.as_floats({"": value})[0][1]


def _structure_of(batch: Any, tensors: list[Tensor]) -> Hashable:
    if type(batch) is Tensor and batch.layout == torch.strided:
        if batch.requires_grad:
            raise Refusal("a batch holds a tensor that needs a gradient")
        tensors.append(batch)
        return "tensor"
    if isinstance(batch, tuple | list) and len(batch) <= _MOST_PARTS:
        return type(batch).__name__, *[_structure_of(part, tensors) for part in batch]
    if type(batch) is dict:
        return tuple((key, _structure_of(part, tensors)) for key, part in batch.items())
    if type(batch) in _SCALARS:
        return (repr(batch),)
    raise Refusal(f"a batch holds a {type(batch).__name__} that is more than dense tensors and plain values")
