"""A source that is a Kafka topic of JSON rows. Offsets are the cursor, and null is a delete."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import msgspec

from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.consumer import STALL_SECONDS, KafkaPartition, Message, Receiver, stalled
from streams.clients.kafka.topics import END, FIRST, Admin, may_be_same
from streams.core.errors import BadRow, PollFailed, SettingsError, StreamsError
from streams.core.rows.canonical import NOT_JSON, decode_exact, encode_exact, fields_of
from streams.core.source_memory import SourceMemory
from streams.feed.connections import Connections
from streams.feed.file import Feed
from streams.feed.secrets import Secrets
from streams.feed.source_settings import KAFKA_DELETED, KAFKA_POSITION, KafkaSource
from streams.service.deadline import Deadline
from streams.sources.detached import detached
from streams.sources.formats.blocks import Unreadable, in_blocks
from streams.sources.formats.items import Items, PageEnd, ReadRequest, Source
from streams.sources.formats.values import PAGE_ROWS

BUFFERED_BYTES_MAX = 64 << 20
_MESSAGE_OVERHEAD_BYTES = 200


class _Cursor(msgspec.Struct):
    topic_id: str
    offsets: dict[int, int] = msgspec.field(default_factory=dict)
    """The next to read, by partition."""
    times: dict[int, int] = msgspec.field(default_factory=dict)
    """The latest timestamp so far, by partition."""
    caught_up_at: float | None = None
    """When the last poll that read to the end began, as a Unix time."""

    def page_end(self) -> PageEnd:
        return PageEnd(msgspec.json.encode(self).decode())


class KafkaReader(Source):
    def __init__(self, feed: Feed, settings: KafkaSource) -> None:
        self._feed = feed
        self._settings = settings
        self._secrets = secrets = Secrets(feed.folder)
        # The pipeline's credentials go to the pipeline's own brokers only.
        where = (
            Connections(kafka=secrets.fill(settings.servers))
            if settings.servers
            else Connections.from_environment()
        )
        if not where.kafka:
            raise SettingsError(f'{feed.path}: under [source], set servers = "host:9092"')
        if settings.config:
            where = replace(where, kafka_config=feed.folder / secrets.fill(settings.config))
        self._cluster = Cluster(where)
        self._tombstone_seconds: dict[str, float | None] = {}

    @cached_property
    def _admin(self) -> Admin:
        return Admin(self._cluster)

    @detached
    def read(self, reading: ReadRequest) -> Items:
        topic = self._secrets.fill(self._settings.topic, reading.placeholders)
        with self._secrets.naming(
            f"the topic {self._settings.topic.replace('{scope}', reading.scope)}"
        ):
            try:
                yield from in_blocks(self._rows(topic, reading))
            except StreamsError as error:  # these brokers are the source, not the pipeline
                raise PollFailed(str(error)) from None

    def _rows(
        self, topic: str, reading: ReadRequest
    ) -> Iterator[tuple[int, bytes] | Unreadable | PageEnd]:
        began, memory = time.time(), reading.memory
        cursor, spans = self._plan(topic, reading.cursor)
        _remember_times(memory, cursor, began)
        yield cursor.page_end()  # or the poller would take an `order` value for the cursor
        if spans:
            with Receiver(self._cluster, f"{self._feed.name}.source") as receiver:
                stretches = Stretches(receiver, spans, reading.check)
                floors = dict(memory.topic_times)
                timed = [_timed(stretches.messages(s), s.number, cursor, floors) for s in spans]
                yield from self._merged(topic, timed, cursor, memory)
            reached = {
                topic_partition.number: offset
                for topic_partition, offset in stretches.reached.items()
            }
            if any(cursor.offsets[partition] < offset for partition, offset in reached.items()):
                self._check_tombstones(topic, cursor)
            cursor.offsets |= reached
        cursor.caught_up_at = began
        _remember_times(memory, cursor, began)
        yield cursor.page_end()

    def _merged(
        self,
        topic: str,
        timed: list[Iterator[tuple[int, int, Message]]],
        cursor: _Cursor,
        memory: SourceMemory,
    ) -> Iterator[tuple[int, bytes] | Unreadable | PageEnd]:
        for count, (at, partition, message) in enumerate(heapq.merge(*timed, key=itemgetter(0)), 1):
            offset = message.offset() or 0
            if offset > cursor.offsets[partition]:
                self._check_tombstones(topic, cursor)
            cursor.offsets[partition], cursor.times[partition] = offset + 1, at
            try:
                position = {KAFKA_POSITION: f"{at}.{offset:019}"}
                yield offset, encode_exact(self._fields(message) | position)
            except BadRow as error:
                raw = message.value() or message.key() or b""
                yield Unreadable(raw, f"partition {partition}: {error}", offset)
            if count % (5 * PAGE_ROWS) == 0:
                _remember_times(memory, cursor, time.time())
                yield cursor.page_end()

    def _check_tombstones(self, topic: str, cursor: _Cursor) -> None:
        """At a gap in the offsets, fail if compaction may have removed a delete that is unread."""
        if cursor.caught_up_at is None:
            return
        if topic not in self._tombstone_seconds:
            self._tombstone_seconds[topic] = self._admin.tombstone_seconds(topic)
        kept = self._tombstone_seconds[topic]
        if kept is not None and time.time() - cursor.caught_up_at > kept:
            del self._tombstone_seconds[topic]  # it may be raised before the next poll
            raise PollFailed(
                f"it was not read for longer than its delete.retention.ms ({kept:,.0f} s), and "
                "compaction may have removed deletes since: begin a new epoch to read it afresh, "
                "or poll once with --rewind to go on without them"
            )

    def _plan(self, topic: str, stored: str | None) -> tuple[_Cursor, dict[KafkaPartition, range]]:
        """Return the cursor, and the offsets that are new in each partition."""
        described = self._admin.topic(topic)
        if described is None:
            raise PollFailed("there is no such topic")
        cursor = _Cursor(described.id)
        with suppress(msgspec.DecodeError):  # another source's, if the feed file has changed
            known = msgspec.json.decode(stored or "", type=_Cursor)
            if may_be_same(known.topic_id, described.id):
                cursor = _Cursor(described.id, known.offsets, known.times, known.caught_up_at)
        firsts, ends = (
            self._admin.offsets(topic, range(described.partitions), at) for at in (FIRST, END)
        )
        for partition, first in firsts.items():
            offset = cursor.offsets.setdefault(partition, first)
            if not first <= offset <= ends[partition]:
                raise PollFailed(
                    f"partition {partition} holds offsets {first} to {ends[partition]}, and "
                    f"{offset} is next, so messages were lost: to go on from the oldest, poll "
                    "once with --rewind"
                )
        spans = {
            KafkaPartition(topic, number): range(cursor.offsets[number], end)
            for number, end in ends.items()
        }
        return cursor, {topic_partition: span for topic_partition, span in spans.items() if span}

    def _fields(self, message: Message) -> dict[str, Any]:
        value = message.value()
        if value is None or value == b"null":
            return self._key_fields(message.key()) | {KAFKA_DELETED: True}
        try:
            has_breaks = b"\n" in value or b"\r" in value
            return fields_of(msgspec.json.format(value, indent=-1) if has_breaks else value)
        except NOT_JSON as error:
            raise BadRow(f"the value is no JSON object: {error}") from None

    def _key_fields(self, key: bytes | None) -> dict[str, Any]:
        """Return the row that a tombstone's key names: a JSON object or list, or one value."""
        names = self._feed.key
        try:
            text = (key or b"").decode()
        except UnicodeDecodeError:
            text = ""
        value: Any = text
        if text.lstrip().startswith(("{", "[", '"')):
            with suppress(*NOT_JSON):
                value = decode_exact(text)
        if isinstance(value, dict):
            return value
        parts = value if isinstance(value, list) else [value]
        if len(parts) != len(names) or not (text.strip() and text.replace("\n", "").isprintable()):
            raise BadRow(
                f"a null value is a delete, but its message's key does not give {', '.join(names)} "
                "as text or JSON"
            )
        return dict(zip(names, parts, strict=True))


