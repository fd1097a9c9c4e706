"""Runs a compiled graph: first what lies outside it, then its library. A worker's learners share its programs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hogwild.context import Worker
from hogwild.data import batches
from hogwild.model.losses import Loss
from hogwild.runtime import internals
from hogwild.runtime.console import tqdm_without_side_effects
from hogwild.tuning.compiled import kernels
from hogwild.tuning.compiled.capture import Capture, Graph
from hogwild.tuning.compiled.library import Library
from hogwild.tuning.compiled.lookups import ragged_bags
from hogwild.tuning.compiled.tracing import trace
from hogwild.worker.context import LearnerContext


class Gradients(NamedTuple):
    dense: list[Tensor]
    sparse: list[tuple[np.ndarray, np.ndarray]]
    """For each table, row numbers and a gradient for each. A row may come more than once."""


class Program:
    def __init__(self, graph: Graph, inputs: Sequence[Any], position: Sequence[Tensor]) -> None:
        self.reads_position = any(each is own for each in inputs for own in position)
        self._nodes, self._traced = graph.module.graph.find_nodes(op="placeholder"), trace(graph, inputs)
        traced = self._traced
        self.library, self.logged = Library(traced.source), graph.logged
        self._tables = [place for place, _ in traced.tables]
        self._tables += [self._nodes.index(bag.arguments["weight"]) for bag in traced.bags]
        self.dense, self.sparse = traced.dense, list(dict.fromkeys(self._tables))
        """The places of the inputs that get a gradient."""
        self._masks = [
            (each.buffer.as_strided([each.buffer.numel()], [1]).numpy(), float(each.args[0] if each.args else 0.5))
            if each.buffer is not None and each.is_dropout_mask
            else None
            for each in traced.draws
        ]
        self._draws_read_inputs = any(isinstance(arg, torch.fx.Node) for each in traced.draws for arg in each.args)

    def __call__(self, inputs: Sequence[Any], seed: int | None) -> tuple[list[float], Gradients]:
        """The loss and the logged values, and the gradients. With a `seed`, dropout uses a faster generator."""
        traced, tensors, spreads = self._traced, [inputs[place] for place in self._traced.used], []
        known = dict(zip(self._nodes, inputs, strict=True)) if traced.bags else {}
        for bag in traced.bags:
            vectors, spread = bag.forward(known)
            tensors.append(vectors)
            spreads.append(spread)
        tensors += traced.constants
        for draw, mask in zip(traced.draws, self._masks, strict=True):
            if mask and seed is not None:
                kernels.fill_mask(*mask, seed, len(tensors))
                tensors.append(draw.buffer)
            else:
                tensors.append(
                    draw(dict(zip(traced.placeholders, tensors, strict=False)) if self._draws_read_inputs else {})
                )
        assert self.library.run is not None
        numbers, *outputs = self.library.run(tensors)
        if not self._tables:
            return numbers.tolist(), Gradients(outputs, [])
        count = len(self.dense)
        return numbers.tolist(), Gradients(
            outputs[:count], self._rows([each.numpy() for each in outputs[count:]], spreads)
        )

    def _rows(self, outputs: list[np.ndarray], spreads: list[tuple]) -> list[tuple[np.ndarray, np.ndarray]]:
        parts = [
            kernels.drop_padding(*outputs[2 * place : 2 * place + 2])
            if padded
            else (outputs[2 * place], outputs[2 * place + 1])
            for place, (_, padded) in enumerate(self._traced.tables)
        ]
        parts += [
            kernels.spread_bags(each, *spread) for each, spread in zip(outputs[2 * len(parts) :], spreads, strict=True)
        ]
        if len(parts) == len(self.sparse):
            return parts
        by_table = [
            [part for part, own in zip(parts, self._tables, strict=True) if own == table] for table in self.sparse
        ]
        return [
            (np.concatenate([ids for ids, _ in own]), np.concatenate([rows for _, rows in own])) for own in by_table
        ]


class Programs:
    def __init__(self) -> None:
        self._capture = Capture()
        self._programs: dict[Graph, Program] = {}
        self._step, self._progress = (each.numpy() for each in self._capture.context.inputs)

    def set_position(self, context: LearnerContext) -> None:
        """What the graphs read as `step` and `progress`."""
        self._step[...], self._progress[...] = context.step, context.fraction() or 0

    def match(self, loss: Loss, model: nn.Module, batch: Any, worker: Worker) -> tuple[Program, tuple] | None:
        """The program that means the same as the Python does now, and its inputs."""
        matched = self._capture.match(loss, model, batch, worker)
        return (self._programs[matched[0]], matched[1]) if matched and matched[0] in self._programs else None

    @tqdm_without_side_effects()
    def add(self, loss: Loss, model: nn.Module, batch: Any, worker: Worker) -> tuple[Program, tuple]:
        """As `match`, but traces one if need be. `batch` must be a copy that is not used again."""
        graph, inputs = self._capture.add(loss, model, batch, worker)
        nodes = graph.module.graph.find_nodes(op="placeholder")
        ragged = {node for bag in ragged_bags(graph.module) for node in bag.ragged}
        fixed = [
            each
            for node, each in zip(nodes, inputs, strict=True)
            if node in ragged and any(each is part for part in batches.leaves(batch)) and each.dim() == 1
            if isinstance(node.meta["example_value"].shape[0], int) and len(each) > 1
        ]
        if fixed:  # the number of ids in the bags must not be part of the graph
            self._capture.forget()
            for each in fixed:
                internals.mark_length_dynamic(each)
            graph, inputs = self._capture.add(loss, model, batch, worker)
        if graph not in self._programs:
            self._programs[graph] = Program(graph, inputs, self._capture.context.inputs)
        return self._programs[graph], inputs

    def close(self) -> None:
        for program in self._programs.values():
            program.library.close()
