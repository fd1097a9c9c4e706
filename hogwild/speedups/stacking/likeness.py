"""What rules stacking out. A stack runs the first member's code for all, and no trial can see all that this means."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.jit.refusal import Refusal
from hogwild.runtime import internals, randomness
from hogwild.runtime.internals import has_values
from hogwild.runtime.serialization import reachable
from hogwild.runtime.serialization.reachable import Node
from hogwild.worker.learner import Learner

_MOST_KINDS = 32
Outline = list[tuple[Node, Any]]


def like_groups(learners: Sequence[Learner]) -> list[tuple[list[Learner], Refusal | None]]:
    """Members that may be stacked together. For one that is alone in its group, the reason."""
    groups: list[list[Learner]] = []
    kinds: list[tuple[list[Learner], Outline]] = []
    reasons: dict[Learner, Refusal] = {}
    for learner in learners:
        try:
            if learner.optimizers.sparse:
                raise Refusal("the model has sparse gradients")
            outline = list(_outline(learner))
        except Refusal as refusal:
            groups.append([learner])
            reasons[learner] = refusal
            continue
        for group, theirs in kinds[-_MOST_KINDS:]:
            difference = _difference(group[0], theirs, learner, outline)
            if difference is None:
                group.append(learner)
                break
            reasons.setdefault(group[0], difference)
            reasons.setdefault(learner, difference)
        else:
            groups.append([learner])
            kinds.append((groups[-1], outline))
    lonely = Refusal("no other member of its worker can be stacked")
    return [(stack, reasons.get(stack[0], lonely) if len(stack) == 1 else None) for stack in groups]


def refuse_unlike(learners: Sequence[Learner]) -> None:
    """Raises Refusal unless the members differ only in their tensors' values."""
    first = list(_outline(learners[0]))
    for learner in learners[1:]:
        refusal = _difference(learners[0], first, learner, list(_outline(learner)))
        if refusal:
            raise refusal


def _difference(first: Learner, ours: Outline, second: Learner, theirs: Outline) -> Refusal | None:
    for (node, our_value), (_, other) in zip(ours, theirs, strict=False):
        if not _equal(our_value, other):
            return Refusal(f"`{node.name}` differs between {first.placement.name} and {second.placement.name}")
    return None


def _outline(learner: Learner) -> Iterator[tuple[Node, Any]]:
    """All that a member holds, in a fixed order, as values that can be compared."""
    model = learner.task.model
    registered = {*model.parameters(), *model.buffers()}
    storages = {tensor.untyped_storage().data_ptr() for tensor in registered if has_values(tensor) and tensor.numel()}
    if len(storages) != sum(tensor.numel() > 0 for tensor in registered):
        raise Refusal("some of the model's tensors are views of each other")
    tables = {id(table) for module in model.modules() for table in internals.tensor_tables(module)}
    nodes = list(reachable.walk({"model": model, "loss": learner.task.loss}))
    indices = {id(node.value): index for index, node in enumerate(nodes)}
    for node in nodes:
        value = node.value
        contents = list(reachable.contents(node.value))
        yield node, (type(value), len(contents), _essence(node, isinstance(value, Tensor) and value in registered))
        for key, held in contents:
            child = Node(held, node, key)
            if has_values(held) and held.untyped_storage().data_ptr() in storages and id(value) not in tables:
                raise Refusal(
                    f"`{child.name}` holds a weight outside the module's own tables, where a stack cannot replace it"
                )
            is_hook = isinstance(value, OrderedDict) and type(key) is int  # each hook gets a number of its own
            yield child, (is_hook or key, held if type(held) in reachable.PLAIN_TYPES else indices[id(held)])


def _essence(node: Node, is_registered: bool) -> Any:
    """What there is to an object besides the objects that it holds."""
    value = node.value
    if is_registered:
        if any(internals.tensor_hooks(value)) or not value.is_contiguous():
            raise Refusal(f"`{node.name}` has a hook or an unusual layout")
        return value.shape, value.dtype, value.requires_grad, tuple(vars(value).items())
    if isinstance(value, FunctionType):
        return value.__code__
    if randomness.is_own_generator(value):
        return None  # an observed step drew nothing from it
    if isinstance(value, Tensor | np.ndarray | np.generic | type):
        return value
    if isinstance(value, dict | list | tuple | set | frozenset) or type(value).__dictoffset__:
        return getattr(value, "__name__", None)
    return None if isinstance(value, CellType | MethodType) or hasattr(type(value), "__slots__") else value


def _equal(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple:
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, Tensor):
        return has_values(first) and first.dtype == second.dtype and torch.equal(first, second)
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)
