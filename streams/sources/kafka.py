"""A source that is a Kafka topic of JSON rows. Offsets are the cursor, and null is a delete."""

import heapq
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import msgspec

from streams.clients.kafka.cluster import Cluster
from streams.clients.kafka.consumer import Message, Receiver, Slot
from streams.clients.kafka.merged import Stretches
from streams.clients.kafka.topics import END, FIRST, Admin, may_be_same
from streams.core.errors import BadRow, PollFailed, SettingsError, StreamsError
from streams.core.rows.canonical import decode_exact, encode_exact
from streams.feed.connections import Connections
from streams.feed.file import Feed
from streams.feed.secrets import Secrets
from streams.feed.source_settings import KAFKA_DELETED, KAFKA_POSITION, KafkaSource
from streams.sources.detached import detached
from streams.sources.formats.blocks import Unreadable, in_blocks
from streams.sources.formats.items import Items, PageEnd, ReadRequest, Source
from streams.sources.formats.values import PAGE_ROWS

_INVALID = (msgspec.DecodeError, UnicodeError, RecursionError, ArithmeticError)
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Cursor(msgspec.Struct):
    topic_id: str
    offsets: dict[int, int] = msgspec.field(default_factory=dict)
    """The next to read, by partition."""
    times: dict[int, int] = msgspec.field(default_factory=dict)
    """The latest timestamp so far, by partition."""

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
        cursor, spans = self._plan(topic, reading.cursor)
        yield cursor.page_end()  # or the poller would take an `order` value for the cursor
        if not spans:
            return
        with Receiver(self._cluster, f"{self._feed.name}.source") as receiver:
            stretches = Stretches(receiver, spans, reading.check)
            timed = [
                _timed(stretches.messages(s), s.partition, cursor.times.get(s.partition, 0))
                for s in spans
            ]
            for count, (time, partition, message) in enumerate(
                heapq.merge(*timed, key=itemgetter(0)), 1
            ):
                offset = message.offset() or 0
                cursor.offsets[partition], cursor.times[partition] = offset + 1, time
                try:
                    yield (
                        offset,
                        encode_exact(
                            self._fields(message) | {KAFKA_POSITION: f"{time}.{offset:019}"}
                        ),
                    )
                except BadRow as error:
                    raw = message.value() or message.key() or b""
                    yield Unreadable(raw, f"partition {partition}: {error}", offset)
                if count % (5 * PAGE_ROWS) == 0:
                    yield cursor.page_end()
        cursor.offsets |= {slot.partition: offset for slot, offset in stretches.reached.items()}
        yield cursor.page_end()

    def _plan(self, topic: str, stored: str | None) -> tuple[_Cursor, dict[Slot, range]]:
        """Return the cursor, and the offsets that are new in each partition."""
        found = self._admin.topic(topic)
        if found is None:
            raise PollFailed("there is no such topic")
        cursor = _Cursor(found.id)
        with suppress(msgspec.DecodeError):  # another source's, if the feed file has changed
            known = msgspec.json.decode(stored or "", type=_Cursor)
            if may_be_same(known.topic_id, found.id):
                cursor = _Cursor(found.id, known.offsets, known.times)
        firsts, ends = (
            self._admin.offsets(topic, range(found.partitions), at) for at in (FIRST, END)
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
            Slot(topic, number): range(cursor.offsets[number], end) for number, end in ends.items()
        }
        return cursor, {slot: span for slot, span in spans.items() if span}

    def _fields(self, message: Message) -> dict[str, Any]:
        value = message.value()
        if value is None or value == b"null":
            return self._key_fields(message.key()) | {KAFKA_DELETED: True}
        try:
            has_breaks = b"\n" in value or b"\r" in value
            return _decode_fields(msgspec.json.format(value, indent=-1) if has_breaks else value)
        except _INVALID as error:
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
            with suppress(*_INVALID):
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


def _timed(
    messages: Iterator[Message], partition: int, time: int
) -> Iterator[tuple[int, int, Message]]:
    """Give each message a time that never goes back, whatever its producer's clock says."""
    for message in messages:
        time = max(time, message.timestamp()[1])
        yield time, partition, message
