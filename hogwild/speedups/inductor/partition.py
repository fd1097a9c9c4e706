"""Divides a graph between torch's own kernels, which run first, and the library that Inductor builds."""

from hogwild.speedups.graph.graph import Graph, Operation
from hogwild.speedups.inductor.checks import CHECKED
from hogwild.verify.refusal import Refusal

_WRITES_STATISTICS = ("native_batch_norm", "_native_batch_norm_legit")


def partition(graph: Graph) -> tuple[list[Operation], list[Operation]]:
    """Torch's operations, and the library's.

    Torch keeps whatever Inductor is not known to run with the same meaning, and so every draw. It also keeps writes
    to memory that the library does not own. Inductor would store such a tensor whole and late, and so erase what
    other workers wrote meanwhile. With each of these, torch keeps all that must happen before it.
    """
    kept = {operation for operation in graph.operations if not (operation.is_plain or operation.name in CHECKED)}
    while True:
        kept = _with_earlier(graph.operations, kept)
        compiled = [operation for operation in graph.operations if operation not in kept]
        owned = {buffer for operation in compiled for buffer in operation.writes - operation.changes}
        foreign_writes = {own for own in compiled if not own.changes <= owned and own.name not in _WRITES_STATISTICS}
        if not foreign_writes:
            break
        kept |= foreign_writes
    if 2 * len(compiled) < len(kept):
        unknown = [operation.name for operation in graph.operations if operation in kept and not operation.is_plain]
        raise Refusal(f"most of the step leads up to {unknown[-1] if unknown else 'a write'}, which only torch can run")
    return [operation for operation in graph.operations if operation in kept], compiled


def _with_earlier(operations: list[Operation], chosen: set[Operation]) -> set[Operation]:
    closed = set()
    reads: set[int] = set()
    writes: set[int] = set()
    for operation in reversed(operations):
        must_precede = not (operation.writes.isdisjoint(reads | writes) and operation.reads.isdisjoint(writes))
        if operation in chosen or must_precede:
            closed.add(operation)
            reads |= operation.reads
            writes |= operation.writes
    return closed
