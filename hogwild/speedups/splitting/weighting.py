"""What each part of a batch counts for in the loss of the whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from hogwild.runtime import internals

_LINEAR = ("Add", "Sub", "Rsub", "Neg", "Mul", "Squeeze", "View", "ToCopy", "Clone")
_MOST_TERMS = 16


@dataclass(frozen=True)
class PartNote:
    loss: float | None
    samples: int
    divisors: tuple[float, ...]
    logged: list[tuple[str, float]]


@dataclass(frozen=True)
class Weighting:
    is_sum: bool = False
    terms: int = 0
    counting_terms: tuple[int, ...] = ()
    """Those of the loss's terms that are divided by a count, such as that of the tokens."""
    summed_logs: frozenset[str] = frozenset()

    def weight_of(self, note: PartNote) -> float:
        if self.is_sum:
            return 1.0
        if self.counting_terms and len(note.divisors) == self.terms:
            return note.divisors[self.counting_terms[0]]
        return note.samples

    def total(self, notes: Sequence[PartNote]) -> float | None:
        """What to divide the weighted sum by. None if no one weight for each part suits all terms of this batch."""
        if any(note.loss is None for note in notes):
            return None
        if self.is_sum:
            return 1.0
        total = sum(map(self.weight_of, notes))
        if not total or (self.counting_terms and any(len(note.divisors) != self.terms for note in notes)):
            return None
        for term in self.counting_terms:
            count = sum(note.divisors[term] for note in notes)
            for note in notes:
                if not math.isclose(note.divisors[term] * total, self.weight_of(note) * count, rel_tol=1e-5):
                    return None
        return total

    def loss(self, notes: Sequence[PartNote], total: float) -> float:
        return sum(self.weight_of(note) * (note.loss or 0.0) for note in notes if self.weight_of(note)) / total

    def logged(self, notes: Sequence[PartNote]) -> dict[str, float]:
        """One value a step for each name."""
        values: dict[str, list[tuple[float, int]]] = {}
        for note in notes:
            for name, value in note.logged:
                values.setdefault(name, []).append((value, note.samples))
        joined = {}
        for name, part_values in values.items():
            if name in self.summed_logs:
                joined[name] = sum(value for value, _ in part_values)
            else:
                joined[name] = sum(value * samples for value, samples in part_values) / sum(
                    samples for _, samples in part_values
                )
        return joined


def weighting_for(whole: PartNote, parts: Sequence[PartNote]) -> Weighting:
    """The one that comes closest to the whole batch's loss. Whether it gives the gradient is still to be checked."""
    summed_logs = set()
    for name, value in whole.logged:
        by_part = [part_value for part in parts for part_name, part_value in part.logged if part_name == name]
        if len(by_part) > 1 and value and math.isclose(sum(by_part), value, rel_tol=1e-4):
            summed_logs.add(name)
    counting: tuple[int, ...] = ()
    if all(len(part.divisors) == len(whole.divisors) for part in parts):
        counts = [sum(divisors) for divisors in zip(*(part.divisors for part in parts), strict=True)]
        counting = tuple(
            term for term, count in enumerate(counts) if math.isclose(count, whole.divisors[term], rel_tol=1e-5)
        )
    candidates = [
        Weighting(False, len(whole.divisors), counting, frozenset(summed_logs)),
        Weighting(True, summed_logs=frozenset(summed_logs)),
    ]

    def error(weighting: Weighting) -> float:
        total = weighting.total(parts)
        return math.inf if total is None else abs(weighting.loss(parts, total) - (whole.loss or 0.0))

    return min(candidates, key=error)


def divisors_of(loss: Tensor) -> tuple[float, ...]:
    """What each term of a loss is divided by, as its autograd graph tells. Nothing if it has very many terms.

    A mean over tokens looks like a mean over samples for as long as no sentence is padded. This tells them apart.
    """
    divisors: list[float] = []
    pending = [(loss.grad_fn, 1.0)] if loss.grad_fn else []
    while pending:
        node, outer = pending.pop()
        kind = node.name().partition("Backward")[0]
        inputs = [earlier for earlier, _ in node.next_functions if earlier is not None]
        divisor = outer * internals.divisor_in(node)
        is_sum_of_samples = kind == "Div" and inputs[0].name().startswith("Add")
        if kind in (*_LINEAR, "Div") and not is_sum_of_samples:
            pending += [(earlier, divisor) for earlier in (inputs[:1] if kind == "Div" else inputs)]
        else:
            divisors.append(divisor)
        if len(divisors) + len(pending) > _MOST_TERMS:
            return ()
    return tuple(divisors)
