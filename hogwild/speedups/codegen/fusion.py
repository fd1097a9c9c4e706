"""Computes a large result where it is used, so that it never goes to memory."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial

from hogwild.speedups.codegen.statements import (
    Load,
    Lookup,
    Node,
    Reduce,
    Statement,
    coalesced,
    loads_in,
    nodes_in,
    rewrite,
)
from hogwild.speedups.codegen.writer import Step, cast, reads_of, writes_of

_SMALLEST = 1 << 14
"""A smaller result stays in the nearest cache, and simple kernels are shared, which saves compiling."""
_MOST_LOADS = 32


def fused(steps: Sequence[Step], kept: Collection[int]) -> list[Step]:
    """`kept` are the buffers that must be written, since they outlast the step.

    Only a result with one reader is moved. Computed twice, it could differ, as other workers write the weights.
    """
    result: list[Step | None] = list(steps)
    readers = defaultdict(list)
    writers = defaultdict(list)
    for place, step in enumerate(steps):
        for buffer in reads_of(step):
            readers[buffer].append(place)
        for buffer in writes_of(step):
            writers[buffer].append(place)
    for place, producer in enumerate(result):
        if not isinstance(producer, Statement) or producer.target.numel < _SMALLEST:
            continue
        buffer = producer.target.buffer
        if buffer in kept or writers[buffer] != [place] or len(readers[buffer]) != 1:
            continue
        [later] = readers[buffer]
        consumer = result[later]
        is_overwritten = any(place < own <= later for operand in reads_of(producer) for own in writers[operand])
        if later > place and isinstance(consumer, Statement) and not is_overwritten:
            joined = _inlined(coalesced(producer), consumer)
            if joined:
                result[later] = joined
                result[place] = None
    return [step for step in result if step is not None]


def _inlined(producer: Statement, consumer: Statement) -> Statement | None:
    consumer = _with_dims_of(producer.target, consumer)
    loads = loads_in(consumer.value)
    uses = {load for load in loads if load.buffer == producer.target.buffer}
    is_repeated = len(uses) > 1 or consumer.target.numel > 1.25 * producer.target.numel
    if is_repeated or any(isinstance(node, Reduce) for node in nodes_in(producer.value)):
        return None
    [use] = uses
    if len(loads) + loads.count(use) * len(loads_in(producer.value)) > _MOST_LOADS:
        return None
    value = _seen_through(use, producer)
    if value is None:
        return None
    return Statement(consumer.target, rewrite(consumer.value, lambda load: value if load == use else load))


def _with_dims_of(target: Load, consumer: Statement) -> Statement:
    """Splits each dimension that runs over several of the producer's, as one does after `reshape`."""
    for size, stride in reversed(list(zip(target.shape, target.strides, strict=True))):
        use = next(load for load in loads_in(consumer.value) if load.buffer == target.buffer)
        for dim, own in enumerate(use.shape):
            if use.strides[dim] == stride and own > size and own % size == 0:
                split = partial(Load.split, dim=dim, inner=size)
                consumer = Statement(split(consumer.target), rewrite(consumer.value, split))
                break
    return consumer


def _seen_through(use: Load, producer: Statement) -> Node | None:
    """The producer's value at the entries that `use` names, if each of its dimensions moves along one of theirs."""
    target = producer.target
    rest = use.offset - target.offset
    first = []
    for stride in target.strides:
        index, rest = divmod(rest, stride)
        first.append(index)
    last = list(first)
    moves = []
    for size, stride in [*zip(use.shape, use.strides, strict=True), *((own.size, own.stride) for own in use.lookups)]:
        dim = next((dim for dim, own in enumerate(target.strides) if own <= stride), 0)
        step, remainder = divmod(stride, target.strides[dim])
        if remainder:
            return None
        last[dim] += step * (size - 1)
        moves.append((dim, step))
    if rest or first[0] < 0 or use.dtype != target.dtype or any(map(int.__ge__, last, target.shape)):
        return None

    def moved(load: Load) -> Load:
        offset = load.offset + sum(index * stride for index, stride in zip(first, load.strides, strict=True))
        strides = [step * load.strides[dim] for dim, step in moves]
        added = zip(use.lookups, strides[len(use.shape) :], strict=True)
        lookups = (*load.lookups, *(Lookup(own.value, own.size, stride) for own, stride in added if stride))
        return Load(load.buffer, load.dtype, offset, use.shape, tuple(strides[: len(use.shape)]), lookups)

    return cast(rewrite(producer.value, moved), target.dtype)
