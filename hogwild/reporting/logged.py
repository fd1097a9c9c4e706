"""The values that workers log, on their way to being averaged."""

from dataclasses import dataclass, field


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
        taken, self.totals = Sums(self.totals), {}
        return taken

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.totals.items() if count}
