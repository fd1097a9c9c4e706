"""The values that workers log, on their way to being averaged."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hogwild.scheduling.counters import Counter
from hogwild.scheduling.scheduler import RunProgress


@dataclass
class Sums:
    totals: dict[str, tuple[float, int]] = field(default_factory=dict)
    """For each name, the sum and the number of its values."""

    def add(self, name: str, total: float, count: int = 1) -> None:
        old_total, old_count = self.totals.get(name, (0.0, 0))
        self.totals[name] = old_total + total, old_count + count

    def merge(self, other: "Sums", prefix: str = "") -> None:
        for name, (total, count) in other.totals.items():
            self.add(prefix + name, total, count)

    def take(self) -> "Sums":
        """What has been added so far. These start again from nothing."""
        taken = Sums(self.totals)
        self.totals = {}
        return taken

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.totals.items() if count}


@dataclass(frozen=True)
class Logged:
    """A notice to the caller: what each member has logged since its last one."""

    by_member: Mapping[int, Sums]


class Means:
    """The means of the loss and the logged values, from one call of `take` to the next."""

    def __init__(
        self, progress: RunProgress, of_members: bool, saved: dict[str, tuple[float, int]] | None = None
    ) -> None:
        self._progress = progress
        self._of_members = of_members
        self._sums = Sums(dict(saved or {}))
        self._counted = progress.counters.table.copy()

    def add(self, logged: Logged) -> None:
        for member, sums in logged.by_member.items():
            self._sums.merge(sums)
            if self._of_members:
                self._sums.merge(sums, f"member{member}/")

    def take(self) -> Sums:
        self._add_losses()
        return self._sums.take()

    def so_far(self) -> Sums:
        """A copy of what `take` would give."""
        self._add_losses()
        return Sums(dict(self._sums.totals))

    def _add_losses(self) -> None:
        """They come through the counters, which cost a step less than a message would."""
        table = self._progress.counters.table.copy()
        new = table - self._counted
        self._counted = table
        for member, scheduler in enumerate(self._progress.schedulers):
            totals = new[scheduler.slots.start : scheduler.slots.stop].sum(0)
            count = int(totals[Counter.STEPS] - totals[Counter.STEPS_WITHOUT_LOSS])
            if count > 0:
                self.add(Logged({member: Sums({"loss": (float(totals[Counter.LOSS]), count)})}))
            else:  # the snapshot may have caught a step between its loss and its count
                self._counted[scheduler.slots.start : scheduler.slots.stop] -= new[
                    scheduler.slots.start : scheduler.slots.stop
                ]