def _remember_times(memory: SourceMemory, cursor: _Cursor, now: float) -> None:
    """Keep the times that were given out, since a cursor does not outlast a rewind or its topic.

    A message from the future lends its time to all that follow, and may be gone by then.
    """
    if not may_be_same(memory.topic_id or cursor.topic_id, cursor.topic_id):
        latest = max((at for _, at in memory.topic_times.values()), default=0)
        partitions = cursor.offsets if latest > now * 1000 else ()
        memory.topic_times = dict.fromkeys(partitions, (0, latest + 1))
    memory.topic_id = cursor.topic_id
    for partition, at in cursor.times.items():
        offset, floor = memory.topic_times.get(partition, (0, 0))
        if cursor.offsets[partition] > offset:
            memory.topic_times[partition] = cursor.offsets[partition], max(at, floor)


def _timed(
    messages: Iterator[Message], partition: int, cursor: _Cursor, floors: dict[int, tuple[int, int]]
) -> Iterator[tuple[int, int, Message]]:
    """Give each message a time that never goes back, whatever its producer's clock says."""
    at, (floor_offset, floor) = cursor.times.get(partition, 0), floors.get(partition, (0, 0))
    for message in messages:
        at = max(at, message.timestamp()[1], floor * ((message.offset() or 0) >= floor_offset))
        yield at, partition, message


