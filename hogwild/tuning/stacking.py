"""What rules stacking out. A stack runs the first member's code for all, and no trial can see all that this means."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from hogwild.data.sources import Columns, IndexedSource
from hogwild.model.fingerprint import has_values
from hogwild.runtime import internals, randomness
from hogwild.runtime.serialization import reachable
from hogwild.runtime.serialization.reachable import Node
from hogwild.tuning.chooser import Refusal
from hogwild.worker.learner import Learner

# Each treats every element on its own, so a stack of members gets each member's own update.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad),
    *(optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam),
)
_MOST_WEIGHTS = 250_000
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def columns_to_stack(learners: Sequence[Learner]) -> Columns:
    """The members' data. Raises Refusal if a stack would be wrong or slow, whatever their steps do."""
    first = learners[0]
    source, model = first.task.source, first.task.model
    if not (isinstance(source, IndexedSource) and isinstance(source.load, Columns)):
        raise Refusal("`data` is not tensors or arrays")
    for optimizer in (each for learner in learners for each in learner.optimizers.all):
        if type(optimizer) not in _ELEMENTWISE or internals.has_step_hooks(optimizer):
            raise Refusal(f"this {type(optimizer).__name__} may not treat each weight on its own")
    if first.optimizers.sparse:
        raise Refusal("the model has sparse gradients")
    large = sum(each.numel() for each in model.parameters()) > _MOST_WEIGHTS
    if first.config.device.type == "cpu" and (
        large or any(isinstance(each, _CONVOLUTIONS) for each in model.modules())
    ):
        raise Refusal("on the CPU, members that are large or convolutional are faster in turn")
    return source.load


def refuse_unlike(learners: Sequence[Learner]) -> None:
    """Raises Refusal unless the members differ only in the values of their parameters, buffers and optimizer state."""
    first, *others = (list(_outline(each)) for each in learners)
    for learner, outline in zip(learners[1:], others, strict=True):
        for (node, ours), (_, theirs) in zip(first, outline, strict=False):
            if not _equal(ours, theirs):
                raise Refusal(
                    f"`{node.name}` differs between {learners[0].placement.name} and {learner.placement.name}"
                )


def _outline(learner: Learner) -> Iterator[tuple[Node, Any]]:
    """All that a member holds, in a fixed order, as values that can be compared."""
    model = learner.task.model
    registered = {*model.parameters(), *model.buffers()}
    storages = {each.untyped_storage().data_ptr() for each in registered if has_values(each) and each.numel()}
    if len(storages) != sum(each.numel() > 0 for each in registered):
        raise Refusal("some of the model's tensors are views of each other")
    tables = {id(table) for module in model.modules() for table in internals.tensor_tables(module)}
    groups = [(type(each), each.param_groups) for each in learner.optimizers.all]
    tables |= {id(group["params"]) for _, own in groups for group in own}
    nodes = list(reachable.walk({"model": model, "loss": learner.task.loss, "optimizer": groups}))
    places = {id(node.value): place for place, node in enumerate(nodes)}
    for node in nodes:
        value, contents = node.value, list(reachable.contents(node.value))
        yield node, (type(value), len(contents), _essence(node, isinstance(value, Tensor) and value in registered))
        for key, held in contents:
            child = Node(held, node, key)
            if has_values(held) and held.untyped_storage().data_ptr() in storages and id(value) not in tables:
                raise Refusal(
                    f"`{child.name}` holds a weight outside the module's own tables, where a stack cannot replace it"
                )
            is_hook = isinstance(value, OrderedDict) and type(key) is int  # each hook gets a number of its own
            yield child, (is_hook or key, held if type(held) in reachable.PLAIN_TYPES else places[id(held)])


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
