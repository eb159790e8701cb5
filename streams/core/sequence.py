"""The rule by which every reader takes each delta once, in order."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from streams.core.records import DeltaRecord

LedgerAfter = Callable[[int], Iterable[list[DeltaRecord]]]
"""Pages of the partition's ledger entries beyond some `seq`."""


class Sequencer:
    """One partition's reader. All it needs to keep is `seq`, the last one handled."""

    def __init__(self, seq: int = 0) -> None:
        self.seq = seq
        self.highest = seq
        """The highest `seq` that is known to exist."""

    @property
    def has_gap(self) -> bool:
        """Whether a delta was skipped, which must now be sent again or come from the ledger."""
        return self.highest > self.seq

    def take(self, deltas: Iterable[DeltaRecord]) -> list[DeltaRecord]:
        """Those to handle. Copies are dropped, and what lies beyond a gap is skipped."""
        taken = []
        for delta in deltas:
            if delta.seq == self.seq + 1:
                self.seq += 1
                taken.append(delta)
            if delta.seq > self.highest:
                self.highest = delta.seq
        return taken

    def follow(
        self, deltas: Sequence[DeltaRecord], ledger_after: LedgerAfter
    ) -> Iterator[list[DeltaRecord]]:
        """As `take`, in batches, closing a gap from the ledger where it can."""
        yield self.take(deltas)
        if self.has_gap:
            yield from map(self.take, ledger_after(self.seq))
            yield self.take(deltas)