class Stretches:
    """Gives each partition's messages from a start to an end. One that runs ahead is paused."""

    def __init__(
        self, receiver: Receiver, spans: dict[KafkaPartition, range], check: Callable[[], None]
    ) -> None:
        self.reached = {partition: span.start for partition, span in spans.items()}
        """The offset up to which each partition was fetched, transaction markers included."""
        self._receiver = receiver
        self._check = check
        self._ends = {partition: span.stop for partition, span in spans.items()}
        self._batches: dict[KafkaPartition, deque[list[Message]]] = {
            partition: deque() for partition in spans
        }
        self._bytes = dict.fromkeys(spans, 0)
        self._assigned = set(spans)
        receiver.assign(self.reached)

    def messages(self, partition: KafkaPartition) -> Iterator[Message]:
        batches = self._batches[partition]
        while batches or partition in self._ends:
            stall = Deadline.after(STALL_SECONDS)
            while not batches and partition in self._ends:
                if stall.expired:
                    raise stalled(partition.topic)
                if partition not in self._assigned:
                    self._receiver.assign({partition: self.reached[partition]})
                    self._assigned.add(partition)
                self._fetch()
            if batches:
                batch = batches.popleft()
                self._bytes[partition] -= _size(batch)
                yield from batch

    def _fetch(self) -> None:
        self._check()
        fetched = self._receiver.fetch()
        for partition in list(self._assigned):
            end, messages = self._ends[partition], fetched.get(partition, [])
            if messages:
                self.reached[partition] = min((messages[-1].offset() or 0) + 1, end)
                self._batches[partition].append(
                    [one for one in messages if (one.offset() or 0) < end]
                )
                self._bytes[partition] += _size(self._batches[partition][-1])
            # An open transaction puts the end that we may read to before the partition's own.
            if (met := self._receiver.end_met(partition)) is not None:
                self.reached[partition] = min(max(met, self.reached[partition]), end)
            if met is not None or self.reached[partition] == end:
                del self._ends[partition]
            is_ahead = self._bytes[partition] > BUFFERED_BYTES_MAX / len(self._bytes)
            if partition not in self._ends or is_ahead:
                self._receiver.unassign(partition)
                self._assigned.remove(partition)


def _size(messages: list[Message]) -> int:
    return sum(map(len, messages)) + _MESSAGE_OVERHEAD_BYTES * len(messages)
