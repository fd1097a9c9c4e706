"""Runs a graph's kernels on fixed buffers."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.data import batches
from hogwild.runtime import dispatch
from hogwild.speedups.graph.graph import Graph, Leaf, Operation, View, substitute
from hogwild.speedups.replay import calls
from hogwild.speedups.replay.memory import Memory


class Program:
    """It is bound to the memory that the model has when it is built."""

    has_fixed_outputs = True

    def __init__(self, graph: Graph, operations: Sequence[Operation], kept: Iterable[View]) -> None:
        """`kept` are the views that are read after the last of these operations."""
        self._graph = graph
        self.memory = Memory(graph, operations, [*kept, *graph.inputs, *(view for view, _ in graph.numbers)])
        self.inputs = [
            None if place in graph.ragged else self.memory.tensor(view) for place, view in enumerate(graph.inputs)
        ]
        self.leaves: Sequence[Tensor] = ()
        self._numbers = [(self.memory.tensor(view).numpy(), number) for view, number in graph.numbers]
        self._calls: list[calls.Call] = []
        for operation in operations:
            if operation.name not in calls.EMPTY:
                self._calls.append(self.bind(operation, partial(self._calls.__setitem__, len(self._calls))))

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
        with dispatch.kernels_only(), np.errstate(all="ignore"):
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


def replay_of(graph: Graph) -> Program:
    outputs = [output for output in graph.outputs if isinstance(output, View)]
    return Program(graph, _with_products_transposed(graph), outputs)


def _with_products_transposed(graph: Graph) -> list[Operation]:
    """A batched product that is only copied into its transpose is computed that way at once. A stack has many."""
    readers: dict[int, list[Operation]] = {}
    for operation in graph.operations:
        for buffer in operation.reads:
            readers.setdefault(buffer, []).append(operation)
    outputs = {output.buffer for output in graph.outputs if isinstance(output, View)}
    operations = []
    dropped = set()
    for operation in graph.operations:
        product = operation.results[0] if operation.kernel is torch.ops.aten.bmm.default else None
        own = readers.get(product.buffer, []) if product and product.buffer not in outputs else []
        if product and len(own) == 1 and own[0].name == "clone" and own[0].args[0] == product.transposed():
            copy = own[0]
            args = tuple(factor.transposed() for factor in reversed(operation.args))
            operations.append(Operation(operation.kernel, args, {}, copy.results, operation.reads, copy.writes, set()))
            dropped.add(copy)
        elif operation not in dropped:
            operations.append(operation)
    return operations
