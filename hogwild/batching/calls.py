"""Calls that wait, and how they are run together."""

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.batching.structure import Form, flatten, rebuild
from hogwild.batching.surroundings import Modes, Surroundings, under
from hogwild.runtime import internals
from hogwild.runtime.process.child import warn_caller

Row = tuple["Call", int]
"""One of a call's outputs."""
_kinds: dict[tuple, int] = {}
_kind_numbers = itertools.count()
_MOST_KINDS = 4096


@dataclass
class Habits:
    """What has been learned of a function."""

    runs_at_once: bool = False
    has_warned: bool = False
    results: dict[Any, tuple[Form, int]] = field(default_factory=dict)

    def give_up(self, function: Callable, reason: str) -> None:
        self.runs_at_once = True
        self.warn(function, reason)

    def warn(self, function: Callable, reason: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warn_caller(f"@batched {getattr(function, '__qualname__', function)} runs item by item: {reason}")


@dataclass(eq=False)
class Signature:
    """What calls must have in common, besides depth and shapes, to run together."""

    function: Callable
    habits: Habits
    arguments: Form
    objects: list[Any]
    modes: Modes
    surroundings: Surroundings
    result: Form
    outputs: int

    def apply(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = rebuild(self.arguments, iter(tensors), iter(self.objects))
        outputs: list[Tensor] = []
        if flatten(self.function(*args, **kwargs), outputs, []) != self.result:
            raise TypeError("a batched function must return the same kind of result for all tensors. Remove @batched.")
        return outputs


class Output:
    """One output of the calls that ran together, with a row for each."""

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.kind = rows, _kind_number(rows.shape[1:], rows)
        self.unbound: tuple[Tensor, ...] = ()


class Call:
    __slots__ = (
        *("signature", "inputs", "writes", "depth", "code", "line", "queue"),
        *("outputs", "row", "error", "trial", "__weakref__"),
    )

    def __init__(
        self, signature: Signature, inputs: Sequence, writes: int, depth: int, code: CodeType, line: int, queue: "Queue"
    ) -> None:
        self.signature, self.queue, self.depth = signature, queue, depth
        self.inputs: Sequence[Tensor | Row] = inputs
        self.code, self.line = code, line
        self.writes = writes
        """The sum of the counts of writes to its plain inputs, which only grow. -1 if it has none."""
        self.outputs: Sequence[Output] = ()
        self.row = 0
        self.error: Exception | None = None
        self.trial: list[Tensor] | None = None

    def fail(self, error: Exception) -> Exception:
        where = f"The batched call was made at {self.code.co_filename}, line {self.line}."
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\n{where}",)
        else:
            error.add_note(where)
        self.error, self.inputs = error, ()
        return error


class Queue:
    """One thread's waiting calls. It holds them weakly, so a call whose placeholders are dropped never runs."""

    def __init__(self) -> None:
        self.signatures: dict[Any, weakref.ref[Signature]] = {}
        self._calls: list[weakref.ref[Call]] = []
        self._prune_at = 4096
        self._lock = threading.Lock()  # another thread may use a placeholder
        self.is_running_here = False
        """Whether this queue's own thread is inside a batched function, whichever queue that came from."""

    def add(self, call: Call) -> None:
        with self._lock:
            self._calls.append(weakref.ref(call))
            if len(self._calls) > self._prune_at:
                self._calls = [each for each in self._calls if each() is not None]
                self.signatures = {key: each for key, each in list(self.signatures.items()) if each() is not None}
                self._prune_at = 4096 + 2 * len(self._calls)

    def run(self) -> None:
        if local.queue.is_running_here:
            raise RuntimeError("a batched function uses a placeholder that is none of its arguments. Pass it as one.")
        with self._lock:
            levels: dict[int, list[Call]] = defaultdict(list)
            for call in [each() for each in self._calls]:
                if call is not None and not call.outputs and call.error is None:
                    levels[call.depth].append(call)
            local.queue.is_running_here, errors = True, []
            try:
                for depth in sorted(levels):
                    for group in _groups(levels.pop(depth)):
                        errors += _run_group(group)
            finally:
                local.queue.is_running_here = False
            self._calls = []
            self.signatures = {}
        if errors:
            raise errors[0]


class _Local(threading.local):
    def __init__(self) -> None:
        self.queue = Queue()


local = _Local()


def gather(items: Sequence[Any]) -> Tensor:
    """As `torch.stack`, by one `index_select` in place of a slice for each item."""
    starts: dict[Output, int] = {}
    parts, plain, places, height = list[Tensor](), list[Tensor](), list[int](), 0
    for item in items:
        if type(item) is tuple:
            call = item[0]
            if (start := starts.get(output := call.outputs[item[1]])) is None:
                start = starts[output] = height
                parts.append(output.rows)
                height += output.rows.shape[0]
            places.append(start + call.row)
        else:
            plain.append(item)
            places.append(-len(plain))
    if not parts:
        return torch.stack(plain)
    index = np.array(places)
    if plain:
        parts.append(torch.stack(plain))
        index = np.where(index < 0, height - 1 - index, index)
    whole = parts[0] if len(parts) == 1 else torch.cat(parts)
    return whole.index_select(0, torch.from_numpy(index).to(whole.device))


def kind_of(item: Any) -> int:
    """Items of one kind have the same shape, type and device. A number is much quicker to compare than those."""
    return item[0].outputs[item[1]].kind if type(item) is tuple else _kind_number(item.shape, item)


def _kind_number(shape: torch.Size, like: Tensor) -> int:
    if (number := _kinds.get(key := (shape, like.dtype, like.device))) is None:
        if len(_kinds) > _MOST_KINDS:  # a kind that gets a second number only makes for smaller groups
            _kinds.clear()
        number = _kinds[key] = next(_kind_numbers)
    return number


def _groups(calls: list[Call]) -> list[list[Call]]:
    groups: dict[tuple, list[Call]] = defaultdict(list)
    stale = {each for each in {call.signature for call in calls} if each.surroundings.were_written}
    for call in calls:
        if call.signature in stale or (call.writes >= 0 and call.writes != _writes_to(call.inputs)):
            reason = "an input or a weight was changed in place before this call had run. Use its result first."
            call.fail(RuntimeError(reason))
            continue
        try:
            groups[(call.signature, *map(kind_of, call.inputs))].append(call)
        except IndexError:  # an input has no outputs, since its call has failed
            call.error = next(each[0].error for each in call.inputs if isinstance(each, tuple) and each[0].error)
    return list(groups.values())


def _writes_to(inputs: Sequence[Any]) -> int:
    return sum([internals.write_count(each) for each in inputs if type(each) is not tuple])


def _run_group(calls: list[Call]) -> list[Exception]:
    signature, reason = calls[0].signature, None
    with under(signature.modes), signature.surroundings.restored():
        if len(calls) > 1 and not signature.habits.runs_at_once:
            try:
                _finish(calls, _run_together(signature, calls))
                return []
            except Exception as error:
                reason = str(error).strip().partition("\n")[0].partition(" We don't support")[0]
        errors = []
        for call in calls:
            try:
                inputs = [
                    each[0].outputs[each[1]].rows[each[0].row] if isinstance(each, tuple) else each
                    for each in call.inputs
                ]
                _finish([call], [each[None] for each in signature.apply(inputs)])
            except Exception as error:
                errors.append(call.fail(error))
    if reason and not errors:
        signature.habits.give_up(signature.function, reason)
    return errors


def _run_together(signature: Signature, calls: list[Call]) -> list[Tensor]:
    columns = list(zip(*[call.inputs for call in calls], strict=True))
    inputs: list[Any] = [
        own[0] if type(own[0]) is not tuple and all(each is own[0] for each in own) else None for own in columns
    ]
    mapped = [each is None for each in inputs]
    alike: dict[int, list[int]] = defaultdict(list)
    for place in itertools.compress(range(len(mapped)), mapped):
        alike[kind_of(columns[place][0])].append(place)
    for places in alike.values():
        whole = gather([item for place in places for item in columns[place]])
        for place, part in zip(places, whole.chunk(len(places)) if len(places) > 1 else [whole], strict=True):
            inputs[place] = part
    return internals.flat_vmap(signature.apply, len(calls), inputs, mapped)


def _finish(calls: list[Call], tensors: list[Tensor]) -> None:
    outputs = [Output(each) for each in tensors]
    for row, call in enumerate(calls):
        call.row, call.outputs, call.inputs, call.trial = row, outputs, (), None
