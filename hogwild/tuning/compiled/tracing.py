"""From the forward graph to a graph of plain operations that gives the loss and every gradient."""

import functools
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from hogwild.runtime import internals
from hogwild.tuning.chooser import Refusal
from hogwild.tuning.compiled.capture import Graph, where
from hogwild.tuning.compiled.draws import DECOMPOSITIONS, Draw, aten, lift_draws
from hogwild.tuning.compiled.lookups import RaggedBag, RowsAsLeaves, ancestors, ragged_bags


@dataclass
class GradientGraph:
    """Its inputs are those of `Graph` that are `used`, the bags' vectors, the constants and the draws.

    Its outputs are the logged vector, the `dense` gradients, ids and rows for each of `tables`, and a gradient for
    each of `bags`. Parameters are named by their place among the inputs of `Graph`.
    """

    source: str
    """All that the compiler needs, as JSON."""
    used: list[int]
    bags: list[RaggedBag]
    constants: list[Tensor]
    draws: list[Draw]
    placeholders: list[fx.Node]
    dense: list[int]
    tables: list[tuple[int, bool]]
    """With whether the ids may hold padding."""


def _short_sum(values: Tensor, dims: list[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """A sum over a few vectors of each sample, such as its negatives, as additions.

    Inductor would vectorise it along the short, strided dimension, which made a skip-gram step six times as slow.
    """
    if dtype or values.dtype not in (torch.float32, torch.float64) or values.dim() < 3 or len(dims or ()) != 1:
        return NotImplemented
    dim = dims[0] % values.dim()  # type: ignore[index]
    if not (0 < dim < values.dim() - 1 and 2 <= values.shape[dim] <= _LONGEST_SHORT_SUM):
        return NotImplemented
    total = functools.reduce(torch.add, values.unbind(dim)).contiguous()
    return total.unsqueeze(dim) if keepdim else total


_LONGEST_SHORT_SUM = 32
_DECOMPOSITIONS: dict[Any, Callable] = {**DECOMPOSITIONS, aten.sum.dim_IntList: _short_sum}


def trace(graph: Graph, inputs: Sequence[Any]) -> GradientGraph:
    nodes, bags = graph.module.graph.find_nodes(op="placeholder"), ragged_bags(graph.module)
    only_for_bags = _only_for(bags)
    used = [place for place, node in enumerate(nodes) if node.users and node not in only_for_bags]
    if not all(isinstance(inputs[place], Tensor) for place in used):
        raise Refusal("the step uses the number of ids in its bags, which changes from batch to batch")
    with torch.no_grad():
        vectors = [bag.forward(dict(zip(nodes, inputs, strict=True)))[0].requires_grad_() for bag in bags]
    dense: list[int] = []
    tables: list[tuple[int, bool]] = []
    written: list[int] = []

    def loss_and_gradients(*tensors: Tensor) -> list[Tensor]:
        given, bag_leaves = dict(zip(used, tensors, strict=False)), tensors[len(used) :]
        known: dict[fx.Node, Any] = dict.fromkeys([*nodes, *only_for_bags])
        known |= {nodes[place]: each for place, each in given.items()}
        known |= {bag.node: leaf for bag, leaf in zip(bags, bag_leaves, strict=True)}
        interpreter, writes = RowsAsLeaves(graph.module), {p: internals.write_count(t) for p, t in given.items()}
        outputs = interpreter.run(initial_env=known)
        written.extend(place for place, each in given.items() if internals.write_count(each) != writes[place])
        learned = {place: each for place, each in given.items() if each.requires_grad}
        leaves = [*learned.values(), *(lookup.rows for lookup in interpreter.lookups), *bag_leaves]
        found = torch.autograd.grad(outputs[graph.loss_place], leaves, allow_unused=True)
        gradients = dict(zip(leaves, found, strict=True))
        dense.extend(place for place, each in learned.items() if gradients[each] is not None)
        results = [outputs[1 - graph.loss_place], *(gradients[learned[place]] for place in dense)]
        for place, table in learned.items():
            if own := [
                each for each in interpreter.lookups if each.table is table and gradients[each.rows] is not None
            ]:
                tables.append((place, any(each.is_padded for each in own)))
                results.append(torch.cat([each.ids.reshape(-1) for each in own]))
                results.append(torch.cat([gradients[each.rows].reshape(-1, table.shape[1]) for each in own]))
        results += [gradients[leaf] for leaf in bag_leaves]
        if any(each is None or each.layout != torch.strided for each in results):
            raise Refusal("a sparse gradient does not come from an embedding that the loss uses")
        # Each in memory of its own, since the update scales them in place.
        return [each.clone(memory_format=torch.contiguous_format) for each in results]

    with internals.python_dispatcher(), warnings.catch_warnings(action="ignore"):
        tracer = make_fx(loss_and_gradients, _DECOMPOSITIONS, tracing_mode="fake", _allow_non_fake_inputs=True)
        module = tracer(*(inputs[place] for place in used), *vectors)
    sparse = {place for place, _ in tables} | {nodes.index(bag.arguments["weight"]) for bag in bags}
    if sparse & set(dense):
        raise Refusal("a table gets both a sparse and a dense gradient")
    if any(inputs[place].requires_grad for place in written):
        raise Refusal("the loss writes to a parameter")
    constants, draws = _lift_constants(module), lift_draws(module.graph)
    _flag_negative_indices(module.graph)
    placeholders = module.graph.find_nodes(op="placeholder")
    return GradientGraph(_source(module), used, bags, constants, draws, placeholders, dense, tables)


def _only_for(bags: Sequence[RaggedBag]) -> set[fx.Node]:
    """The nodes whose values nothing but these bags needs."""
    own = {bag.node for bag in bags}
    for node in sorted(ancestors(own) - own, reverse=True):
        if own.issuperset(node.users):
            own.add(node)
    return own


def _lift_constants(module: fx.GraphModule) -> list[Tensor]:
    constants = []
    for node in module.graph.find_nodes(op="get_attr"):
        if not isinstance(constant := getattr(module, str(node.target)), Tensor):
            raise Refusal("the step holds a generator or a subgraph, which cannot be compiled")
        constants.append(constant)
        with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
            lifted = module.graph.placeholder(f"constant_{len(constants)}")
        lifted.meta["val"] = constant
        node.replace_all_uses_with(lifted)
        module.graph.erase_node(node)
    return constants


def _flag_negative_indices(graph: fx.Graph) -> None:
    """Inductor counts them from the end, where torch raises. A NaN loss hands such a batch to the eager step."""
    output = graph.output_node()
    results: Any = output.args[0]
    numbers = results[0]
    lookups = [each for each in graph.nodes if each.target in (aten.embedding.default, aten.nll_loss_forward.default)]
    with graph.inserting_before(output):
        for node in lookups:
            indices = node.args[1]
            if node.target is aten.nll_loss_forward.default:
                ignored = graph.call_function(aten.eq.Scalar, (indices, node.args[4]))
                indices = graph.call_function(aten.masked_fill.Scalar, (indices, ignored, 0))
            negative = graph.call_function(aten.any.default, (graph.call_function(aten.lt.Scalar, (indices, 0)),))
            numbers = graph.call_function(aten.masked_fill.Scalar, (numbers, negative, float("nan")))
    output.args = ([numbers, *results[1:]],)


def _source(module: fx.GraphModule) -> str:
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
            raise Refusal(f"{node.target} is not one of torch's own operations{where(node.meta.get('stack_trace'))}")
    values = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    if not all(each.is_cpu for each in values):
        raise Refusal("it is compiled for the CPU only")
    return json.dumps(
        {
            "code": module.graph.python_code("self").src,
            "inputs": [(each.shape, each.stride(), str(each.dtype).removeprefix("torch.")) for each in values],
            "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
            "threads": torch.get_num_threads(),
        }
    )
