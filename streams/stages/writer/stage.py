"""The ledger writer: its own consumer group, on the deltas, polls and quarantine topics."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import msgspec

from streams.clients.kafka.avro import NotOurs
from streams.clients.kafka.consumer import (
    CommittedOffset,
    KafkaPartition,
    Member,
    Message,
    Receiver,
)
from streams.clients.kafka.topics import Admin, Kind, topic_name
from streams.clients.kafka.wire import decode_all, decode_batches, decode_delta
from streams.core.errors import StreamsError, Unavailable
from streams.core.protocol.chain import Head
from streams.core.protocol.delta_batch import DeltaBatch, batches_of
from streams.core.protocol.follower import GAP_SECONDS, Follower
from streams.core.protocol.messages import Undecodable
from streams.core.protocol.position import ledger_group
from streams.core.protocol.records import PartitionId, Quarantined, Report
from streams.feed.file import Feed
from streams.service.backoff import Backoff
from streams.service.deadline import Background
from streams.service.log import log
from streams.service.poll_log import log_quarantined
from streams.store import erasing
from streams.store.db.database import AT_PARTITION, Database, OpenDatabase
from streams.store.ledger import entries, polls
from streams.store.ledger.epochs import Epoch
from streams.store.tables import quarantine
from streams.store.topology import Topology

_KINDS: tuple[Kind, ...] = ("deltas", "polls", "quarantine")
_SHARED_FROM, _WRITES_AT_ONCE = 2000, 4
_BEHIND = "the ledger lacks what was written to it, as after a restore: the topics are read again"


def stored_offset(database: Database, partition: PartitionId, topic: str) -> int:
    sql = f"SELECT next_offset FROM writer_offsets WHERE {AT_PARTITION} AND topic = ?"
    return database.value(sql, *partition.columns, topic) or 0


def store_offset(database: Database, partition: PartitionId, topic: str, next_offset: int) -> None:
    sql = """INSERT INTO writer_offsets VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (feed, epoch, partition, topic) DO UPDATE SET next_offset = excluded.next_offset
        WHERE excluded.next_offset > writer_offsets.next_offset"""
    database.execute(sql, *partition.columns, topic, next_offset)


def append_deltas(
    database: Database, partition: PartitionId, follower: Follower, batches: Sequence[DeltaBatch]
) -> Head:
    """Add deltas to the ledger. Those beyond a gap wait in the follower until it is closed."""
    head = entries.append(database, partition, [*batches_of(follower.offer([])), *batches])
    follower.offer(d for batch in batches if batch.last_seq > head.seq for d in batch.records())
    follower.advance(head.seq)
    return head


def record_reports(database: Database, reports: Sequence[Report]) -> None:
    erasing.recall_reported(database, reports)
    polls.record(database, reports)


def recall_erasures(admin: Admin, database: Database, epoch: Epoch) -> None:
    """Redo the erasures that are on the polls topic, beyond what the ledger has of it."""
    for partition_id in epoch.partition_ids:
        partition = KafkaPartition(topic_name(epoch.feed, "polls"), partition_id.number)
        start = stored_offset(database, partition_id, "polls")
        first, end = admin.bounds(*partition)
        if max(start, first) < end:
            with Receiver(admin.cluster, ledger_group(epoch.feed)) as receiver:
                for messages in receiver.scan(partition, max(start, first)):
                    erasing.recall_reported(database, decode_all(Report, partition_id, messages)[0])


class _Decoded(NamedTuple):
    partition: KafkaPartition
    records: list[Any]
    strays: list[Undecodable]
    next_offset: int


class LedgerWriter:
    """Each offset is committed with the name of the last thing written below it. If the ledger
    lacks that thing, it was restored from a backup, and the partition is read from its start."""

    _database: Database
    _topology: Topology

    def __init__(
        self, feed: Feed, admin: Admin, open_database: OpenDatabase, stop: threading.Event
    ) -> None:
        self.backoff = Backoff(feed.name, "ledger writer", stop)
        self._feed = feed
        self._open_database = open_database
        self._stop = stop
        self._admin = admin
        self._notes: dict[KafkaPartition, str] = {}
        self._turns = count()
        self._followers: dict[KafkaPartition, Follower] = {}
        self._writing = Background()
        self._may_lack_erasures = False
        self._positions: dict[KafkaPartition, CommittedOffset] = {}
        """What has been written and not yet committed."""

    def run(self) -> None:
        self.backoff.retry(self._session)

    def _session(self) -> None:
        with self._open_database(create=True) as self._database:
            self._topology = Topology.ensure(self._admin, self._database, self._feed)
            group, topics = ledger_group(self._feed.name), list(map(self._topology.topic, _KINDS))
            self._followers.clear()
            self._positions.clear()
            self._writing = Background()
            with Member(self._admin.cluster, group, topics, self._start, self._release) as member:
                try:
                    self._follow(member)
                finally:
                    self._writing.drain()

    def _follow(self, member: Member) -> None:
        """Fetch and decode one batch of messages while the one before it is being written."""
        while not self._stop.is_set():
            fetched = member.fetch(member.fetch_seconds)
            decoded = [self._decode(partition, messages) for partition, messages in fetched.items()]
            written = self._written()
            if self._may_lack_erasures:  # first, or the deltas would bring erased rows back
                recall_erasures(self._admin, self._database, self._topology.epoch)
                self._may_lack_erasures = False
            if self._topology.check_is_due:
                self._topology.check()
                self._check_next_note(sorted(member.owned))
            if member.joined:
                self.backoff.end()
            if decoded:
                self._writing.submit(partial(self._write_all, decoded))
            member.commit(written)
        member.commit(self._written())

    def _written(self) -> dict[KafkaPartition, CommittedOffset]:
        """Wait for the last batch, and give the offsets that may now be committed."""
        self._writing.wait()
        gaps, written, self._positions = self._gaps(), self._positions, {}
        return {partition: at for partition, at in written.items() if partition not in gaps}

    def _start(self, partition: KafkaPartition, committed: CommittedOffset | None) -> int:
        first, end = self._admin.bounds(*partition)
        self._notes[partition] = ""
        if not (committed and committed.note):
            self._may_lack_erasures |= first < end
            return first
        if not self._has(partition, committed.note):
            where = {"topic": partition.topic, "partition": partition.number}
            log.warning("ledger.behind", feed=self._feed.name, **where, reason=_BEHIND)
            self._may_lack_erasures = True
            return first
        self._notes[partition] = committed.note
        return committed.offset if first <= committed.offset <= end else first

    def _check_next_note(self, partitions: list[KafkaPartition]) -> None:
        """Look for a restore that we slept through, as a resting connection is renewed unseen."""
        if noted := [partition for partition in partitions if self._notes[partition]]:
            self._check_note(noted[next(self._turns) % len(noted)])

    def _check_note(self, partition: KafkaPartition) -> None:
        if self._notes[partition] and not self._has(partition, self._notes[partition]):
            raise Unavailable(_BEHIND)

    def _has(self, partition: KafkaPartition, note: str) -> bool:
        partition_id, kind = self._id(partition), self._kind(partition)
        if note.startswith("@"):
            return int(note[1:]) <= stored_offset(self._database, partition_id, kind)
        if kind == "deltas":
            return note.isdigit() and int(note) <= entries.head(self._database, partition_id).seq
        # The first release noted the id of the last record.
        return bool(self._database.query(f"SELECT 1 FROM {kind} WHERE id = ?", note))

    def _release(self, partition: KafkaPartition) -> None:
        self._writing.drain()
        self._followers.pop(partition, None)
        self._positions.pop(partition, None)

    def _id(self, partition: KafkaPartition) -> PartitionId:
        return self._topology.epoch.partition_id(partition.number)

    def _kind(self, partition: KafkaPartition) -> Kind:
        return next(kind for kind in _KINDS if self._topology.topic(kind) == partition.topic)

    def _decode(self, partition: KafkaPartition, messages: list[Message]) -> _Decoded:
        partition_id, kind = self._id(partition), self._kind(partition)
        next_offset = (messages[-1].offset() or 0) + 1
        if kind == "deltas":
            return _Decoded(partition, *decode_batches(partition_id, messages), next_offset)
        record_type: Any = Report if kind == "polls" else Quarantined
        return _Decoded(partition, *decode_all(record_type, partition_id, messages), next_offset)

    def _write_all(self, decoded: list[_Decoded]) -> None:
        """Write many deltas' partitions side by side: PostgreSQL gives a connection one core."""
        deltas = [one for one in decoded if self._kind(one.partition) == "deltas"]
        is_large = sum(len(batch) for one in deltas for batch in one.records) > _SHARED_FROM
        with ThreadPoolExecutor(_WRITES_AT_ONCE) as pool:
            begun = {one.partition: pool.submit(self._write, one) for one in deltas if is_large}
        positions = {partition: write.result() for partition, write in begun.items()}
        self._positions = positions | {
            one.partition: self._write(one) for one in decoded if one.partition not in begun
        }

    def _write(self, decoded: _Decoded) -> CommittedOffset:
        partition, records, strays, next_offset = decoded
        partition_id, kind = self._id(partition), self._kind(partition)
        if kind == "deltas":
            self._append(partition, records, strays)
        elif records:
            (record_reports if kind == "polls" else quarantine.record)(self._database, records)
        if strays:
            set_aside = [
                partition_id.undecodable(kind, stray.offset, stray.raw) for stray in strays
            ]
            quarantine.record(self._database, set_aside)
            log_quarantined(set_aside)
        if kind != "deltas":
            if self._notes[partition].startswith("@"):
                self._check_note(partition)
            store_offset(self._database, partition_id, kind, next_offset)
            self._notes[partition] = f"@{next_offset}"
        return CommittedOffset(next_offset, self._notes[partition])

    def _append(
        self, partition: KafkaPartition, batches: list[DeltaBatch], strays: list[Undecodable]
    ) -> None:
        partition_id = self._id(partition)
        follower = self._followers.setdefault(partition, Follower())
        missing = follower.seq + 1 if follower.has_gap else None
        head = append_deltas(self._database, partition_id, follower, batches)
        for stray in strays:
            with suppress(NotOurs):
                altered = decode_delta(stray.raw)
                ours = (altered.feed, altered.epoch, altered.partition) == partition_id.columns
                if ours and altered.seq <= head.seq:
                    with_true_id = msgspec.structs.replace(altered, id=altered.expected_id())
                    entries.check_copies(self._database, partition_id, [with_true_id])
        if head.seq < int(self._notes[partition] or 0):
            raise Unavailable(_BEHIND)
        self._notes[partition] = str(head.seq)
        if follower.has_gap and missing != head.seq + 1:
            log.warning(
                "ledger.gap",
                feed=partition_id.feed,
                partition=partition_id.number,
                seq=head.seq + 1,
            )

    def _gaps(self) -> set[KafkaPartition]:
        """Return the partitions that wait for a missing delta, and so must commit no offset."""
        for partition, follower in self._followers.items():
            if follower.gap_is_overdue(time.monotonic()):
                raise StreamsError(
                    f"{self._feed.name}: delta {follower.seq + 1} of partition {partition.number} "
                    "is in neither the topic nor the ledger, and was not sent again within "
                    f"{GAP_SECONDS} s. `streams diff FEED --rebuild` makes it again, if its "
                    "snapshots are still there"
                )
        return {partition for partition, follower in self._followers.items() if follower.has_gap}
