"""Reading the deltas topic: as a member of a group, or alone on every partition."""

import time
from contextlib import closing, suppress
from typing import Any

from confluent_kafka import KafkaError, TopicCollection, TopicPartition

from streams.core.errors import StreamsError, Unavailable
from streams.core.position import ReaderPosition, safe_offset
from streams.core.records import DeltaRecord, Place
from streams.kafka.cluster import REQUEST_SECONDS, Cluster
from streams.kafka.consumer import Member, Position, Receiver, Slot
from streams.kafka.topics import Admin, Topic, topic_name
from streams.readers.errors import Gap, new_epoch
from streams.readers.fallback import Fallback
from streams.readers.lane import Lane
from streams.readers.reader import Reader, Request, Runs

_RECHECK_SECONDS = 5
_STALL_SECONDS = 90
# Kafka evicts a member that has not fetched for five minutes. We leave, and join again, before.
TURN_SECONDS = 120


class _Member(Member):
    def identity(self) -> Any:
        return self._consumer.consumer_group_metadata()


class TopicReader(Reader):
    """Without `commits`, the group moves only through `commit_in`."""

    _fallback: Fallback

    def __init__(self, request: Request, *, commits: bool = True) -> None:
        super().__init__(request)
        self._commits = commits
        self._admin = Admin(Cluster(request.connections))
        self._name = topic_name(request.feed, "deltas")
        self._topic: Topic | None = None
        self._member: _Member | None = None
        self._lanes: dict[Slot, Lane] = {}
        self._committed: dict[Slot, Position] = {}
        self._fetched_at = self._checked_at = 0.0

    def commit(self) -> None:
        if self._member is None or not self._commits:
            return
        now = {slot: self._position(slot, self.finished[slot.partition]) for slot in self._lanes}
        self._member.commit({s: at for s, at in now.items() if at != self._committed.get(s)})
        self._committed = now

    def commit_in(self, transaction: Any, last: DeltaRecord) -> None:
        """Make the group's move past `last` part of a producer's transaction."""
        assert self._member is not None
        slot = Slot(self._name, last.partition)
        position = self._position(slot, self.finished[last.partition].advanced(last.seq))
        offsets = [TopicPartition(*slot, *position)]
        transaction.send_offsets_to_transaction(offsets, self._member.identity(), 30)

    def _position(self, slot: Slot, position: ReaderPosition) -> Position:
        return Position(max(self._lanes[slot].offset, safe_offset(position.seq)), position.text)

    def _overdue(self) -> bool:
        return self._member is not None and time.monotonic() - self._fetched_at > TURN_SECONDS

    def _session(self) -> Runs:
        request, topic = self.request, self._checked_topic()
        self.partitions = topic.partitions
        self._lanes, self._committed = {}, {}
        self._fallback = Fallback(request.feed, topic.id, request.connections, self._admin)
        with closing(self._fallback), self._receiver() as receiver:
            try:
                yield from self._read(receiver)
            finally:
                with suppress(StreamsError):  # what is not committed comes again
                    self.commit()
                self._member = None

    def _receiver(self) -> Receiver:
        cluster, group = self._admin.cluster, self.request.group
        if group:
            self._member = _Member(
                cluster, group, [self._name], self._start, self._release, ends=True
            )
            return self._member
        slots = [Slot(self._name, partition) for partition in range(self.partitions)]
        starts = {slot: self._start(slot, None) for slot in slots}
        receiver = Receiver(cluster, f"{self.request.feed}.tail")
        receiver.assign(starts)
        return receiver

    def _read(self, receiver: Receiver) -> Runs:
        heard_at = time.monotonic()
        while True:
            batch = receiver.fetch()
            self._fetched_at = time.monotonic()
            if self._fetched_at - self._checked_at > _RECHECK_SECONDS:
                self._checked_topic()
            for slot, lane in self._lanes.items():
                yield from lane.runs(batch.get(slot, []), at_end=slot in receiver.at_end)
            yield []
            if self.request.follow:
                continue
            joined = self._member is None or self._member.joined
            waiting = any(lane.sequencer.has_gap for lane in self._lanes.values())
            if batch or waiting:
                heard_at = time.monotonic()
            if joined and not waiting and receiver.at_end >= self._lanes.keys():
                return
            if time.monotonic() - heard_at > _STALL_SECONDS:
                raise Unavailable(f"Kafka sent nothing of {self._name} for {_STALL_SECONDS} s")

    def _start(self, slot: Slot, committed: Position | None) -> int:
        feed, group = self.request.feed, self.request.group or ""
        stored = ReaderPosition.parse(committed.note, group) if committed else None
        self._fallback.check_epoch(self.epoch or (stored.epoch if stored else 1))
        position = self._resume(slot.partition, stored)
        offset = lowest = position.seq if self.request.hasty else safe_offset(position.seq)
        if committed and stored and stored.epoch == position.epoch:
            offset = max(offset, committed.offset)
        first, end = self._admin.bounds(*slot)
        if position.seq > end:
            raise Gap(
                f"{feed}: this reader is at seq {position.seq} of epoch {position.epoch}, which "
                f"partition {slot.partition} has not reached. If `streams epoch list` shows a new "
                "epoch, clear what you built and start again; if not, check STREAMS_KAFKA"
            )
        offset = offset if offset <= end else lowest
        place = Place(feed, position.epoch, slot.partition)
        self._lanes[slot] = lane = Lane(place, position.seq, offset, self._fallback)
        if offset < first:
            lane.skip_to(first)
        return max(first, offset)

    def _release(self, slot: Slot) -> None:
        self._lanes.pop(slot, None)
        self._committed.pop(slot, None)

    def _checked_topic(self) -> Topic:
        if self._topic is None:
            self._topic = deltas_topic(self._admin, self.request.feed)
        elif (found := describe(self._admin, self._name)) != self._topic:
            if found is None:
                time.sleep(2)  # a broker that has just started may not know it yet
            if describe(self._admin, self._name) != self._topic:
                raise new_epoch(self.request.feed, self.epoch or 1, None)
        self._checked_at = time.monotonic()
        return self._topic


def describe(admin: Admin, name: str) -> Topic | None:
    """It asks for this topic alone, since a subscriber may have no right to the others."""
    futures = admin.client.describe_topics(TopicCollection([name]), request_timeout=REQUEST_SECONDS)
    topic = admin.result(futures[name], KafkaError.UNKNOWN_TOPIC_OR_PART)
    return Topic(str(topic.topic_id), len(topic.partitions)) if topic else None


def deltas_topic(admin: Admin, feed: str) -> Topic:
    name = topic_name(feed, "deltas")
    if found := describe(admin, name):
        return found
    raise StreamsError(f"there is no topic {name}: check the feed's name, or run it first")
