"""Random draws are made before the graph runs, and are its inputs.

Inductor would reorder them and use a generator of its own. This way the check can give both steps the same draws.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from hogwild.tuning.chooser import Refusal
from hogwild.tuning.compiled.lookups import ancestors, evaluate

aten = torch.ops.aten
_FILLS = ("bernoulli_", "uniform_", "normal_", "random_", "exponential_", "cauchy_", "geometric_", "log_normal_")


def _dropout(values: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """As the eager CPU kernel draws it."""
    kept = torch.ones_like(values) if train is False else torch.empty_like(values).bernoulli_(1 - p)
    return values * kept * (1 if train is False else 0 if p == 1 else 1 / (1 - p)), kept != 0


DECOMPOSITIONS = {aten.native_dropout.default: _dropout}


@dataclass
class Draw:
    operation: Any
    args: tuple
    kwargs: dict[str, Any]
    buffer: Tensor | None
    """What the operation fills, or takes its shape from."""

    @property
    def is_dropout_mask(self) -> bool:
        floats = self.buffer is not None and self.buffer.dtype in (torch.float32, torch.float64)
        return floats and self.operation is aten.bernoulli_.float

    def __call__(self, known: dict[fx.Node, Any]) -> Tensor:
        args = [evaluate(each, known) for each in self.args]
        return self.operation(*([] if self.buffer is None else [self.buffer]), *args, **self.kwargs)


def lift_draws(graph: fx.Graph) -> list[Draw]:
    """Replace each draw by a new last input. Returns them in the order in which the eager step makes them."""
    draws = []
    for node in list(graph.nodes):
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()) or "attention" in name:
            continue
        buffer, args = None, node.args
        if name in _FILLS or name.endswith("_like"):
            like, args = node.all_input_nodes[0].meta["val"], args[1:]
            buffer = torch.empty_like(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype))
        for needed in ancestors(each for each in args if isinstance(each, fx.Node)):
            if needed.op == "placeholder" and needed.meta["val"].requires_grad or name.startswith("rrelu"):
                raise Refusal(f"{name} draws from a distribution that depends on the weights")
        draws.append(Draw(node.target, args, dict(node.kwargs), buffer))
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            drawn = graph.placeholder(f"draw_{len(draws)}")
        drawn.meta["val"] = node.meta["val"] if name not in _FILLS else buffer
        if name in _FILLS:
            node.target, node.args, node.kwargs = aten.copy_.default, (node.args[0], drawn), {}
        else:
            node.target, node.args, node.kwargs = aten.clone.default, (drawn,), {}
    return draws
