"""Sparse tables in a compiled step. The rows that a batch names get the gradient, so none has the size of a table."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from hogwild.tuning.chooser import Refusal
from hogwild.tuning.compiled.capture import where


def _arguments(function: Callable, args: Sequence, kwargs: dict) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _padding(arguments: dict[str, Any], height: int) -> int:
    return -1 if arguments["padding_idx"] is None else arguments["padding_idx"] % height


def ancestors(roots: Iterable[fx.Node]) -> set[fx.Node]:
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def evaluate(value: Any, known: dict[fx.Node, Any]) -> Any:
    """Compute part of a graph eagerly. `known` holds its inputs, and gains what is computed."""
    if not isinstance(value, fx.Node):
        return value
    if value not in known:
        args, kwargs = fx.map_arg((value.args, value.kwargs), lambda node: evaluate(node, known))
        call: Any = getattr(args[0], str(value.target)) if value.op == "call_method" else value.target
        known[value] = call(*args[value.op == "call_method" :], **kwargs)
    return known[value]


@dataclass
class RaggedBag:
    """A sparse `embedding_bag` with offsets. Its ids vary in number, so it runs before the graph and feeds it."""

    node: fx.Node
    arguments: dict[str, Any]

    @property
    def ragged(self) -> set[fx.Node]:
        """What has an entry for each id."""
        return ancestors(filter(None, [self.arguments["input"], self.arguments["per_sample_weights"]]))

    def forward(self, known: dict[fx.Node, Any]) -> tuple[Tensor, tuple]:
        """The bags' vectors, and the arguments of `kernels.spread_bags` that follow their gradient."""
        given = self.arguments
        table, ids, offsets, weights = (
            evaluate(given[name], known) for name in ("weight", "input", "offsets", "per_sample_weights")
        )
        mean, padding = given["mode"] == "mean", _padding(given, len(table))
        last, skipped = given["include_last_offset"], None if padding < 0 else padding
        vectors = torch.embedding_bag(table.detach(), ids, offsets, False, int(mean), False, weights, last, skipped)[0]
        scales = (vectors[0, :0] if weights is None else weights).numpy()
        return vectors, (ids.numpy(), offsets.numpy(), scales, mean, padding)


def ragged_bags(module: fx.GraphModule) -> list[RaggedBag]:
    bags = []
    for node in module.graph.find_nodes(op="call_function", target=functional.embedding_bag):
        given = _arguments(functional.embedding_bag, node.args, node.kwargs)
        table, ids = given["weight"].meta["example_value"], given["input"].meta["example_value"]
        if given["sparse"] and table.requires_grad and ids.dim() == 1:
            bag = RaggedBag(node, given)
            learned = any(getattr(each.meta.get("example_value"), "requires_grad", False) for each in bag.ragged)
            unusual = given["mode"] == "max" or given["max_norm"] is not None or given["scale_grad_by_freq"]
            if learned or unusual or given["weight"].op != "placeholder" or table.dtype.itemsize < 4:
                cause = "learned weights for its ids" if learned else "options that the compiled step lacks"
                raise Refusal(f"an EmbeddingBag has {cause}{where(node.meta.get('stack_trace'))}")
            bags.append(bag)
    return bags


@dataclass
class Lookup:
    table: Tensor
    ids: Tensor
    """-1 where an id is the padding."""
    rows: Tensor
    is_padded: bool


class RowsAsLeaves(fx.Interpreter):
    """Runs the forward graph, with each sparse lookup giving a leaf tensor."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.lookups: list[Lookup] = []

    def call_function(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if target not in (functional.embedding, functional.embedding_bag):
            return target(*args, **kwargs)
        given = _arguments(target, args, kwargs)
        table, ids = given["weight"], given["input"]
        if not (given["sparse"] and table.requires_grad):
            return target(*args, **kwargs)
        if given["max_norm"] is not None:
            raise Refusal("an embedding's max_norm writes to its table. The option of hogwild.optim does the same")
        padding = _padding(given, len(table))
        rows = functional.embedding(ids, table.detach()).requires_grad_(torch.is_grad_enabled())
        if rows.requires_grad:
            named = ids.long() if padding < 0 else ids.long().masked_fill(ids == padding, -1)
            self.lookups.append(Lookup(table, named, rows, padding >= 0))
        if target is functional.embedding:
            return rows
        if given["mode"] == "max":
            raise Refusal("a sparse EmbeddingBag takes the maximum")
        counted = (ids != padding).unsqueeze(2)
        weights = counted if given["per_sample_weights"] is None else counted * given["per_sample_weights"].unsqueeze(2)
        total = (rows * weights).sum(1)
        return total / counted.sum(1).clamp(min=1) if given["mode"] == "mean" else total
