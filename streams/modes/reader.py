"""The one reading loop, behind `subscribe`, `tail` and `relay`, and its use on the ledger."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.protocol.position import FeedPosition, Gap, ReaderPosition, new_epoch
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.service.backoff import Backoff
from streams.service.deadline import Deadline
from streams.store.db.database import Database, OpenDatabase
from streams.store.ledger import entries, epochs, gates, lineage
from streams.store.ledger.epochs import Epoch
from streams.store.tables import positions

Runs = Generator[list[DeltaRecord], None, None]
"""Each run is from one partition, and follows the one before it there."""

_COMMIT_SECONDS = 1
_SNAPSHOT_ROWS = 500
_PAUSE_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class Request:
    feed: str
    group: str | None = None
    start: FeedPosition | None = None
    """Where to begin, unless the group has a position in this epoch."""
    start_is_a_time: bool = False
    """If so, `start` is in whichever epoch is the latest, and is no consent to that epoch."""
    epoch: int | None = None
    follow: bool = True
    pauses: bool = False
    """Yield an empty run whenever there is nothing to read, so that the caller is never held."""
    hasty: bool = False
    """Begin at once, and leave to the ledger any delta that lies on the topic ahead of its turn."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Looked at, never waited on: a signal handler that set it would block on the waiter's lock."""


class Reader(ABC):
    """Each delta once, in order. A run counts as finished when the next is asked for.

    The caller may cut a run short, in place. The rest then comes in the next one.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.epoch = request.epoch or (request.start.epoch if request.start else None)
        """Unless it was named, it is that of the group's position, or else the first."""
        self.partitions = 0
        self.history: str | None = None
        self.last_id = request.start.last_id if request.start else None
        """The id of the last delta that was finished."""
        self.finished: dict[int, ReaderPosition] = {}
        self._backoff = Backoff(request.feed, "subscriber", threading.Event())

    def runs(self, size: int) -> Runs:
        """A reader that follows outlasts an outage, if it has once been connected."""
        if self.request.group:
            self.finished.clear()  # it may have been moved back since our last loop
        while not self.request.stop.is_set():
            try:
                with closing(self._session()) as session:
                    if (yield from self._hand_out(session, size)):
                        return
            except Unavailable as error:
                if not (self.request.follow and self.finished):
                    raise
                self._backoff.wait(error)
                if self.request.pauses:
                    yield []

    def finish(self, delta: DeltaRecord) -> None:
        """Count all up to `delta` on its partition as finished."""
        partition, self.finished[partition] = self.position_after(delta)
        if (delta.epoch, delta.seq) == (self.epoch, self.finished[partition].seq):
            self.last_id = delta.id

    def position_after(self, delta: DeltaRecord) -> tuple[int, ReaderPosition]:
        """Return our partition for a delta, and its position once the delta is finished."""
        partition = delta.partition if delta.epoch == self.epoch else self._partition_now(delta)
        position, entry = self.finished[partition], (delta.epoch, delta.partition, delta.seq)
        if position.snapshot is not None:
            return partition, replace(position, snapshot=entry)
        if delta.epoch == self.epoch:
            return partition, position.advanced(max(position.seq, delta.seq))
        earlier = position.earlier and position.earlier.after(*entry)
        return partition, replace(position, earlier=earlier)

    def _partition_now(self, delta: DeltaRecord) -> int:
        """Return the partition that has the key of a delta from before a move."""
        return delta.partition

    def _snapshot(self, partition: int, ledger: Callable[[], Database]) -> Runs:
        """Yield what is left of the current rows that this partition's position begins with."""
        position = self.finished[partition]
        if position.snapshot is None:
            return
        # Or a restart would take a later snapshot, and miss the delete of a row that it was given.
        self.commit()
        epoch = epochs.required(ledger(), self.request.feed, position.epoch)
        rows = lineage.current_rows(ledger(), epoch, partition, position.seq, position.snapshot)
        while run := list(islice(rows, _SNAPSHOT_ROWS)):
            yield run
        self.finished[partition] = replace(position, snapshot=None)

    def _hand_out(
        self, session: Iterator[list[DeltaRecord]], size: int
    ) -> Generator[list[DeltaRecord], None, bool]:
        """Whether reading is over, rather than due for another session."""
        committed_at = time.monotonic()
        for deltas in session:
            self._backoff.end()
            at = 0
            while at < len(deltas):
                yield (run := self._outward(deltas[at : at + size]))
                at += len(run)
                self.finish(run[-1])
                if self.request.stop.is_set():
                    return True
                if time.monotonic() - committed_at > _COMMIT_SECONDS:
                    self.commit()
                    committed_at = time.monotonic()
                if self._overdue():
                    return False
            if self.request.stop.is_set():
                return True
            if not deltas:
                self.commit()
                if self.request.pauses:
                    yield []
                    if self.request.stop.is_set() or self._overdue():
                        return False
        return True

    def _epoch_given(self, stored: ReaderPosition | None) -> int:
        """The epoch to read. One that continues the named epoch, by a move, needs no consent."""
        if stored and self.epoch in (
            None,
            *range(stored.since_epoch or stored.epoch, stored.epoch),
        ):
            return stored.epoch
        return self.epoch or 1

    def _resume(self, partition: int, stored: ReaderPosition | None) -> ReaderPosition:
        """Where to go on, given what the group has stored."""
        self.epoch = epoch = self._epoch_given(stored)
        if stored and stored.epoch > epoch:
            raise SettingsError(
                f"the group {self.request.group} is in epoch {stored.epoch} already, not {epoch}"
            )
        start = self.request.start
        if (
            stored
            and stored.epoch < epoch
            and self.request.start_is_a_time
            and not self.request.epoch
        ):
            raise new_epoch(self.request.feed, stored.epoch, epoch)
        known = [at for at in (stored, self.finished.get(partition)) if at and at.epoch == epoch]
        if known:
            position = max(known, key=lambda at: at.seq)
        elif start and start.epoch == epoch:
            if self.history and start.history not in (None, self.history):
                raise start.foreign()
            if len(start.seqs) != self.partitions:
                raise SettingsError(
                    f"`start` names {len(start.seqs)} partitions, and {start.feed} has "
                    f"{self.partitions}: it comes from another installation"
                )
            position = ReaderPosition.first(epoch, start.seqs[partition])
            if start.snapshot:
                position = replace(position, snapshot=start.snapshot[partition])
        else:
            position = ReaderPosition.first(epoch)
        self.finished[partition] = position
        return position

    def _overdue(self) -> bool:
        """Whether the session must end, because the caller has kept it waiting."""
        return False

    @abstractmethod
    def _outward(self, run: list[DeltaRecord]) -> list[DeltaRecord]:
        """Blank the rows that are erased by now, since a session reads ahead."""

    @abstractmethod
    def _session(self) -> Runs:
        """Read runs from one connection. An empty run is a pause. However it ends, it commits."""

    @abstractmethod
    def commit(self) -> None:
        """Store what is finished, if there is a group."""


