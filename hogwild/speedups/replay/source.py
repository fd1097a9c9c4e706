"""A recorded step as a source of the gradient: from the batch into the program, and from its outputs to the update."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from hogwild.context import active_context
from hogwild.data import batches
from hogwild.data.columns import Columns
from hogwild.speedups.graph.lookups import Lookup
from hogwild.speedups.graph.numbers import Number
from hogwild.speedups.graph.recording import Recording
from hogwild.speedups.replay.bag_kernel import spread_bags
from hogwild.speedups.replay.program import Program
from hogwild.speedups.step import SourceError, Unloaded
from hogwild.worker.gradients import Gradients, Rows


class RecordedSource:
    def __init__(self, recording: Recording, program: Program, columns: Columns | None, has_bags: bool) -> None:
        self._recording = recording
        self._program = program
        self._has_bags = has_bags
        self._columns = columns
        self._gather = columns.gatherer(program.inputs) if columns and not program.has_leaves else None
        self._tables = list(dict.fromkeys(lookup.table for lookup in recording.lookups))
        self._is_fixed = program.has_fixed_outputs and not program.has_leaves
        self._gradients = Gradients(0.0, recording.parameters, tables=self._tables, is_fixed=program.has_fixed_outputs)
        self._numbers: Tensor | None = None
        self._arrays: list[np.ndarray] = []

    def __call__(self, batch: Any) -> Gradients:
        program = self._program
        gradients = self._gradients
        try:
            if type(batch) is not Unloaded:
                program.load(batches.with_csr_parts(batch) if self._has_bags else batch)
            elif self._gather:
                self._gather(batch.item)
            elif self._columns:
                program.load(self._columns(batch.item))
            program.run()
        except Exception as error:
            raise SourceError from error
        if self._numbers is None or not self._is_fixed:
            self._numbers, *outputs = program.outputs()
            count = len(self._recording.parameters)
            gradients.dense = outputs[:count]
            self._arrays = [output.numpy() for output in outputs[count:]]
        numbers = self._numbers.tolist()
        gradients.loss = numbers[0]
        if not (program.has_fixed_outputs or math.isfinite(numbers[0])):  # how compiled code tells of a bad value
            raise SourceError
        if self._tables:
            gradients.rows = self._rows()
        if self._recording.logged:
            self._log(numbers[1:])
        return gradients

    def _rows(self) -> list[Rows]:
        parts = []
        start = 0
        for lookup in self._recording.lookups:
            parts.append(_rows_of(lookup, self._arrays[start : start + len(lookup.outputs)]))
            start += len(lookup.outputs)
        if len(parts) == len(self._tables):
            return parts
        joined = []
        for table in self._tables:
            own = [part for part, lookup in zip(parts, self._recording.lookups, strict=True) if lookup.table is table]
            if len(own) > 1:
                own = [(np.concatenate([ids for ids, _ in own]), np.concatenate([values for _, values in own]))]
            joined += own
        return joined

    def _log(self, computed: Sequence[float]) -> None:
        self._recording.graph.position.refresh()
        values = iter(computed)
        for name, value in self._recording.logged:
            if type(value) is Number:
                active_context().log({name: value.compute()})
            else:
                active_context().log({name: next(values) if value is None else value})


def _rows_of(lookup: Lookup, arrays: Sequence[np.ndarray]) -> Rows:
    gradient, ids, *rest = arrays
    if lookup.mode is None and lookup.padding < 0:
        return ids, gradient
    if lookup.mode is None:
        is_kept = ids != lookup.padding
        return ids[is_kept], gradient[is_kept]
    weights = rest[1] if len(rest) > 1 else None
    return spread_bags(gradient, ids, rest[0], weights, lookup.mode == "mean", lookup.padding)
