"""Runs a graph's kernels on fixed buffers."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from hogwild.data import batches
from hogwild.runtime import dispatch
from hogwild.runtime.jit.engine import in_sequence
from hogwild.speedups.codegen.plan import Generated, generate
from hogwild.speedups.graph.graph import Graph, Leaf, Operation, View, substitute
from hogwild.speedups.replay import calls
from hogwild.speedups.replay.memory import Memory

_NO_CONTEXT = nullcontext()


class Program:
    """It is bound to the memory that the model has when it is built."""

    has_fixed_outputs = True

    def __init__(self, graph: Graph, operations: Sequence[Operation | Generated], kept: Iterable[View]) -> None:
        """`kept` are the views that are read after the last of these operations."""
        self._graph = graph
        self.memory = Memory(graph, operations, [*kept, *graph.inputs, *(view for view, _ in graph.numbers)])
        self.inputs = [
            None if place in graph.ragged else self.memory.tensor(view) for place, view in enumerate(graph.inputs)
        ]
        self.leaves: Sequence[Tensor] = ()
        self._numbers = [(self.memory.tensor(view).numpy(), number) for view, number in graph.numbers]
        self._calls: list[calls.Call] = []
        for _, group in itertools.groupby(operations, type):
            generated = []
            for operation in group:
                if isinstance(operation, Generated):
                    generated += [call.placed(self.memory.address) for call in operation.calls]
                elif not operation.is_empty:
                    self._calls.append(self.bind(operation, partial(self._calls.__setitem__, len(self._calls))))
            if generated:
                self._calls.append(partial(_checked, in_sequence(generated)))
        self._calls_torch = any(isinstance(operation, Operation) for operation in operations)

    @property
    def has_leaves(self) -> bool:
        return bool(self._graph.ragged)

    def load(self, batch: Any) -> None:
        self.leaves = [part for part in batches.leaves(batch) if isinstance(part, Tensor)]
        for buffer, leaf in zip(self.inputs, self.leaves, strict=True):
            if buffer is not None:
                buffer.copy_(leaf)

    def run(self) -> None:
        if self._numbers:
            self._graph.position.refresh()
            for buffer, number in self._numbers:
                buffer[...] = number.compute()
        with dispatch.kernels_only() if self._calls_torch else _NO_CONTEXT:
            for call in self._calls:
                call()

    def outputs(self) -> list[Tensor]:
        return list(map(self.value_of, self._graph.outputs))

    def value_of(self, operand: View | Leaf) -> Tensor:
        if isinstance(operand, View):
            return self.memory.tensor(operand)
        if operand.place in self._graph.ragged:
            return self.leaves[operand.place]
        return self.memory.tensor(self._graph.inputs[operand.place])

    def bind(self, operation: Operation, replace: Callable[[calls.Call], None]) -> calls.Call:
        args, kwargs, results = substitute((operation.args, operation.kwargs, operation.results), self.memory.tensor)
        if operation.is_torchs:
            return calls.bind(operation.kernel, args, kwargs, results, replace)

        def call() -> None:
            given = [self.value_of(argument) if isinstance(argument, Leaf) else argument for argument in args]
            calls.copy_results(results, operation.kernel(*given))

        return call


def replay_of(graph: Graph) -> Callable[[], Program]:
    """A function that builds the program, for the memory that the model has by then."""
    outputs = [output for output in graph.outputs if isinstance(output, View)]
    return partial(Program, *generate(graph), outputs)


def _checked(kernels: Callable[[], float]) -> None:
    if kernels():
        raise IndexError("an index is out of range")
