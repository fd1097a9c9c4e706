"""Turns the user's loss into a graph through Dynamo, whose guards tell if the Python still means the same."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from hogwild.context import Context, Worker, activate
from hogwild.model import losses
from hogwild.runtime import internals
from hogwild.runtime.serialization import usercode
from hogwild.tuning.chooser import Refusal

_SOURCE_LINE = re.compile(r'File "([^"]+)", line (\d+)')
_DATA_DEPENDENT = "the step needs a tensor's value in Python, as a branch or .item() does"


@dataclass(eq=False)
class Graph:
    """The forward pass. Its outputs are the loss, and a vector of the loss and the logged values."""

    module: fx.GraphModule
    loss_place: int = 0
    logged: Sequence[str] = ()


class TracedContext(Context):
    """`step` and `progress` are tensors here. So they are inputs of the graph, and a new value needs no new graph."""

    def __init__(self) -> None:
        self.inputs = (
            torch.zeros((), dtype=torch.int64, device="cpu"),
            torch.zeros((), dtype=torch.float64, device="cpu"),
        )
        super().__init__(Worker(0, 1), *self.inputs)
        self.logged: list[Mapping[str, Any]] = []

    def stand_in_for(self, worker: Worker) -> "TracedContext":
        self._worker = worker
        return self

    def log(self, values: Mapping[str, Any]) -> None:
        self.logged.append(values)


def _traced_loss(loss: losses.Loss, model: nn.Module, batch: Any, context: TracedContext) -> tuple | None:
    if not torch.compiler.is_dynamo_compiling():  # no graph's guards hold, and the user's code must not run here
        return None
    context.logged = []
    value, extras = losses.split(loss(model, batch))
    if value is None:
        return None
    logged = [(name, each) for values in [*context.logged, extras] for name, each in values.items()]
    context.logged = []
    numbers = [value, *(each for _, each in logged)]
    tensors = [each if isinstance(each, Tensor) else torch.tensor(each, dtype=torch.float64) for each in numbers]
    return value, torch.stack([each.detach().double().reshape(()) for each in tensors]), [name for name, _ in logged]


@dataclass
class Capture:
    """The graphs of one worker. Members of an ensemble that are alike match the same one."""

    context: TracedContext = field(default_factory=TracedContext)

    def __post_init__(self) -> None:
        # Dynamo keeps its graphs on the code object, and these must end with this run.
        self._function = FunctionType(_traced_loss.__code__.replace(), globals())
        self._guarded = internals.run_if_guards_hold(self._function)
        self._tracing = torch.compile(self._function, backend=self._backend, fullgraph=True, dynamic=False)
        self._matched: tuple[Graph, tuple] | None = None

    def match(self, loss: losses.Loss, model: nn.Module, batch: Any, worker: Worker) -> tuple[Graph, tuple] | None:
        """The graph whose guards hold and its inputs, if there is one. Nothing is computed."""
        self._call(self._guarded, loss, model, batch, worker)
        matched, self._matched = self._matched, None
        return matched

    def add(self, loss: losses.Loss, model: nn.Module, batch: Any, worker: Worker) -> tuple[Graph, tuple]:
        """As `match`, but traces a graph if none holds. Raises Refusal with the user's line if that cannot be done."""
        try:
            with internals.strict_dynamo(), warnings.catch_warnings(action="ignore"):
                outputs = self._call(self._tracing, loss, model, batch, worker)
        except Exception as error:
            raise Refusal(_explain(str(error))) from error
        matched, self._matched = self._matched, None
        if matched is None or outputs is None:
            raise Refusal("the loss gave nothing to train on", final=False)
        graph = matched[0]
        if {outputs[0], outputs[1]} != {0, 1} or len(graph.module.graph.output_node().all_input_nodes) != 2:
            raise Refusal("the step keeps a tensor that it has computed")
        graph.loss_place, graph.logged = outputs[0], outputs[2]
        for node in graph.module.graph.nodes:
            if internals.depends_on_data(node.meta.get("example_value")):
                raise Refusal(_DATA_DEPENDENT + where(node.meta.get("stack_trace")))
        return matched

    def forget(self) -> None:
        """Drop all graphs."""
        internals.drop_dynamo_graphs(self._function)

    def _call(self, function: Callable, loss: losses.Loss, model: nn.Module, batch: Any, worker: Worker) -> Any:
        outer = activate(self.context.stand_in_for(worker))
        try:
            return function(loss, model, batch, self.context)
        finally:
            activate(outer)

    def _backend(self, module: fx.GraphModule, example_inputs: list) -> Callable:
        graph, places = Graph(module), tuple(range(len(module.graph.output_node().args[0])))  # type: ignore[arg-type]

        def note_inputs(*inputs: object) -> tuple:
            self._matched = graph, inputs
            return places

        return note_inputs


def where(stack: str | None) -> str:
    """The innermost of the user's lines in a printed stack."""
    lines = [(path, number) for path, number in _SOURCE_LINE.findall(stack or "") if usercode.is_users_file(path)]
    return " at {}, line {}".format(*lines[-1]) if lines else ""


def _explain(error: str) -> str:
    headline = error.strip().partition("\n")[0][:100].rstrip(".")
    needs_value = re.search("data.dependent|Tensor.item", headline, re.IGNORECASE)
    return (_DATA_DEPENDENT if needs_value else f"torch.compile cannot trace it ({headline})") + where(error)
