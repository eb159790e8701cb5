"""The `kafka` sink: deltas or current rows on a topic, each once, in Kafka transactions.

Debezium's is among its formats.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import datetime
from decimal import Decimal
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from streams.clients.kafka.consumer import CommittedOffset, KafkaPartition, Receiver
from streams.clients.kafka.producer import KafkaProducer
from streams.clients.kafka.snapshot_wire import partition_of
from streams.clients.kafka.topics import FIRST, KINDS, Admin
from streams.core.errors import SettingsError
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord, delta_object, identity
from streams.core.rows.canonical import (
    SCOPE_FIELD,
    decode_exact,
    encode_exact,
    fields_of,
    with_scope,
)
from streams.delivery.sinks.sink import Refused, Sink, SinkContext, require_every_row
from streams.feed.file import NAME, Feed
from streams.feed.sink_settings import KafkaSettings, TopicFormat
from streams.stages.poller.validator import declared_fields
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, lineage
from streams.store.ledger.epochs import Epoch
from streams.store.tables.sink_states import first_of_lineage

NOTE_BYTES_MAX = 4096
"""What a broker keeps of an offset's note, by default."""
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


class _Note(SinkPosition, frozen=True, kw_only=True):
    """A position as the topic keeps it."""

    only_last: bool = False
    """If so, `seqs` has only the `last` delta's: the ledger is never more than a batch behind."""
    topic: str | None = None
    """For a topic of rows, what `_fingerprint` was when the rows were loaded."""
    swept: bool = True
    """Whether the keys that only earlier epochs had were given their tombstones."""

    def position(self, noted: SinkPosition) -> SinkPosition | None:
        """Return the true position, given the ledger's; None if this is of another epoch."""
        seqs = self.seqs
        if self.only_last:
            stepped = self.last[0] if self.last else None
            seqs = tuple(seqs[0] if n == stepped else seq for n, seq in enumerate(noted.seqs))
        ours = {"epoch": self.epoch, "began_at": self.began_at, "moves": self.moves}
        return noted.corrected_by(replace(noted, **ours, seqs=seqs, last=self.last))


class KafkaSink(Sink):
    """Each transaction holds some messages, and the position as the note of a committed offset.

    That offset is on the target topic, so a topic that is deleted takes the position with it.
    """

    _producer: KafkaProducer
    _receiver: Receiver
    _partitions: int
    _ledger: Database
    _epoch: Epoch

    def __init__(self, settings: KafkaSettings, context: SinkContext) -> None:
        self._keeps_rows = settings.keeps_rows
        self.needs_every_delta = not self._keeps_rows
        self._context = context
        self._admin = context.mode.admin
        self._first_partition = KafkaPartition(settings.topic, 0)
        self._group = f"{context.feed.name}.{settings.name}.sink"
        self._encode = encoder(
            context.feed, settings.topic, settings.format, with_schema=settings.with_schema
        )
        self._clients = ExitStack()
        self._loaded_into: str | None = None
        self._swept = True

    def open(self, ledger: Database, epoch: Epoch, noted: SinkPosition) -> SinkPosition:
        admin, topic, group = self._admin, self._first_partition.topic, self._group
        self._ledger, self._epoch = ledger, epoch
        self._partitions = ensure_topic(
            admin, self._context.feed, topic, compacted=self._keeps_rows
        )
        # First, since it settles the transaction that an earlier run may have left open.
        self._producer = self._clients.enter_context(closing(KafkaProducer(admin.cluster, group)))
        self._receiver = self._clients.enter_context(Receiver(admin.cluster, group))
        (committed,) = self._receiver.committed([self._first_partition]).values()
        note = msgspec.json.decode(committed.note, type=_Note) if committed else None
        position = (note and note.position(noted)) or noted
        if not self._keeps_rows:
            return position
        start = lineage.of(ledger, epoch)[0].number
        self._loaded_into = self._fingerprint()
        self._swept = start == 1 or bool(note and note.epoch >= start and note.swept)
        if note and note.topic in (None, self._loaded_into):
            return position
        return first_of_lineage(ledger, epoch, noted.moves)

    def deliver(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        self._commit([pair for delta in deltas for pair in self._encode(delta)], position)

    def caught_up(self, position: SinkPosition) -> None:
        """Once a new epoch's rows are all there, delete the keys that only earlier ones had."""
        ledger, epoch = self._ledger, self._epoch
        if self._swept or not require_every_row(self._context, ledger, epoch, position):
            return
        current = lineage.last_deltas(ledger, epoch, position.seqs, deleted=True)
        known = {message_key(delta) for delta in current}
        for earlier in epochs.listed(ledger, epoch.feed)[: lineage.of(ledger, epoch)[0].number - 1]:
            rows = lineage.last_deltas(ledger, earlier, entries.head_seqs(ledger, earlier))
            stale = (key for key in map(message_key, rows) if key not in known)
            while keys := list(islice(stale, self.batch_deltas)):
                self._commit([(key, None) for key in keys], position)
        self._swept = True
        self._commit([], position)

    def looks_whole(self) -> bool:
        return not self._keeps_rows or self._fingerprint() == self._loaded_into

    def close(self) -> None:
        self._clients.close()

    def _fingerprint(self) -> str:
        """Return what changes when the topic is made anew, or loses its oldest messages."""
        topic = self._admin.topic(self._first_partition.topic)
        if topic is None:
            return ""
        firsts = self._admin.offsets(self._first_partition.topic, range(topic.partitions), FIRST)
        return identity(topic.id, sorted(firsts.items()))[:16]

    def _commit(self, messages: Messages, position: SinkPosition) -> None:
        fields = msgspec.structs.asdict(replace(position, replay_to=None))
        note = _Note(**fields, topic=self._loaded_into, swept=self._swept)
        if len(note.text) > NOTE_BYTES_MAX:
            seqs = (position.seqs[position.last[0]],) if position.last else ()
            note = replace(note, seqs=seqs, only_last=True)
        with self._producer.atomically():
            outgoing = ((partition_of(k, self._partitions), k, v) for k, v in messages)
            self._producer.send(self._first_partition.topic, outgoing)
            self._receiver.commit_in(
                self._producer, self._first_partition, CommittedOffset(0, note.text)
            )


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
