"""The rule by which every reader takes each delta of a partition once, in order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from streams.core.protocol.records import DeltaRecord

GAP_SECONDS = 120
"""How long a differ is given to send a missing delta again."""
BACKLOG_CHARS_MAX = 64 << 20
_DELTA_CHARS = 1024

LedgerAfter = Callable[[int], Iterable[list[DeltaRecord]]]
"""Gives pages of the partition's ledger entries beyond some `seq`."""


class Follower:
    """One reader's position on one partition.

    A delta at or below `seq` is a copy, and is dropped. One beyond the next waits in a backlog,
    since a differ that recovers does not send again what it finds on the topic.
    """

    def __init__(
        self, seq: int = 0, offset: int = 0, *, backlog_chars: int = BACKLOG_CHARS_MAX
    ) -> None:
        self.seq = seq
        """The last delta that was handled."""
        self.highest = seq
        """The highest `seq` that is known to exist."""
        self.offset = offset
        """The offset to commit: no message below it is still needed."""
        self.expired = False
        """Whether retention has removed messages that may hold deltas beyond `seq`."""
        self._next_offset = offset
        self._backlog: list[DeltaRecord] = []
        self._backlog_chars = backlog_chars
        self._gap_since: float | None = None

    @property
    def has_gap(self) -> bool:
        """Whether the next delta was passed, and must be sent again or come from the ledger."""
        return self.highest > self.seq

    def gap_is_overdue(self, now: float) -> bool:
        """Whether the same delta has been missing at each call for `GAP_SECONDS`."""
        if not self.has_gap:
            return False
        self._gap_since = now if self._gap_since is None else self._gap_since
        return now - self._gap_since > GAP_SECONDS

    def take(self, deltas: Iterable[DeltaRecord]) -> list[DeltaRecord]:
        """Return the deltas that come next, from these and the backlog, and count them handled."""
        taken, seq = [], self.seq
        for delta in self.offer(deltas):
            if delta.seq == seq + 1:
                seq += 1
                taken.append(delta)
        self.advance(seq)
        return taken

    def offer(self, deltas: Iterable[DeltaRecord]) -> list[DeltaRecord]:
        """Return these and the backlog by `seq`, copies included. `advance` must follow."""
        self._backlog = sorted([*deltas, *self._backlog], key=attrgetter("seq"))
        if self._backlog:
            self.highest = max(self.highest, self._backlog[-1].seq)
        return self._backlog

    def advance(self, seq: int) -> None:
        """Count all up to `seq` as handled. The backlog keeps the earliest of the rest."""
        if seq != self.seq:
            self.seq, self.highest, self._gap_since = seq, max(self.highest, seq), None
        room = self._backlog_chars
        self._backlog = [
            delta
            for delta in (self._backlog if self.has_gap else ())
            if delta.seq > seq and (room := room - _size(delta)) >= 0
        ]

    def skip_to(self, first_offset: int) -> None:
        """Note that retention has removed messages that this reader has not seen."""
        self._next_offset, self.expired = first_offset, True

    def follow(
        self, deltas: Sequence[DeltaRecord], ledger_after: LedgerAfter
    ) -> Iterator[list[DeltaRecord]]:
        """Yield what `take` gives, closing a gap from the ledger where it can."""
        yield self.take(deltas)
        if self.has_gap:
            yield from map(self.take, ledger_after(self.seq))
            yield self.take(deltas)

    def read(
        self,
        deltas: Sequence[DeltaRecord],
        next_offset: int | None,
        ledger_after: LedgerAfter,
        last_seq: Callable[[], int],
        *,
        at_end: bool,
    ) -> Iterator[list[DeltaRecord]]:
        """Yield a subscriber's runs for one fetch, which may be empty, and then move `offset`.

        Where retention has left no delta to show a gap, `last_seq` says how far the feed has come.
        """
        self._next_offset = next_offset or self._next_offset
        if self.expired and not deltas:
            if not at_end:
                return
            self.highest = max(self.highest, last_seq())
        yield from filter(None, self.follow(deltas, ledger_after))
        if not self.has_gap:
            self.offset, self.expired = self._next_offset, False


def _size(delta: DeltaRecord) -> int:
    return _DELTA_CHARS + len(delta.before or "") + len(delta.after or "")
