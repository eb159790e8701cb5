"""Reading the deltas topic: as a member of a group, or alone."""

import time
from contextlib import closing, suppress
from itertools import pairwise, takewhile

from streams.clients.kafka.consumer import (
    CommittedOffset,
    KafkaPartition,
    Member,
    Receiver,
    stalled,
)
from streams.clients.kafka.topics import NO_ID, Topic, may_be_same, topic_name
from streams.core.errors import StreamsError
from streams.core.protocol.position import Earlier, Gap, ReaderPosition, new_epoch, safe_offset
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.modes.kafka.partition_reader import LedgerBackfill, PartitionReader
from streams.modes.mode import Mode
from streams.modes.reader import Reader, Request, Runs
from streams.service.deadline import Deadline
from streams.service.log import log
from streams.store.ledger import lineage
from streams.store.tables import positions

_SAVE_SECONDS = 30
_FORGOTTEN = "Kafka has no offset for this group, which goes on from the ledger's copy"
_UNKNOWN = (
    "this group begins at the first delta: it is new, or it was idle for longer than Kafka's "
    "offsets.retention.minutes"
)
_RECHECK_SECONDS = 5
_STALL_SECONDS = 90
# Kafka evicts a member that has not fetched for five minutes. We leave, and join again, before.
TURN_SECONDS = 120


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
                    copy = positions.load(database, *self._names).get(partition)
            except StreamsError as error:
                trouble = str(error)
            else:
                if copy:
                    self._warn("subscriber.position_restored", _FORGOTTEN)
                return copy
        if not has_start:
            self._warn("subscriber.no_position", f"{_UNKNOWN}; {trouble}")
        return None

    def make_due(self) -> None:
        self._due_at = 0

    def save(self, finished: dict[int, ReaderPosition]) -> None:
        """Store what has changed, unless that was done a moment ago."""
        if not self._mode.has_ledger or time.monotonic() < self._due_at:
            return
        changed = {n: at for n, at in finished.items() if at != self._saved.get(n)}
        if not changed:
            return
        self._due_at = time.monotonic() + _SAVE_SECONDS
        try:
            with self._mode.open_database() as database:
                positions.save(database, *self._names, changed)
            self._saved |= changed
        except StreamsError as error:
            self._warn("subscriber.position_not_copied", str(error))

    def _warn(self, event: str, reason: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            log.warning(event, feed=self._names[0], group=self._names[1], reason=reason)


class TopicReader(Reader):
    _backfill: LedgerBackfill

    def __init__(self, request: Request, mode: Mode) -> None:
        super().__init__(request)
        self._mode = mode
        self._admin = mode.admin
        self._name = topic_name(request.feed, "deltas")
        self._topic: Topic | None = None
        self._member: Member | None = None
        self._copy = PositionCopy(mode, request.feed, request.group or "")
        self._partitions: dict[KafkaPartition, PartitionReader] = {}
        self._committed: dict[KafkaPartition, CommittedOffset] = {}
        self._fetched_at = self._checked_at = 0.0

    def commit(self) -> None:
        if self._member is None:
            return
        self._copy.save(
            {partition.number: self.finished[partition.number] for partition in self._partitions}
        )
        now = {
            partition: self._position(partition, self.finished[partition.number])
            for partition in self._partitions
        }
        self._member.commit({s: at for s, at in now.items() if at != self._committed.get(s)})
        self._committed = now

    def _partition_now(self, delta: DeltaRecord) -> int:
        return lineage.partition_in(self._backfill.line[-1], delta)

    def _position(self, partition: KafkaPartition, position: ReaderPosition) -> CommittedOffset:
        return CommittedOffset(
            max(self._partitions[partition].follower.offset, safe_offset(position.seq)),
            position.text,
        )

    def _overdue(self) -> bool:
        return self._member is not None and time.monotonic() - self._fetched_at > TURN_SECONDS

    def _session(self) -> Runs:
        request, topic = self.request, self._checked_topic()
        self._partitions, self._committed = {}, {}
        self._backfill = LedgerBackfill(request.feed, topic.id, self._mode)
        with closing(self._backfill):
            if not request.group:
                yield from self._read_moved_epochs()
            self.partitions = topic.partitions
            self.history = None if topic.id == NO_ID else topic.id
            with self._receiver() as receiver:
                try:
                    yield from self._read(receiver)
                finally:
                    with suppress(StreamsError):  # what is not committed comes again
                        self._copy.make_due()
                        self.commit()
                    self._member = None

    def _beginning(self) -> Earlier | None:
        """Where a reader without a position begins, if the feed has been moved since."""
        line, start = self._backfill.line, self.request.start
        by_number = {epoch.number: epoch for epoch in line}
        if len(line) < 2 or (self.epoch or 1) not in by_number:
            return None
        if start is None or start.epoch not in by_number:
            return Earlier(line[0].number, [])
        if start.history not in (None, by_number[start.epoch].history):
            raise start.foreign()
        if start.snapshot and start.epoch != line[-1].number:
            raise Gap(f"{start.feed} was moved midway through this snapshot: begin another")
        return None if start.epoch == line[-1].number else Earlier(start.epoch, start.seqs)

    def _read_moved_epochs(self) -> Runs:
        """Without a group: read from the ledger, one by one, the epochs that the feed has left."""
        line = self._backfill.line
        beginning = None if self.finished else self._beginning()
        self.epoch = beginning.epoch if beginning else self.epoch
        for epoch, following in pairwise(line):
            if epoch.number == self.epoch:
                self.partitions, self.history = epoch.partitions, epoch.history
                seqs = [self._resume(partition, None).seq for partition in range(self.partitions)]
                rest = self._backfill.deltas_since(Earlier(epoch.number, seqs))
                yield from takewhile(lambda page: page[0].epoch == self.epoch, rest)
                self.epoch, self.last_id = following.number, None
                self.partitions, self.history = following.partitions, following.history
                first = ReaderPosition.first(following.number)
                self.finished = dict.fromkeys(range(self.partitions), first)

    def _read_moved_keys(self, partition: int) -> Runs:
        """In a group: read from the ledger what this partition's keys had before a move."""
        if earlier := self.finished[partition].earlier:
            for page in self._backfill.deltas_since(earlier):
                yield list(lineage.routed_to(self._backfill.line[-1], partition, page))
            self.finished[partition] = self.finished[partition].advanced(0)

    def _receiver(self) -> Receiver:
        cluster, group = self._admin.cluster, self.request.group
        if group:
            self._member = Member(
                cluster, group, [self._name], self._start, self._release, ends=True
            )
            return self._member
        partitions = KafkaPartition.all_of(self._name, self.partitions)
        starts = {partition: self._start(partition, None) for partition in partitions}
        receiver = Receiver(cluster, f"{self.request.feed}.tail")
        receiver.assign(starts)
        return receiver

    def _outward(self, run: list[DeltaRecord]) -> list[DeltaRecord]:
        return self._backfill.without_erased(run)

    def _read(self, receiver: Receiver) -> Runs:
        heard_at = time.monotonic()
        while True:
            batch = receiver.fetch()
            self._fetched_at = time.monotonic()
            if self._fetched_at - self._checked_at > _RECHECK_SECONDS:
                self._checked_topic()
            for topic_partition, partition in self._partitions.items():
                yield from self._snapshot(topic_partition.number, self._backfill.ledger)
                yield from self._read_moved_keys(topic_partition.number)
                yield from partition.runs(
                    batch.get(topic_partition, []), at_end=topic_partition in receiver.at_end
                )
            yield []
            if self.request.follow:
                continue
            joined = self._member is None or self._member.joined
            waiting = any(each.follower.has_gap for each in self._partitions.values())
            if batch or waiting:
                heard_at = time.monotonic()
            if joined and not waiting and receiver.at_end >= self._partitions.keys():
                return
            if time.monotonic() - heard_at > _STALL_SECONDS:
                raise stalled(self._name, _STALL_SECONDS)

    def _start(self, topic_partition: KafkaPartition, committed: CommittedOffset | None) -> int:
        feed, group = self.request.feed, self.request.group or ""
        stored = ReaderPosition.parse(committed.note, group) if committed else None
        if group and not stored:
            stored = self._copy.load(
                topic_partition.number, has_start=self.request.start is not None
            )
        line = self._backfill.line
        consents = self.request.epoch or not self.request.start_is_a_time
        is_placed = stored and line and (stored.epoch >= line[0].number or not consents)
        if group and not is_placed and (beginning := self._beginning()):
            stored = ReaderPosition.moved(line[-1].number, line[0].number, beginning)
        self._backfill.check_epoch(self._epoch_given(stored))
        position = self._resume(topic_partition.number, stored)
        offset = lowest = position.seq if self.request.hasty else safe_offset(position.seq)
        if committed and stored and stored.epoch == position.epoch and not position.earlier:
            offset = max(offset, committed.offset)
        first, end = self._admin.bounds(*topic_partition)
        if position.seq > end:
            raise Gap(
                f"{feed}: this reader is at seq {position.seq} of epoch {position.epoch}, which "
                f"partition {topic_partition.number} has not reached. If `streams epoch list` "
                "shows a new epoch, clear what you built and start again; if not, check "
                "STREAMS_KAFKA"
            )
        offset = offset if offset <= end else lowest
        partition_id = PartitionId(feed, position.epoch, topic_partition.number)
        self._partitions[topic_partition] = partition = PartitionReader(
            partition_id, position.seq, offset, self._backfill
        )
        if offset < first:
            partition.follower.skip_to(first)
        return max(first, offset)

    def _release(self, partition: KafkaPartition) -> None:
        self._partitions.pop(partition, None)
        self._committed.pop(partition, None)

    def _checked_topic(self) -> Topic:
        if self._topic is None:
            self._topic = self._admin.deltas_topic(self.request.feed)
        elif not self._is_still(self._topic):
            Deadline().sleep(2)  # a broker that has just started may not know it yet
            if not self._is_still(self._topic):
                raise new_epoch(self.request.feed, self.epoch or 1, None)
        self._checked_at = time.monotonic()
        return self._topic

    def _is_still(self, known: Topic) -> bool:
        topic = self._admin.topic(self._name)
        if topic is None or topic.partitions != known.partitions:
            return False
        if topic.id != NO_ID and known.id == NO_ID:
            self._topic = topic
        return may_be_same(topic.id, known.id)
