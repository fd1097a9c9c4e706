"""Which worker reads which shares of a stream, while not all workers train."""

from collections.abc import Mapping

from hogwild.scheduling.counters import Counter, SharedCounters


class Shares:
    """A share that a worker has begun to train stays there, since its stream may not give the same again.

    One sequence that all workers run through does give the same. A worker then reads its shares in one pass, and
    gives some of them up to each worker that starts.
    """

    def __init__(self, owners: list[int], counters: SharedCounters, one_pass: bool) -> None:
        self._table = counters.table
        self._nodes = [[slot for slot, owner in enumerate(owners) if owner == node] for node in sorted(set(owners))]
        self._held = {slots[0]: list(slots) for slots in self._nodes}
        self._begun: dict[int, int] = {}
        self.one_pass = one_pass

    def readers(self, wanted: int, sole_writer: int | None) -> dict[int, tuple[int, ...]]:
        """The shares of each slot that has data left, those first that are furthest behind."""
        for slots in self._nodes:
            if self.one_pass:
                self._add_readers(slots, wanted)
            else:
                self._give_out(slots, sole_writer)
        positions = {}
        for slot, shares in self._held.items():
            rows = [self._table[share] for share in shares if not self._table[share, Counter.ENDED]]
            if rows:
                positions[slot] = min((row[Counter.EPOCH], row[Counter.INDEX]) for row in rows)
        return {slot: tuple(self._held[slot]) for slot in sorted(positions, key=lambda slot: (positions[slot], slot))}

    def note_begun(self, chosen: Mapping[int, tuple[int, ...]]) -> None:
        if not self.one_pass:
            self._begun |= {share: slot for slot, shares in chosen.items() for share in shares}

    def _add_readers(self, slots: list[int], wanted: int) -> None:
        """Only a new reader gets shares. One that has begun its pass would have to go back for them."""
        new = [slot for slot in slots[:wanted] if slot not in self._held]
        self._held |= {slot: [] for slot in new}
        while new:
            richest = max((self._held.get(slot, []) for slot in slots), key=len)
            poorest = min((self._held[slot] for slot in new), key=len)
            if len(richest) - len(poorest) < 2:
                return
            poorest.append(richest.pop())

    def _give_out(self, slots: list[int], sole_writer: int | None) -> None:
        """Each share gets a process of its own, unless one process must take all steps."""
        reader = sole_writer if sole_writer is None or sole_writer in slots else slots[0]
        for slot in slots:
            self._held[slot] = []
        for share in slots:
            self._held[self._begun.get(share, share if reader is None else reader)].append(share)
