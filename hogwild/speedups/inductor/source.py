"""Writes the library's part of a graph as Python, which is all that the compiler gets, and names its cache entry."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from hogwild.speedups.graph.graph import Graph, Operation, View
from hogwild.speedups.inductor.checks import CHECKED
from hogwild.verify.refusal import Refusal

# The same kernels, in forms whose schemas say truly what they share and write.
_HONEST_FORMS = {
    "aten._unsafe_view.default": "aten.view.default",
    "aten.unsafe_split.Tensor": "aten.split.Tensor",
    "aten.unsafe_split_with_sizes.default": "aten.split_with_sizes.default",
}
_LITERALS = (type(None), bool, int, float, complex, str, torch.dtype, torch.layout, torch.memory_format, torch.device)


class Source:
    def __init__(self, graph: Graph, operations: Sequence[Operation]) -> None:
        self._graph = graph
        self._names: dict[View, str] = {}
        self._lines: list[str] = []
        self.inputs: list[View] = []
        for operation in operations:
            self._write(operation)
        owned = {buffer for operation in operations for buffer in operation.writes - operation.changes}
        self.outputs = [
            output
            for place, output in enumerate(graph.outputs)
            if isinstance(output, View) and (output.buffer in owned or place == 0)
        ]
        results = [f"{self._name(output)}.contiguous()" for output in self.outputs]
        results[0] = f"checks.flagged({results[0]})"
        parameters = ", ".join(self._names[view] for view in self.inputs)
        lines = [f"def forward({parameters}):", "checks = Checks()", *self._lines, f"return [{', '.join(results)}]"]
        self.text = json.dumps(
            {
                "code": "\n    ".join(lines),
                "inputs": [(view.shape, view.strides, str(view.dtype).removeprefix("torch.")) for view in self.inputs],
                "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
                "threads": torch.get_num_threads(),
            }
        )

    def _write(self, operation: Operation) -> None:
        kernel = _HONEST_FORMS.get(str(operation.kernel), str(operation.kernel))
        if torch.Tag.inplace_view in operation.kernel.tags:
            kernel = kernel.replace("_.", ".")
        if operation.name == "native_batch_norm" and operation.changes:
            kernel = "aten._native_batch_norm_legit.default"
        arguments = [self._text(argument) for argument in operation.args]
        arguments += [f"{key}={self._text(value)}" for key, value in operation.kwargs.items()]
        if operation.name in CHECKED:
            arguments = [kernel, repr(operation.name), *arguments]
            kernel = "checks"
        name = f"t{len(self._lines)}"
        self._lines.append(f"{name} = flat({kernel}({', '.join(arguments)}))")
        for place, result in enumerate(operation.results):
            if result is not None:
                self._names.setdefault(result, f"{name}[{place}]")

    def _text(self, value: Any) -> str:
        if isinstance(value, View):
            return self._name(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._text, value))}]"
        if not isinstance(value, _LITERALS):
            raise Refusal(f"the step hands torch a {type(value).__name__}, which cannot be compiled")
        return repr(value)

    def _name(self, view: View) -> str:
        if view in self._names:
            return self._names[view]
        whole = self._graph.buffers[view.buffer].whole
        if view == whole:
            self._names[view] = f"input{len(self.inputs)}"
            self.inputs.append(view)
        elif view in self._graph.views and self._leads_to_whole(view):
            self._write(self._graph.views[view])
        elif view.dtype == whole.dtype and view.offset >= whole.offset:
            self._names[view] = (
                f"{self._name(whole)}.as_strided({view.shape}, {view.strides}, {view.offset - whole.offset})"
            )
        else:
            raise Refusal("some of the model's tensors are views of each other")
        return self._names[view]

    def _leads_to_whole(self, view: View) -> bool:
        """Two views may each have been made from the other."""
        seen = set()
        while view in self._graph.views and view not in self._names:
            if view in seen:
                return False
            seen.add(view)
            view = self._graph.views[view].args[0]
        return True
