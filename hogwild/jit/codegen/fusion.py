"""Computes a result where it is used, so that it never goes to memory."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from hogwild.jit.capture.graph import Call, Operation
from hogwild.jit.codegen import tiles
from hogwild.jit.codegen.expressions import Apply, Load, Lookup, Node, Strided, rewrite
from hogwild.jit.codegen.primitives import COSTLY
from hogwild.jit.codegen.statements import Assign, Product, Statement, coalesced, is_dense
from hogwild.jit.codegen.target import Target

Step = Statement | Operation | Call
_SMALLEST = 1 << 14
"""A smaller result stays in the nearest cache, and simple kernels are shared, which saves compiling."""
_MOST_LOADS = 24


def fused(steps: Sequence[Step], kept: Collection[int], processor: Target) -> list[Step]:
    """`kept` are the buffers that must be written, since they outlast the step.

    Only a result with one reader is moved. Computed twice, it could differ, as other workers write the weights.
    """
    steps = _without_rewrites(steps)
    result: list[Step | None] = list(steps)
    readers = defaultdict(list)
    writers = defaultdict(list)
    for index, step in enumerate(steps):
        for buffer in step.reads:
            readers[buffer].append(index)
        for buffer in step.writes:
            writers[buffer].append(index)
    for index, producer in enumerate(result):
        if not (isinstance(producer, Assign | Product) and producer.target):
            continue
        buffer = producer.target.buffer
        if buffer in kept or writers[buffer] != [index] or len(readers[buffer]) != 1:
            continue
        [later] = readers[buffer]
        consumer = result[later]
        if later <= index or not isinstance(consumer, Assign):
            continue
        if any(index < writer <= later for operand in producer.reads for writer in writers[operand]):
            continue
        joined: Statement | None
        if isinstance(producer, Product):
            joined = _as_start(producer, consumer) or _rectified(producer, consumer)
            joined = joined or _copied(producer, consumer) or _transposed(producer, consumer, processor)
        else:
            joined = _inlined(producer, consumer)
        if joined:
            result[later] = joined
            result[index] = None
    return _needed([step for step in result if step is not None], kept)


def _without_rewrites(steps: Sequence[Step]) -> list[Step]:
    """A change in place of what the statement before has computed becomes a part of that."""
    result: list[Step] = []
    for step in steps:
        last = result[-1] if result else None
        joined: Statement | None = None
        if isinstance(last, Assign) and isinstance(step, Assign):
            joined = _rewritten(last, step)
        elif isinstance(last, Product) and isinstance(step, Assign) and step.writes == last.writes:
            joined = _rectified(last, step)
        if joined:
            result[-1] = joined
        else:
            result.append(step)
    return result


def _rewritten(first: Assign, second: Assign) -> Assign | None:
    target = first.target
    if target is None or second.target != target or target.numel < _SMALLEST or target.lookups:
        return None
    uses = {load for load in second.loads if load.buffer == target.buffer}
    if uses != {target} or target.buffer in first.reads or first.reductions or not is_dense(target):
        return None
    return Assign(target, rewrite(second.value, lambda part: first.value if part == target else part))


def _needed(steps: Sequence[Step], kept: Collection[int]) -> list[Step]:
    """Without the statements whose results nothing reads."""
    wanted = set(kept)
    needed = []
    for step in reversed(steps):
        if not (isinstance(step, Assign | Product) and step.target) or step.target.buffer in wanted:
            needed.append(step)
            wanted |= step.reads
    return needed[::-1]


def _as_start(product: Product, consumer: Assign) -> Product | None:
    """A product that is only added to something starts from that, as the gradients of a recurrent net do."""
    value = consumer.value
    target = consumer.target
    if (
        product.start
        or product.is_rectified
        or not (target and isinstance(value, Apply) and value.name == "+" and is_dense(target))
    ):
        return None
    loads = [load for load in value.operands if isinstance(load, Load) and not load.lookups]
    if len(loads) != 2 or target.lookups or any(load.strides != target.strides for load in loads):
        return None
    use, other = loads if loads[0].buffer == product.target.buffer else loads[::-1]
    if other.buffer == use.buffer or not _is_whole_result(use, product):
        return None
    shape = product.target.shape
    strides = product.target.strides
    return replace(product, target=target.as_strided(shape, strides), start=other.as_strided(shape, strides))


def _rectified(product: Product, consumer: Assign) -> Product | None:
    """A ReLU of a product is taken while that is still in registers."""
    target = consumer.target
    if not (target and is_dense(target) and not target.lookups and len(consumer.loads) == 1):
        return None
    [use] = consumer.loads
    if use.strides != target.strides or not _is_whole_result(use, product) or consumer.value != use.at_least(0):
        return None
    if target.buffer in (product.left.buffer, product.right.buffer) or (target.buffer == use.buffer and target != use):
        return None
    if product.start and product.start.buffer == target.buffer and target != use:
        return None
    return replace(product, target=target.as_strided(product.target.shape, product.target.strides), is_rectified=True)


def _copied(product: Product, consumer: Assign) -> Product | None:
    """A product that is only copied, as by `cat`, is written where the copy would go."""
    target = consumer.target
    use = consumer.value
    if not (target and isinstance(use, Load)) or target.lookups or use.lookups or target.buffer in product.reads:
        return None
    if use.strides != target.strides or not (is_dense(target) and _is_whole_result(use, product)):
        return None
    return replace(product, target=target.as_strided(product.target.shape, product.target.strides))


def _transposed(product: Product, consumer: Assign, processor: Target) -> Product | None:
    """A product that is only copied into the transposed layout is computed the other way round."""
    target = consumer.target
    use = consumer.value
    if not (target and isinstance(use, Load) and processor.has_masks) or target.lookups or use.lookups:
        return None
    if product.start or product.summed != 1 or target.buffer in product.reads:
        return None
    if not (is_dense(target) and is_dense(use) and _is_whole_result(use, product)):
        return None
    moved = seen_through(product.target, coalesced(Assign(use, target)))
    *outer, rows, columns, terms = range(len(product.target.shape))
    if not isinstance(moved, Load) or moved.strides[rows] != 1 or product.left.strides[rows] != 1:
        return None
    height, width = moved.shape[rows], moved.shape[columns]
    before = tiles.cycles_for_a_term(height, width, use.dtype, processor)
    if tiles.cycles_for_a_term(width, height, use.dtype, processor) > 1.2 * before:
        return None
    swapped = [load.permute(*outer, columns, rows, terms) for load in (moved, product.right, product.left)]
    return replace(product, target=swapped[0], left=swapped[1], right=swapped[2])


def _is_whole_result(use: Load, product: Product) -> bool:
    written = product.target.permute(*range(len(product.target.shape) - product.summed))
    is_same_block = (written.buffer, written.offset, written.numel) == (use.buffer, use.offset, use.numel)
    return is_same_block and is_dense(written)


def _inlined(producer: Assign, consumer: Assign) -> Assign | None:
    assert producer.target
    if producer.target.numel < _SMALLEST or producer.reductions or producer.target.lookups:
        return None
    producer = coalesced(producer)
    assert producer.target
    buffer = producer.target.buffer
    consumer = _with_dims_of(producer.target, consumer)
    uses = {load for load in consumer.loads if load.buffer == buffer}
    is_cheap = not any(isinstance(node, Apply) and node.name in COSTLY for node in producer.nodes)
    most_repeats = 1.25 if producer.loads or not is_cheap else 1024
    if len(uses) > 1 or consumer.strided[0].numel > most_repeats * producer.target.numel:
        return None
    if len(consumer.loads) + len(producer.loads) > _MOST_LOADS:
        return None
    [use] = uses
    value = seen_through(use, producer)
    if value is None or _needs_gathers(use, value):
        return None
    return consumer.map(lambda part: value if part == use else part)


def _needs_gathers(use: Load, value: Node) -> bool:
    """Whether the use reads whole vectors, and the value could not."""
    dims = [dim for dim, stride in enumerate(use.strides) if stride == 1]
    return any(load.strides[dim] not in (0, 1) for load in Assign(None, value).loads for dim in dims)


def _with_dims_of(target: Load, consumer: Assign) -> Assign:
    """Splits each dimension that runs over several of the producer's, as one does after `reshape`."""
    for size, stride in reversed(list(zip(target.shape, target.strides, strict=True))):
        use = next(load for load in consumer.loads if load.buffer == target.buffer)
        for dim, length in enumerate(use.shape):
            if use.strides[dim] == stride and length > size and length % size == 0:
                consumer = consumer.map(partial(Strided.split, dim=dim, inner=size))
                break
    return consumer


