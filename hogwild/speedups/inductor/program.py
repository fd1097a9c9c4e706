"""Runs a compiled graph: first the kernels that stay with torch, then the library."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hogwild.speedups.graph.graph import Graph, Operation, View
from hogwild.speedups.inductor.mask_kernel import fill_mask
from hogwild.speedups.inductor.source import Source
from hogwild.speedups.replay.calls import Call
from hogwild.speedups.replay.program import Program


class CompiledProgram(Program):
    has_fixed_outputs = False

    def __init__(
        self,
        graph: Graph,
        torchs: Sequence[Operation],
        source: Source,
        library: Callable[[list[Tensor]], list[Tensor]],
        mask_seed: Callable[[], int] | None,
    ) -> None:
        """With `mask_seed`, dropout draws from a faster generator than torch's."""
        self._mask_seed = mask_seed
        others = [output for output in graph.outputs if isinstance(output, View) and output not in source.outputs]
        super().__init__(graph, torchs, [*source.inputs, *others])
        self._library = library
        self._arguments = list(map(self.memory.tensor, source.inputs))
        self._results: list[Tensor] = []
        self._returns_all = source.outputs == graph.outputs
        self._places = [source.outputs.index(own) if own in source.outputs else None for own in graph.outputs]

    def run(self) -> None:
        if self._calls or self._numbers:
            super().run()
        self._results = self._library(self._arguments)

    def outputs(self) -> list[Tensor]:
        if self._returns_all:
            return self._results
        return [
            self.value_of(output) if place is None else self._results[place]
            for place, output in zip(self._places, self._graph.outputs, strict=True)
        ]

    def bind(self, operation: Operation, replace: Callable[[Call], None]) -> Call:
        seed = self._mask_seed
        is_mask = operation.kernel is torch.ops.aten.bernoulli_.float and not operation.kwargs
        view = operation.args[0] if is_mask else None
        if not (seed and view and view == self._graph.buffers[view.buffer].whole):
            return super().bind(operation, replace)
        if view.dtype not in (torch.float32, torch.float64):
            return super().bind(operation, replace)
        mask = self.memory.tensor(view)
        flat = mask.as_strided([mask.numel()], [1]).numpy()
        chance = float(operation.args[1]) if len(operation.args) > 1 else 0.5
        fill = fill_mask(flat.dtype)
        return lambda: fill(flat, chance, seed(), view.buffer)
