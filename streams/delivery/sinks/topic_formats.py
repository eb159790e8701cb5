"""The formats in which deltas are republished to a topic, and the making of that topic."""

from collections.abc import Callable

import msgspec

from streams.clients.kafka.topics import KINDS, Admin
from streams.core.errors import SettingsError
from streams.core.protocol.delta_json import delta_object
from streams.core.protocol.records import DeltaRecord
from streams.core.rows.fields import SCOPE_FIELD, with_scope
from streams.delivery.sinks.debezium import Debezium
from streams.feed.file import NAME, Feed
from streams.feed.sink_settings import TopicFormat

Messages = list[tuple[bytes, bytes | None]]
Encoder = Callable[[DeltaRecord], Messages]
"""Gives the keys and values that stand for a delta."""


def check_topic(topic: str) -> None:
    if not NAME.fullmatch(topic):
        raise SettingsError("a topic's name takes up to 200 letters, digits, '.', '_' and '-'")
    if topic.endswith(tuple(f".{kind}" for kind in KINDS)):
        raise SettingsError(f"{topic} is named like a feed's own topic: choose another name")


def encoder(feed: Feed, topic: str, form: TopicFormat, *, with_schema: bool) -> Encoder:
    check_topic(topic)
    if form == "debezium":
        return Debezium(feed, with_schema=with_schema)
    if form == "confluent-avro":
        from streams.clients.kafka.registry import ConfluentAvro

        return ConfluentAvro(topic)
    return _as_row if form == "rows" else _as_json


def ensure_topic(admin: Admin, feed: Feed, topic: str, *, compacted: bool = False) -> int:
    """Create the topic if it is missing. Returns its number of partitions."""
    if found := admin.topic(topic):
        return found.partitions
    partitions = admin.deltas_topic(feed.name).partitions
    # JSON text within a JSON string, and a schema beside it, can take more room than a delta.
    config = {"max.message.bytes": str(5 * feed.limits.row_bytes + (2 << 20))}
    config |= {"cleanup.policy": "compact"} if compacted else {}
    admin.create_topic(topic, partitions, feed.topics.replication, config)
    return partitions


def message_key(delta: DeltaRecord) -> bytes:
    return msgspec.json.encode(({SCOPE_FIELD: delta.scope} if delta.scope else {}) | delta.key)


def _as_json(delta: DeltaRecord) -> Messages:
    return [(message_key(delta), msgspec.json.encode(delta_object(delta)))]


def _as_row(delta: DeltaRecord) -> Messages:
    row = None if delta.after is None or delta.erased else with_scope(delta.scope, delta.after)
    return [(message_key(delta), row)]