class LedgerReader(Reader):
    """Reads the ledger. With `closed`, the epoch is over, and its end is no surprise."""

    def __init__(
        self, request: Request, open_database: OpenDatabase, *, closed: bool = False
    ) -> None:
        super().__init__(request)
        self._open_database = open_database
        self._closed = closed
        self._database: Database | None = None
        self._stored: ReaderPosition | None = None

    def commit(self) -> None:
        group, position = self.request.group, self.finished.get(0)
        if self._database and group and position and position != self._stored:
            positions.save(self._database, self.request.feed, group, {0: position})
            self._stored = position

    def _outward(self, run: list[DeltaRecord]) -> list[DeltaRecord]:
        assert self._database
        return gates.outward(self._database, run)

    def _session(self) -> Runs:
        feed, group = self.request.feed, self.request.group
        with ExitStack() as stack:
            database = stack.enter_context(self._open_database())
            if group:
                if not stack.enter_context(positions.running(database, feed, group)):
                    raise StreamsError(
                        f"the group {group} is running already, and embedded it has one member"
                    )
                self._stored = positions.load(database, feed, group).get(0)
            epoch = epochs.required(database, feed, self.epoch)
            if not (self.epoch or self._stored) and epoch.number > 1:
                raise new_epoch(feed, 1, epoch.number)
            self.partitions = epoch.partitions
            self._check_history(database, epoch)
            for partition in range(self.partitions):
                self._resume(partition, self._stored)
            self._database = database
            try:
                yield from self._read(database)
            finally:
                with suppress(StreamsError):  # what is not committed comes again
                    self.commit()
                self._database = None

    def _check_history(self, database: Database, epoch: Epoch) -> None:
        """Refuse a start that was taken before the ledger was restored, and written to again."""
        start = self.request.start
        self.history = epoch.history
        if start and start.last_id and start.epoch == epoch.number and not self._stored:
            stored_id = lineage.id_at(database, epoch.partition_id(0), start.seqs[0])
            if stored_id and not stored_id.startswith(start.last_id):
                raise start.foreign()

    def _read(self, database: Database) -> Iterator[list[DeltaRecord]]:
        feed = self.request.feed
        seqs = {PartitionId(feed, at.epoch, n): at.seq for n, at in self.finished.items()}
        for partition_id, seq in seqs.items():
            if seq > (last := entries.head(database, partition_id).seq):
                raise Gap(
                    f"{feed}: this reader is at seq {seq}, and the ledger ends at {last}."
                    " Was it restored, or made anew? Start again from an export"
                )
        for partition in range(self.partitions):
            yield from self._snapshot(partition, lambda: database)
        while True:
            latest = epochs.required(database, feed).number
            yield []
            for partition_id, seq in seqs.items():
                for deltas in entries.unbroken_after(database, partition_id, seq):
                    seqs[partition_id] = deltas[-1].seq
                    yield deltas
            yield []
            if self._closed:
                return
            if latest != self.epoch:
                raise new_epoch(feed, self.epoch or 1, latest)
            if not self.request.follow:
                return
            Deadline().sleep(_PAUSE_SECONDS)
