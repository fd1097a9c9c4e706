"""Waiting calls of one signature and depth, and how they are run together."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hogwild.batching.placeholder import Output, Placeholder, gather, kinds_of, row_of
from hogwild.batching.signature import Signature
from hogwild.batching.surroundings import under
from hogwild.runtime import functorch

if TYPE_CHECKING:
    from hogwild.batching.queue import Queue

_CHANGED = "an input or a weight was changed in place before this call had run. Use its result first."


class CallGroup:
    """Calls have numbers, and lie in flat lists: objects for each would keep the garbage collector busy."""

    def __init__(self, signature: Signature, depth: int, width: int, queue: "Queue") -> None:
        """`width` is the number of tensors that a call takes."""
        self.signature = signature
        self.depth = depth
        self.width = width
        self.queue = queue
        self.size = 0
        self.inputs: list[Any] = []
        self.writes: list[int | None] = []
        """For each input that can be changed in place, its count of writes at the time of the call."""
        self.sites: list[Any] = []
        """The code and the line that made each call."""
        self.dropped: list[int] = []
        """A call's number, once for each of its placeholders that was dropped since `release_dropped`."""
        self.errors: dict[int, Exception] = {}
        self.trials: dict[int, list[Tensor]] = {}
        self.outputs: list[list[Any]] = []
        """Once the group has run: by place in the result and by call, an `Output`, or None after an error."""
        self.rows: Sequence[int] = ()
        """Each call's row in its outputs."""
        self._placeholders_left: dict[int, int] = {}

    def inputs_of(self, call: int) -> list[Tensor]:
        return self.inputs[call * self.width : (call + 1) * self.width]

    def release_dropped(self) -> None:
        """A call without placeholders lets go of its inputs, and never runs."""
        while self.dropped:
            call = self.dropped.pop()
            left = self._placeholders_left[call] = self._placeholders_left.get(call, self.signature.outputs) - 1
            if not left:
                call_inputs = slice(call * self.width, (call + 1) * self.width)
                self.inputs[call_inputs] = self.writes[call_inputs] = [None] * self.width

    def fail(self, call: int, error: Exception) -> Exception:
        code, line = self.sites[2 * call : 2 * call + 2]
        where = f"The batched call was made at {code.co_filename}, line {line}."
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\n{where}",)
        else:
            error.add_note(where)
        self.errors[call] = error
        return error

    def run(self) -> list[Exception]:
        """Returns what the function raised."""
        outputs: list[list[Any]] = [[None] * self.size for _ in range(self.signature.outputs)]
        rows = [0] * self.size
        raised = list[Exception]()
        with under(self.signature.modes), self.signature.surroundings.restored():
            for alike, columns in self._by_kind(self._runnable()):
                for calls, tensors in self._run_alike(alike, columns, raised):
                    if len(calls) == self.size:
                        outputs = [[Output(tensor)] * self.size for tensor in tensors]
                        rows = list(calls)
                        continue
                    for by_call, output in zip(outputs, map(Output, tensors), strict=True):
                        for row, call in enumerate(calls):
                            by_call[call] = output
                            rows[call] = row
        self.rows = rows
        self.outputs = outputs
        self.inputs = []
        self.writes = []
        self.trials = {}
        return raised

    def _runnable(self) -> Sequence[int]:
        """Fails the calls whose inputs or weights are no longer what they were."""
        changed = set(range(self.size)) if self.signature.surroundings.were_written else set()
        for index, count in enumerate(self.writes):
            if count is not None and count != functorch.counted_writes(self.inputs[index]):
                changed.add(index // self.width)
        for call in changed - self.errors.keys():
            self.fail(call, RuntimeError(_CHANGED))
        if not (self.errors or self._placeholders_left):
            return range(self.size)
        return [call for call in range(self.size) if call not in self.errors and self._placeholders_left.get(call) != 0]

    def _columns(self, calls: Sequence[int]) -> list[list[Tensor]]:
        """For each of the function's tensors, what these calls pass."""
        if len(calls) == self.size:
            return [self.inputs[index :: self.width] for index in range(self.width)]
        return [[self.inputs[call * self.width + index] for call in calls] for index in range(self.width)]

    def _by_kind(self, calls: Sequence[int]) -> list[tuple[Sequence[int], list[list[Tensor]]]]:
        """The calls whose inputs have the same shapes and types, with their columns."""
        if not calls:
            return []
        columns = self._columns(calls)
        kinds = list(map(kinds_of, columns))
        if all(
            column_kinds[0] is not None and column_kinds.count(column_kinds[0]) == len(column_kinds)
            for column_kinds in kinds
        ):
            return [(calls, columns)]
        alike: dict[tuple, list[int]] = defaultdict(list)
        for call, call_kinds in zip(calls, zip(*kinds, strict=True), strict=True):
            if None in call_kinds:
                failed = self.inputs_of(call)[call_kinds.index(None)]
                self.errors[call] = failed.group_.errors[failed.call_]  # type: ignore[attr-defined]
            else:
                alike[call_kinds].append(call)
        return [(like_calls, self._columns(like_calls)) for like_calls in alike.values()]

    def _run_alike(
        self, calls: Sequence[int], columns: list[list[Tensor]], raised: list[Exception]
    ) -> list[tuple[Sequence[int], list[Tensor]]]:
        """Calls with their outputs, which have a row for each. What the function raises is added to `raised`."""
        signature = self.signature
        reason = None
        if len(calls) > 1 and not signature.habits.runs_at_once:
            try:
                together = _run_together(signature, len(calls), columns)
                # One item's NaN would reach the weights' gradient even if the caller left that item out.
                if all(math.isfinite(output.detach().sum()) for output in together if output.requires_grad):
                    return [(calls, together)]
            except Exception as error:
                reason = str(error).strip().partition("\n")[0].partition(" We don't support")[0]
        results: list[tuple[Sequence[int], list[Tensor]]] = []
        for call in calls:
            try:
                outputs = signature.apply(list(map(row_of, self.inputs_of(call))))
                results.append(([call], [output[None] for output in outputs]))
            except Exception as error:
                raised.append(self.fail(call, error))
        if reason and len(results) == len(calls):
            signature.habits.give_up(signature.function, reason)
        return results


def _run_together(signature: Signature, size: int, columns: list[list[Tensor]]) -> list[Tensor]:
    inputs: list[Any] = [
        column[0] if type(column[0]) is not Placeholder and all(item is column[0] for item in column) else None
        for column in columns
    ]
    mapped = [tensor is None for tensor in inputs]
    alike: dict[object, list[int]] = defaultdict(list)
    for index in itertools.compress(range(len(mapped)), mapped):
        alike[kinds_of(columns[index][:1])[0]].append(index)
    for indices in alike.values():
        whole = gather([item for index in indices for item in columns[index]])
        for index, part in zip(indices, whole.chunk(len(indices)) if len(indices) > 1 else [whole], strict=True):
            inputs[index] = part
    return functorch.flat_vmap(signature.apply, size, inputs, mapped)
