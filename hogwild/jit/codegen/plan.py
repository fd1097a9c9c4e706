"""Turns a graph's kernels into generated ones where it can, and leaves the rest to torch."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from hogwild.jit.capture.graph import Call, Graph, Operation, View
from hogwild.jit.codegen import call_cache, decompositions, printer, repeating, tiles, transforms, twister
from hogwild.jit.codegen.calls import KernelCall
from hogwild.jit.codegen.expressions import LeftToTorch, Load, require
from hogwild.jit.codegen.faster_in_torch import is_faster_in_torch
from hogwild.jit.codegen.fusion import Step, fused
from hogwild.jit.codegen.llvm import engine
from hogwild.jit.codegen.lowerings import LOWERINGS
from hogwild.jit.codegen.statements import Assign, Loop, Product, Statement, Transform, has_distinct_entries
from hogwild.jit.codegen.target import Target, host
from hogwild.jit.codegen.writer import Writer
from hogwild.runtime import dispatch, nested


@dataclass
class Generated:
    statement: Statement
    calls: list[KernelCall]

    @property
    def reads(self) -> set[int]:
        return self.statement.reads

    @property
    def writes(self) -> set[int]:
        return self.statement.writes


@dataclass
class Plan:
    graph: Graph
    sizes: list[int]
    """In bytes: of the graph's buffers, and then of those that the generated kernels need."""
    steps: list[Generated | Operation | Call]
    has_large_torch_kernels: bool

    @property
    def uses_winograd(self) -> bool:
        return any(isinstance(step, Generated) and isinstance(step.statement, Transform) for step in self.steps)

    def __str__(self) -> str:
        steps = [step.statement if isinstance(step, Generated) else step for step in self.steps]
        return printer.show(steps, self.graph.names)


def generate(graph: Graph, poll: Callable[[], object], allows_winograd: bool) -> Plan:
    """`poll` is called every few milliseconds, and may raise to give up."""
    can_generate = engine.can_run_code() and engine.compiler().target.replaces_torch
    target = engine.compiler().target if can_generate else host()
    kept = {*graph.outside, *graph.kept}
    writer = Writer(graph.sizes, target, kept, allows_winograd)
    has_large_torch_kernels = False
    for step in graph.steps:
        poll()
        is_torchs = isinstance(step, Operation) and is_faster_in_torch(step, target)
        has_large_torch_kernels |= is_torchs
        if is_torchs or not (can_generate and isinstance(step, Operation) and _is_lowered(step, writer)):
            writer.put_back(step.reads | step.writes)
            writer.steps.append(step)
        writer.forget_copies(step.writes)
    steps = []
    fused_steps = fused(writer.steps, kept, target)
    products = Counter(step.target.shape for step in fused_steps if isinstance(step, Product))
    for fused_step in fused_steps:
        poll()
        repeats = products[fused_step.target.shape] if isinstance(fused_step, Product) else 1
        steps.append(_with_kernels(fused_step, target, repeats))
    while can_generate and engine.compiler().compile_some():
        poll()
    return Plan(graph, writer.sizes, steps, has_large_torch_kernels)


def _is_lowered(operation: Operation, writer: Writer) -> bool:
    start = len(writer.steps)
    buffers = len(writer.sizes)
    try:
        _lower(operation, writer)
    except LeftToTorch:
        writer.abandon(start, [*(operation.writes - operation.changes), *range(buffers, len(writer.sizes))])
        return False
    return True


def _lower(operation: Operation, writer: Writer) -> None:
    require(not _overlaps_itself(operation))
    lowering = LOWERINGS.get(dispatch.name_out_of_place(operation.kernel))
    if lowering is None:
        for part in decompositions.decomposed(operation, writer.sizes):
            _lower(part, writer)
        return
    arguments = dispatch.all_arguments(operation.kernel, operation.args, operation.kwargs)
    results = [result if result and 0 not in result.shape else None for result in operation.results]
    require(any(results) or not results)
    operands = (*results, *arguments)
    writer.begin(operands, operation.writes - operation.changes)
    loads: tuple[Load, ...] = nested.substitute(operands, View, writer.load)
    lowering(writer, *loads)


def _overlaps_itself(operation: Operation) -> bool:
    """Whether it changes one view in place and reads another that may share entries with it."""
    if not operation.changes:
        return False
    views = set(nested.instances([operation.args, operation.kwargs], View))
    changed = [view for view in views if view.buffer in operation.changes]
    return any(_may_share_entries(*pair) for pair in itertools.combinations(changed, 2))


def _may_share_entries(first: View, second: View) -> bool:
    if first.buffer != second.buffer or max(first.byte_range[0], second.byte_range[0]) >= min(
        first.byte_range[1], second.byte_range[1]
    ):
        return False
    is_alike = (first.dtype, first.shape, first.strides) == (second.dtype, second.shape, second.strides)
    return not (is_alike and has_distinct_entries((2, *first.shape), (first.offset - second.offset, *first.strides)))


def _with_kernels(step: Step, target: Target, repeats: int) -> Generated | Operation | Call:
    return step if isinstance(step, Operation | Call) else Generated(step, _calls_of(step, target, repeats))


def _calls_of(statement: Statement, target: Target, repeats: int) -> list[KernelCall]:
    if isinstance(statement, Assign):
        return [call_cache.call_of(statement, target)]
    if isinstance(statement, Product):
        return list(tiles.calls_of(statement, target, repeats))
    if isinstance(statement, Transform):
        return [transforms.call_of(statement)]
    if isinstance(statement, Loop):
        body = [call for part in statement.body for call in _calls_of(part, target, statement.tasks * statement.steps)]
        return repeating.calls_of(statement, body)
    return [twister.call_of(statement)]
