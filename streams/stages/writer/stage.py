"""The ledger writer: its own consumer group, on the deltas, polls and quarantine topics."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from streams.clients.kafka.avro import NotOurs
from streams.clients.kafka.consumer import CommittedOffset, Member, Message, Receiver, Slot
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
_BEHIND = "the ledger lacks what was written to it, as after a restore: the topics are read again"


def load(database: Database, place: PartitionId, topic: str) -> int:
    sql = f"SELECT next_offset FROM writer_offsets WHERE {AT_PARTITION} AND topic = ?"
    return next((offset for (offset,) in database.query(sql, *place.columns, topic)), 0)


def advance(database: Database, place: PartitionId, topic: str, next_offset: int) -> None:
    sql = """INSERT INTO writer_offsets VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (feed, epoch, partition, topic) DO UPDATE SET next_offset = excluded.next_offset
        WHERE excluded.next_offset > writer_offsets.next_offset"""
    database.execute(sql, *place.columns, topic, next_offset)


def append_deltas(
    database: Database, place: PartitionId, follower: Follower, batches: Sequence[DeltaBatch]
) -> Head:
    """Add deltas to the ledger. Those beyond a gap wait in the follower until it is closed."""
    head = entries.append(database, place, [*batches_of(follower.offer([])), *batches])
    follower.offer(d for batch in batches if batch.last_seq > head.seq for d in batch.records())
    follower.advance(head.seq)
    return head


def record_reports(database: Database, reports: Sequence[Report]) -> None:
    erasing.recall_reported(database, reports)
    polls.record(database, reports)


def recall_erasures(admin: Admin, database: Database, epoch: Epoch) -> None:
    """Redo the erasures that are on the polls topic, beyond what the ledger has of it."""
    for place in epoch.places:
        slot = Slot(topic_name(epoch.feed, "polls"), place.partition)
        start = load(database, place, "polls")
        first, end = admin.bounds(*slot)
        if max(start, first) < end:
            with Receiver(admin.cluster, ledger_group(epoch.feed)) as receiver:
                for messages in receiver.scan(slot, max(start, first)):
                    erasing.recall_reported(database, decode_all(Report, place, messages)[0])


class _Decoded(NamedTuple):
    slot: Slot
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
        self._notes: dict[Slot, str] = {}
        self._turns = count()
        self._followers: dict[Slot, Follower] = {}
        self._writing = Background()
        self._may_lack_erasures = False
        self._positions: dict[Slot, CommittedOffset] = {}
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
            fetched = member.fetch(member.patience)
            decoded = [self._decode(slot, messages) for slot, messages in fetched.items()]
            self._commit(member)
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
        self._commit(member)

    def _commit(self, member: Member) -> None:
        self._writing.wait()
        gaps, written, self._positions = self._gaps(), self._positions, {}
        member.commit({slot: at for slot, at in written.items() if slot not in gaps})

    def _start(self, slot: Slot, committed: CommittedOffset | None) -> int:
        first, end = self._admin.bounds(*slot)
        self._notes[slot] = ""
        if not (committed and committed.note):
            self._may_lack_erasures |= first < end
            return first
        if not self._has(slot, committed.note):
            log.warning("ledger.behind", feed=self._feed.name, **slot._asdict(), reason=_BEHIND)
            self._may_lack_erasures = True
            return first
        self._notes[slot] = committed.note
        return committed.offset if first <= committed.offset <= end else first

    def _check_next_note(self, slots: list[Slot]) -> None:
        """For a restore that we slept through, since a resting connection is renewed unseen."""
        if noted := [slot for slot in slots if self._notes[slot]]:
            self._check_note(noted[next(self._turns) % len(noted)])

    def _check_note(self, slot: Slot) -> None:
        if self._notes[slot] and not self._has(slot, self._notes[slot]):
            raise Unavailable(_BEHIND)

    def _has(self, slot: Slot, note: str) -> bool:
        kind = self._kind(slot)
        place = self._topology.epoch.place(slot.partition)
        if note.startswith("@"):
            return int(note[1:]) <= load(self._database, place, kind)
        if kind == "deltas":
            return note.isdigit() and int(note) <= entries.head(self._database, place).seq
        # The first release noted the id of the last record.
        return bool(self._database.query(f"SELECT 1 FROM {kind} WHERE id = ?", note))

    def _release(self, slot: Slot) -> None:
        self._writing.drain()
        self._followers.pop(slot, None)
        self._positions.pop(slot, None)

    def _kind(self, slot: Slot) -> Kind:
        return next(kind for kind in _KINDS if self._topology.topic(kind) == slot.topic)

    def _decode(self, slot: Slot, messages: list[Message]) -> _Decoded:
        place, kind = self._topology.epoch.place(slot.partition), self._kind(slot)
        next_offset = (messages[-1].offset() or 0) + 1
        if kind == "deltas":
            return _Decoded(slot, *decode_batches(place, messages), next_offset)
        if kind == "polls":
            return _Decoded(slot, *decode_all(Report, place, messages), next_offset)
        return _Decoded(slot, *decode_all(Quarantined, place, messages), next_offset)

    def _write_all(self, decoded: list[_Decoded]) -> None:
        self._positions = {partition.slot: self._write(partition) for partition in decoded}

    def _write(self, decoded: _Decoded) -> CommittedOffset:
        slot, records, strays, next_offset = decoded
        place, kind = self._topology.epoch.place(slot.partition), self._kind(slot)
        if kind == "deltas":
            self._append(slot, place, records, strays)
        elif records:
            (record_reports if kind == "polls" else quarantine.record)(self._database, records)
        if strays:
            set_aside = [place.undecodable(kind, stray.offset, stray.raw) for stray in strays]
            quarantine.record(self._database, set_aside)
            log_quarantined(set_aside)
        if kind != "deltas":
            if self._notes[slot].startswith("@"):
                self._check_note(slot)
            advance(self._database, place, kind, next_offset)
            self._notes[slot] = f"@{next_offset}"
        return CommittedOffset(next_offset, self._notes[slot])

    def _append(
        self, slot: Slot, place: PartitionId, batches: list[DeltaBatch], strays: list[Undecodable]
    ) -> None:
        follower = self._followers.setdefault(slot, Follower())
        missing = follower.seq + 1 if follower.has_gap else None
        head = append_deltas(self._database, place, follower, batches)
        for stray in strays:
            with suppress(NotOurs):
                altered = decode_delta(stray.raw)
                ours = (altered.feed, altered.epoch, altered.partition) == place.columns
                if ours and altered.seq <= head.seq:
                    true_id = bytes.fromhex(altered.expected_id())
                    entries.check_copies(self._database, place, altered.seq, [true_id])
        if head.seq < int(self._notes[slot] or 0):
            raise Unavailable(_BEHIND)
        self._notes[slot] = str(head.seq)
        if follower.has_gap and missing != head.seq + 1:
            log.warning("ledger.gap", feed=place.feed, partition=place.partition, seq=head.seq + 1)

    def _gaps(self) -> set[Slot]:
        """Return the partitions that wait for a missing delta, and so must commit no offset."""
        for slot, follower in self._followers.items():
            if follower.gap_is_overdue(time.monotonic()):
                raise StreamsError(
                    f"{self._feed.name}: delta {follower.seq + 1} of partition {slot.partition} is "
                    "in neither the topic nor the ledger, and was not sent again within "
                    f"{GAP_SECONDS} s. `streams diff FEED --rebuild` makes it again, if its "
                    "snapshots are still there"
                )
        return {slot for slot, follower in self._followers.items() if follower.has_gap}