def seen_through(use: Load, producer: Assign) -> Node | None:
    """A coalesced producer's value at the entries that `use` names, if each dimension moves along one of its own."""
    target = producer.target
    assert target
    if use.dtype != target.dtype or not target.shape or min((*use.strides, *target.strides)) < 0:
        return None
    rest = use.offset - target.offset
    first = []
    for stride in target.strides:
        index, rest = divmod(rest, stride)
        first.append(index)
    last = list(first)
    moves = []
    looked_up = [(lookup.size, lookup.stride) for lookup in use.lookups]
    for size, stride in [*zip(use.shape, use.strides, strict=True), *looked_up]:
        stride *= size > 1
        dim = next((dim for dim, length in enumerate(target.strides) if length <= stride), 0)
        step, remainder = divmod(stride, target.strides[dim])
        if remainder:
            return None
        last[dim] += step * (size - 1)
        moves.append((dim, step))
    if rest or first[0] < 0 or any(map(int.__ge__, last, target.shape)):
        return None
    if use.lookups and not all(isinstance(part, Load) for part in producer.strided):
        return None

    def moved(part: Strided) -> Strided:
        shift = sum(index * stride for index, stride in zip(first, part.strides, strict=True))
        strides = [step * part.strides[dim] for dim, step in moves]
        new = part.as_strided(use.shape, strides[: len(use.shape)], shift)
        if isinstance(new, Load):
            added = zip(use.lookups, strides[len(use.shape) :], strict=True)
            new.lookups += tuple(Lookup(lookup.index, lookup.size, stride) for lookup, stride in added if stride)
        return new

    return rewrite(producer.value, moved)
