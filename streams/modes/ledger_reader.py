"""Reading the ledger itself: in embedded mode, or for an epoch whose topics are gone."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress

from streams.core.errors import StreamsError
from streams.core.protocol.position import Gap, ReaderPosition, new_epoch
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.modes.reader import Reader, Request, Runs
from streams.service.deadline import Deadline
from streams.store.db.database import Database, OpenDatabase
from streams.store.ledger import entries, epochs, gates, lineage
from streams.store.ledger.epochs import Epoch
from streams.store.tables import positions

_PAUSE_SECONDS = 0.1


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
