"""Turns a graph's kernels into generated ones where it can, and leaves the rest to torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from hogwild.runtime import dispatch
from hogwild.runtime.jit.engine import can_run_code, compiler
from hogwild.runtime.jit.values import FLOAT
from hogwild.speedups.codegen import loops, tiles
from hogwild.speedups.codegen.calls import KernelCall
from hogwild.speedups.codegen.fusion import fused
from hogwild.speedups.codegen.lowerings import LOWERINGS
from hogwild.speedups.codegen.statements import Load, Product, Statement
from hogwild.speedups.codegen.writer import DTYPES, LeftToTorch, Step, Writer, reads_of, require, writes_of
from hogwild.speedups.graph.graph import Graph, Operation, View, substitute

_FEWEST_LANES = 8
"""Narrower vectors have no masks, and torch's kernels are faster there."""
_MOST_FOR_ONE_THREAD = 1 << 15
"""Torch spreads a larger tensor over its threads, if it has several."""


@dataclass
class Generated:
    calls: list[KernelCall]
    reads: set[int]
    writes: set[int]


def generate(graph: Graph) -> tuple[Graph, list[Operation | Generated]]:
    """The graph with the buffers that the new kernels need, and what to run for it."""
    lanes = compiler().vector_bytes // FLOAT.itemsize if can_run_code() else 0
    writer = Writer(graph.buffers, lanes)
    for operation in graph.operations:
        if not operation.is_empty:
            _lower(operation, writer)
    kept = {output.buffer for output in graph.outputs if isinstance(output, View)}
    kept |= {number for number, buffer in enumerate(graph.buffers) if buffer.owner is not None}
    return replace(graph, buffers=writer.buffers), [_with_kernels(step, lanes) for step in fused(writer.steps, kept)]


def _lower(operation: Operation, writer: Writer) -> None:
    before = len(writer.steps)
    try:
        require(operation.is_torchs and writer.lanes >= _FEWEST_LANES)
        lowering = LOWERINGS.get(dispatch.name_out_of_place(operation.kernel))
        if lowering is None:
            raise LeftToTorch
        arguments = dispatch.all_arguments(operation.kernel, operation.args, operation.kwargs)
        lowering(writer, *substitute([*operation.results, *arguments], _load_of))
    except LeftToTorch:
        writer.forget_copies({load.buffer for load in writer.copies} if len(writer.steps) > before else set())
        writer.steps[before:] = [operation]
    writer.forget_copies(operation.changes)


def _load_of(view: View) -> Load:
    require(view.dtype in DTYPES and 0 not in view.shape)
    load = Load(view.buffer, DTYPES[view.dtype], view.offset, view.shape, view.strides)
    require(load.numel <= _MOST_FOR_ONE_THREAD or torch.get_num_threads() == 1)
    return load


def _with_kernels(step: Step, lanes: int) -> Operation | Generated:
    calls: Sequence[KernelCall]
    if isinstance(step, Statement):
        calls = [loops.call_of(step, lanes)]
    elif isinstance(step, Product):
        calls = list(tiles.calls_of(step, lanes))
    else:
        return step
    return Generated(list(calls), reads_of(step), writes_of(step))
