"""A group's position, copied to the ledger, since Kafka forgets a group that stays idle."""

import time

from streams.core.errors import StreamsError
from streams.core.protocol.position import ReaderPosition
from streams.modes.mode import Mode
from streams.service.log import log
from streams.store.tables import group_positions

_SAVE_SECONDS = 30
_FORGOTTEN = "Kafka has no offset for this group, which goes on from the ledger's copy"
_UNKNOWN = (
    "this group begins at the first delta: it is new, or it was idle for longer than Kafka's "
    "offsets.retention.minutes"
)


class PositionCopy:
    """A subscriber may have no ledger, or no right to write to it. Then it only warns."""

    def __init__(self, mode: Mode, feed: str, group: str) -> None:
        self._mode = mode
        self._names = feed, group
        self._saved: dict[int, ReaderPosition] = {}
        self._due_at = 0.0
        self._warned: set[str] = set()

    def load(self, partition: int, *, has_start: bool) -> ReaderPosition | None:
        """Return the copy, for a partition on which Kafka has no offset."""
        trouble = "set STREAMS_DATABASE_URL to have its position kept for good"
        if self._mode.has_ledger:
            try:
                with self._mode.open_database() as database:
                    found = group_positions.load(database, *self._names).get(partition)
            except StreamsError as error:
                trouble = str(error)
            else:
                if found:
                    self._warn("subscriber.position_restored", _FORGOTTEN)
                return found
        if not has_start:
            self._warn("subscriber.no_position", f"{_UNKNOWN}; {trouble}")
        return None

    def make_due(self) -> None:
        self._due_at = 0

    def save(self, positions: dict[int, ReaderPosition]) -> None:
        """Store what has changed, unless that was done a moment ago."""
        if not self._mode.has_ledger or time.monotonic() < self._due_at:
            return
        changed = {n: at for n, at in positions.items() if at != self._saved.get(n)}
        if not changed:
            return
        self._due_at = time.monotonic() + _SAVE_SECONDS
        try:
            with self._mode.open_database() as database:
                group_positions.save(database, *self._names, changed)
            self._saved |= changed
        except StreamsError as error:
            self._warn("subscriber.position_not_copied", str(error))

    def _warn(self, event: str, reason: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            log.warning(event, feed=self._names[0], group=self._names[1], reason=reason)
