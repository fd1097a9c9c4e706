"""The plain values that `train` hands to user code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

WHOLE = -1
"""In place of a member's number."""


@dataclass(frozen=True)
class Evaluation:
    """The scores of one snapshot, and how far the run had come when it was taken."""

    step: int
    samples: int
    seconds: float
    metrics: dict[str, float]
    train: dict[str, float] = field(default_factory=dict, compare=False)
    """The means of the loss and of the logged values since the evaluation before."""

    def __setstate__(self, state: dict) -> None:
        vars(self).update({"train": {}, **state})  # pickles of release 0.1.0 lack it


@dataclass(frozen=True)
class Result:
    """A finished run. Counts start at the beginning of the run, across resumes and nodes."""

    model: nn.Module
    steps: int
    samples: int
    seconds: float
    history: list[Evaluation]
    stopped: str
    """`"epochs"`, `"steps"`, `"seconds"`, `"callback"` or `"patience"`; `"diverged"` if all members did."""
    best: Evaluation | None = None
    """That of the weights in `best.pt`. None without `maximize` or `minimize`."""
    best_member: int | None = None
    """The member of `model` that scores best by that metric."""
    settings: Sequence[Mapping[str, object]] = ()
    """A dict for each member of an ensemble."""
    workers: float | None = None
    """The mean number of workers that trained at once in this call. None in a pickle of release 0.3.0 or earlier."""
    replayed_share: float = 0.0
    """The share of the steps that were replayed, from 0 to 1."""
    reason: str | None = None
    """Why steps were not replayed, other than for being the first of their kind."""

    def records(self) -> list[dict[str, object]]:
        """The history as flat dicts, for `pandas.DataFrame`. An ensemble has one for each member and evaluation."""
        found: list[dict[str, object]] = []
        count = self._member_count()
        for evaluation in self.history:
            metrics = _by_member(evaluation.metrics)
            means = _by_member(evaluation.train)
            for member in range(count) if count else [WHOLE]:
                record: dict[str, object] = {"member": member} if count else {}
                record |= {"step": evaluation.step, "samples": evaluation.samples, "seconds": evaluation.seconds}
                _add(record, {f"train_{name}": value for name, value in means.get(member, {}).items()}, "train/")
                _add(record, metrics.get(member, {}), "metrics/")
                _add(record, self.settings[member] if self.settings else {}, "settings/")
                found.append(record)
        return found

    def _member_count(self) -> int:
        """A pickle of release 0.2.0 has no settings, and only the names of its metrics tell of members."""
        if self.settings:
            return len(self.settings)
        is_ensemble = any(is_members(name) for evaluation in self.history for name in evaluation.metrics)
        return len(self.model) if is_ensemble and isinstance(self.model, Sized) else 0


def is_members(metric: str) -> bool:
    """Whether it is one member's, as `member2/accuracy` is."""
    owner, slash, _ = metric.partition("/")
    return bool(slash) and owner.startswith("member") and owner[6:].isdecimal()


def split_name(metric: str) -> tuple[int, str]:
    """Whose it is, and its own name."""
    if not is_members(metric):
        return WHOLE, metric
    owner, _, name = metric.partition("/")
    return int(owner.removeprefix("member")), name


def _by_member(values: Mapping[str, float]) -> dict[int, dict[str, float]]:
    grouped: dict[int, dict[str, float]] = {}
    for metric, value in values.items():
        member, name = split_name(metric)
        grouped.setdefault(member, {})[name] = value
    return grouped


def _add(record: dict[str, object], values: Mapping[str, object], prefix: str) -> None:
    """A name that is taken gets the prefix."""
    for name, value in values.items():
        record[prefix + name if name in record else name] = value
