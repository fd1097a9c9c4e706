"""What becomes of another worker's change to a tensor when a step writes that tensor."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from hogwild.model.bindings import Combining
from hogwild.probe.tape import Tape, viewed_like
from hogwild.runtime.dispatch import key_of

_FAR = 1024
"""Times the largest value: beyond whatever a maximum or a minimum meets in one step."""
_NEAR = 0.01
_LEAST_KEPT = 0.95
"""Weight decay forgets a little too."""


def combining_of(tape: Tape, buffers: Mapping[str, Tensor]) -> dict[str, Combining]:
    """For those that the step has written. Call it when the tape has ended."""
    written = {name: buffer for name, buffer in buffers.items() if tape.writes[key_of(buffer)]}
    numbers = {name: buffer for name, buffer in written.items() if buffer.dtype != torch.bool}
    marks = {name: tape.mark(buffer) for name, buffer in numbers.items()}
    found = dict.fromkeys(written, Combining.REPLACE)
    groups = [list(numbers)] if numbers else []
    for names in groups:
        try:
            rules = _rules(tape, [numbers[name] for name in names], [marks[name] for name in names])
            found.update(zip(names, rules, strict=True))
        except (RuntimeError, IndexError):  # one is an index, which the shift has put out of range
            groups += [[name] for name in names if len(names) > 1]
    return found


def scratch_space_in(tape: Tape, buffers: Mapping[str, Tensor]) -> set[str]:
    """Those that the step overwrites, whole or in part, and computes with."""
    keys = Counter(map(key_of, buffers.values()))
    used = {key for key, count in keys.items() if count == 1 and tape.writes[key]} & tape.reads - tape.python_reads
    tried = {name: buffer for name, buffer in buffers.items() if key_of(buffer) in used}
    floats = {name: buffer for name, buffer in tried.items() if buffer.is_floating_point()}
    with suppress(RuntimeError, IndexError):  # one trial for all rules out most, such as running means
        marks = list(map(tape.mark, floats.values()))
        [kept] = _kept_shares(tape, list(floats.values()), marks, [_FAR]) if floats else [[]]
        for name, share in zip(floats, kept, strict=True):
            is_lost = share.abs() <= _NEAR
            if not (is_lost.any() and (is_lost | (share == 1)).all()):
                del tried[name]
    return {name for name, buffer in tried.items() if _is_overwritten(tape, buffer)}


def _is_overwritten(tape: Tape, buffer: Tensor) -> bool:
    """Whether each entry is set anew, or else left alone and not used."""
    mark = tape.mark(buffer)

    def replay_from(value: float) -> tuple[Tensor, list[Tensor]]:
        storage = buffer.untyped_storage().clone()
        viewed_like(buffer, storage).fill_(value)
        computed: list[Tensor] = []
        return tape.replay({key_of(buffer): storage}, computed)[mark], computed

    other = math.nan if buffer.is_floating_point() else 1
    try:
        (first, from_first), (second, from_second) = replay_from(0), replay_from(other)
        uses_old_values = not all(map(torch.equal, from_first, from_second))
    except (RuntimeError, IndexError):  # a kernel has rejected the old values, and so uses them
        return False
    is_set = first == second
    is_left = (first == 0) & (second.isnan() if buffer.is_floating_point() else second == 1)
    return bool(is_set.all() or (is_set.any() and (is_set | is_left).all() and not uses_old_values))


def keeps_others_updates(tape: Tape, parameters: Sequence[Tensor]) -> bool:
    """False for an update that sets the weights from a state of its own. Call it when the tape has ended."""
    marks = [tape.mark(parameter) for parameter in parameters]
    try:
        [kept] = _kept_shares(tape, parameters, marks, [_NEAR])
    except (RuntimeError, IndexError):  # what cannot be tried is not trusted
        return False
    return all(share.real.median() >= _LEAST_KEPT for share in kept if share.numel())


def _rules(tape: Tape, buffers: Sequence[Tensor], marks: Sequence[int]) -> list[Combining]:
    rules = []
    for raised, lowered in zip(*_kept_shares(tape, buffers, marks, [_FAR, -_FAR]), strict=True):
        keeps_higher = bool(((raised - 1).abs() < 1e-5).all())
        keeps_lower = bool(((lowered - 1).abs() < 1e-5).all())
        if keeps_higher:
            rules.append(Combining.SUM if keeps_lower else Combining.MAXIMUM)
        else:
            rules.append(Combining.MINIMUM if keeps_lower else Combining.REPLACE)
    return rules


def _kept_shares(
    tape: Tape, tensors: Sequence[Tensor], marks: Sequence[int], shifts: Sequence[float]
) -> list[list[Tensor]]:
    """For each shift and each tensor: how much of a shift of its entries before the step is left after it."""
    starts = {key_of(tensor): tensor.untyped_storage().clone() for tensor in tensors}

    def before_and_after(shift: float) -> tuple[list[Tensor], list[Tensor]]:
        storages = {key: storage.clone() for key, storage in starts.items()}
        views = [viewed_like(tensor, storages[key_of(tensor)]) for tensor in tensors]
        for view in views if shift else ():
            view.copy_(view + shift * (1 + view.abs().nan_to_num(0, 0, 0).max()))
        before = [view.clone() for view in views]
        results = tape.replay(storages)
        return before, [results[mark] for mark in marks]

    plain = before_and_after(0)
    return [
        [
            ((after - plain_after) / (before - plain_before)).nan_to_num(1)
            for before, after, plain_before, plain_after in zip(*before_and_after(shift), *plain, strict=True)
        ]
        for shift in shifts
    ]
