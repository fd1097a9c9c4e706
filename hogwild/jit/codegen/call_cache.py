"""Statements that differ only in their addresses, as those of an unrolled loop do, are worked out once."""

from hogwild.jit.codegen import loops
from hogwild.jit.codegen.calls import Address, KernelCall
from hogwild.jit.codegen.expressions import Apply, Constant, Load, Node, Position, Reduce
from hogwild.jit.codegen.llvm import engine
from hogwild.jit.codegen.statements import Assign
from hogwild.jit.codegen.target import Target

_MOST_FORMS = 8192
_known: dict[tuple, tuple[KernelCall, list[tuple[int, int]]]] = {}
"""By form: a call, and for each of its addresses the position among the arguments and the number in the statement."""


def call_of(statement: Assign, target: Target) -> KernelCall:
    """As `loops.call_of`."""
    numbers: dict[Address, int] = {}
    nodes = [statement.target, *statement.nodes] if statement.target else statement.nodes
    indices = {id(node): index for index, node in enumerate(nodes)}
    form = engine.compiler(), statement.target is None, *[_form_of(node, indices, numbers) for node in nodes]
    known = _known.get(form)
    if known is None:
        if len(_known) >= _MOST_FORMS:
            _known.clear()
        call = loops.call_of(statement, target)
        given = enumerate(call.arguments)
        _known[form] = call, [(position, numbers[part]) for position, part in given if isinstance(part, Address)]
        return call
    call, moved = known
    addresses = list(numbers)
    arguments = list(call.arguments)
    for position, number in moved:
        arguments[position] = addresses[number]
    return KernelCall(call.kernel, arguments, call.tasks, call.cycles)


def _form_of(node: Node, indices: dict[int, int], numbers: dict[Address, int]) -> tuple:
    """Without its address, which gets the next number if it is new."""
    if type(node) is Load:
        number = numbers.setdefault(Address.of(node), len(numbers))
        lookups = [(indices[id(lookup.index)], lookup.size, lookup.stride) for lookup in node.lookups]
        return Load, number, node.dtype.num, node.shape, node.strides, *lookups
    if type(node) is Apply:
        return node.name, node.dtype.num, *[indices[id(operand)] for operand in node.operands]
    if type(node) is Constant:
        return Constant, node.dtype.num, repr(node.value), node.is_argument  # as numbers, 0.0 equals -0.0
    if type(node) is Position:
        return Position, node.offset, node.shape, node.strides
    assert type(node) is Reduce
    return Reduce, node.kind, node.dtype.num, indices[id(node.operand)]
