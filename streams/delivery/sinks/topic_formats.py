"""The formats in which deltas are republished to a topic, Debezium's among them."""

from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

import msgspec

from streams.clients.kafka.topics import KINDS, Admin
from streams.core.errors import SettingsError
from streams.core.protocol.records import DeltaRecord, delta_object
from streams.core.rows.canonical import (
    SCOPE_FIELD,
    decode_exact,
    encode_exact,
    fields_of,
    with_scope,
)
from streams.delivery.sinks.sink import Refused
from streams.feed.file import NAME, Feed
from streams.feed.sink_settings import TopicFormat
from streams.stages.poller.validator import declared_fields

_OPS = {"new": "c", "changed": "u", "deleted": "d"}
_CONNECT_TYPES = {"string": "string", "integer": "int64", "number": "double", "boolean": "boolean"}
_PYTHON_TYPES: dict[str, list[type]] = {
    "string": [str],
    "double": [int, Decimal],
    "boolean": [bool],
}
_SOURCE_TYPES = {
    **dict.fromkeys(("connector", "name", "scope", "id"), "string"),
    **dict.fromkeys(("ts_ms", "epoch", "partition", "seq", "row_version"), "int64"),
}
Messages = list[tuple[bytes, bytes | None]]
Encoder = Callable[[DeltaRecord], Messages]
"""Gives the keys and values that stand for a delta."""


class Debezium:
    def __init__(self, feed: Feed, *, with_schema: bool) -> None:
        self._types = _declared_types(feed) if with_schema else None
        self._feed = feed.name
        row = _struct(f"{feed.name}.Value", self._types or {}, optional=True)
        envelope = _struct(f"{feed.name}.Envelope", {"op": "string", "ts_ms": "int64"})
        envelope["fields"][:0] = [
            row | {"field": "before"},
            row | {"field": "after"},
            _struct("streams.v1.Source", _SOURCE_TYPES) | {"field": "source"},
        ]
        self._schema = msgspec.Raw(encode_exact(envelope))

    def __call__(self, delta: DeltaRecord) -> list[tuple[bytes, bytes | None]]:
        ts_ms = int(datetime.fromisoformat(delta.polled_at).timestamp() * 1000)
        key: dict[str, Any] = _key_with_scope(delta)
        value: dict[str, Any] = {
            "before": self._row(delta, delta.before),
            "after": self._row(delta, delta.after),
            "source": {
                "connector": "snapshot-streams",
                "name": delta.feed,
                "scope": delta.scope,
                "id": delta.id,
                "ts_ms": ts_ms,
                "epoch": delta.epoch,
                "partition": delta.partition,
                "seq": delta.seq,
                "row_version": delta.version,
            },
            "op": _OPS[delta.op],
            "ts_ms": ts_ms,
        }
        if self._types is not None:
            schema = _struct(f"{self._feed}.Key", dict.fromkeys(key, "string"))
            key = {"schema": schema, "payload": key}
            value = {"schema": self._schema, "payload": value}
        name = encode_exact(key)
        tombstone = [(name, None)] if delta.op == "deleted" else []
        return [(name, encode_exact(value)), *tombstone]

    def _row(self, delta: DeltaRecord, text: str | None) -> Any:
        if text is None:
            return None
        row = with_scope(delta.scope, text)
        if self._types is None:
            return msgspec.Raw(row)
        fields = fields_of(row)
        if delta.erased:  # its key's parts are text, whatever the row had
            fields = {n: raw for n, raw in fields.items() if self._types.get(n) == "string"}
        return {name: _typed(delta, name, fields.get(name), to) for name, to in self._types.items()}


def _typed(delta: DeltaRecord, name: str, raw: msgspec.Raw | None, kind: str) -> Any:
    """Connect would turn a value of another type into 0 or null, without a word."""
    value = None if raw is None else decode_exact(raw)
    if raw is None or value is None:
        return None
    if kind == "json":
        return bytes(raw).decode()
    if type(value) in _PYTHON_TYPES.get(kind, []):
        return value
    whole = kind == "int64" and type(value) in (int, Decimal) and -(2**63) <= value < 2**63
    if whole and value == int(value):
        return int(value)
    raise Refused(
        f"{delta.feed}: in seq {delta.seq} of partition {delta.partition}, {name!r} does not fit "
        f"Connect's {kind}. Take its `type` out of the schema, and it is sent as JSON text"
    )


def _declared_types(feed: Feed) -> dict[str, str]:
    """Read the fields' types from the top-level `properties` of the feed's JSON Schema."""
    if not (fields := declared_fields(feed)):
        raise SettingsError(
            f"{feed.path}: Connect's schema needs the fields' types: set `schema` to a JSON Schema "
            "that lists them under `properties`"
        )
    types = {SCOPE_FIELD: "string"} if feed.scopes else {}
    return types | {name: _CONNECT_TYPES.get(kind, "json") for name, (kind, _) in fields.items()}


def _struct(name: str, types: dict[str, str], optional: bool = False) -> dict[str, Any]:
    fields = [
        {"field": field, "optional": optional}
        | ({"type": "string", "name": "io.debezium.data.Json"} if to == "json" else {"type": to})
        for field, to in types.items()
    ]
    return {"type": "struct", "name": name, "optional": optional, "fields": fields}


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
    if existing := admin.topic(topic):
        return existing.partitions
    partitions = admin.deltas_topic(feed.name).partitions
    # JSON text within a JSON string, and a schema beside it, can take more room than a delta.
    config = {"max.message.bytes": str(5 * feed.limits.row_bytes + (2 << 20))}
    config |= {"cleanup.policy": "compact"} if compacted else {}
    admin.create_topic(topic, partitions, feed.topics.replication, config)
    return partitions


def _key_with_scope(delta: DeltaRecord) -> dict[str, str]:
    return ({SCOPE_FIELD: delta.scope} if delta.scope else {}) | delta.key


def message_key(delta: DeltaRecord) -> bytes:
    return msgspec.json.encode(_key_with_scope(delta))


def _as_json(delta: DeltaRecord) -> Messages:
    return [(message_key(delta), msgspec.json.encode(delta_object(delta)))]


def _as_row(delta: DeltaRecord) -> Messages:
    row = None if delta.after is None or delta.erased else with_scope(delta.scope, delta.after)
    return [(message_key(delta), row)]
