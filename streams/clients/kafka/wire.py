"""The differ's records as Kafka messages.

Deltas are written and read by hand, a column at a time, which is several times as fast as fastavro.
The tests hold both directions against fastavro, which also reads whatever is unusual.
"""

import re
from binascii import hexlify, unhexlify
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from itertools import chain, filterfalse, groupby
from operator import itemgetter, sub
from typing import Any, NamedTuple, TypeVar

import msgspec

from streams.clients.kafka.avro import NotOurs, Schema, Versions, length_prefix
from streams.core.protocol.delta_batch import (
    DeltaBatch,
    Origin,
    Piece,
    batches_of,
    escaped,
    joined,
    optional,
    spelled,
)
from streams.core.protocol.messages import Document, Undecodable
from streams.core.protocol.records import DeltaRecord, Op, PartitionId, Quarantined, Report
from streams.core.rows.instants import time_text

DELTA = Schema("delta")
REPORT = Versions("report", "report_v2")
QUARANTINE = Versions("quarantine", "quarantine_v2")
_FIELDS = Schema("delta", only=["changed_fields"])
_ENDING = Schema(
    "delta", only=["policy_id", "poll_id", "polled_at", "source_offset", "order", "document"]
)
_TIME_ZERO = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NULL, _PRESENT, _END = b"\0", b"\2", b"\0"
_HASH_LENGTH = length_prefix(64)
_HASH = re.compile("[0-9a-f]{64}")
_OPS: dict[Op, bytes] = {"new": b"\0", "changed": b"\2", "deleted": b"\4"}
_OP_NAMES = {code: op for op, code in _OPS.items()}
_LOW_BITS = 13
"""As many bits of a number as its first two bytes hold."""
_MESSAGES_AT_ONCE = 500
"""One pass keeps the GIL throughout, which a thread that feeds the ledger must wait for."""
_long = lru_cache(maxsize=1 << 14)(length_prefix)
_encode = msgspec.json.Encoder().encode

Record = TypeVar("Record", DeltaRecord, Report, Quarantined)


def encode_record(record: Report | Quarantined) -> bytes:
    schema = REPORT if isinstance(record, Report) else QUARANTINE
    return schema.encode(msgspec.to_builtins(record, builtin_types=[bytes]))


def decode_all(
    kind: type[Record], partition: PartitionId, messages: Sequence[Any]
) -> tuple[list[Record], list[Undecodable]]:
    """The records in some messages, and the messages that hold no sound record of `partition`."""
    if kind is DeltaRecord:
        batches, strays = decode_batches(partition, messages)
        deltas: list[Any] = [delta for batch in batches for delta in batch.records()]
        return deltas, strays
    schema = REPORT if kind is Report else QUARANTINE
    return _decode_each(
        lambda value: msgspec.convert(schema.decode(value), kind), partition, messages
    )


def _decode_each(
    decode: Callable[[bytes], Record], partition: PartitionId, messages: Iterable[Any]
) -> tuple[list[Record], list[Undecodable]]:
    records, strays = [], []
    for message in messages:
        value = message.value() or b""
        try:
            record = decode(value)
            if (record.feed, record.epoch, record.partition) != partition.columns:
                raise NotOurs
            records.append(record)
        except NotOurs:
            strays.append(Undecodable(value, message.offset()))
    return records, strays


def delta_fields(delta: DeltaRecord) -> dict[str, Any]:
    """A delta as a record of the schema."""
    fields = msgspec.structs.asdict(delta)
    fields["polled_at"] = _micros(delta.polled_at)
    fields["document"] = msgspec.to_builtins(delta.document)
    return fields


def encode_delta(delta: DeltaRecord) -> bytes:
    return DELTA.encode(delta_fields(delta))


def decode_delta(message: bytes) -> DeltaRecord:
    """Read one message with fastavro. Its id is not checked."""
    fields = DELTA.decode(message)
    fields["polled_at"] = _time(fields["polled_at"])
    fields["document"] = fields["document"] and Document(**fields["document"])
    return DeltaRecord(**fields)


def encode_batch(batch: DeltaBatch) -> list[bytes]:
    """One message for each delta. Its Kafka key is in `batch.keys`."""
    origin = batch.origin
    key: list[Piece] = [_long(len(origin.key_fields))]
    for name, column in zip(origin.key_fields, batch.key_texts, strict=True):
        key += _text(name), *_sized(column)
    documents = [document and _document(document) for document in batch.documents]
    orders = [order if order is None else order.encode() for order in batch.orders]
    messages = joined(
        len(batch),
        _lead(origin.partition) + _text(origin.scope),
        *key,
        _END,
        spelled(batch.ops, _OPS.__getitem__),
        spelled(batch.versions, _long),
        _long(origin.partition.number),
        _growing_longs(batch.seqs),
        _HASH_LENGTH,
        map(hexlify, batch.ids),
        *_optional_text(batch.befores),
        *_optional_text(batch.afters),
        spelled(batch.changed_fields, lambda names: _names(*names)),
        *_optional_hash(batch.fingerprints),
        *_optional_hash(batch.previous_fingerprints),
        _text(origin.policy_id) + _text(origin.poll_id) + _long(_micros(origin.polled_at)),
        spelled(batch.offsets, length_prefix),
        *_optional_text(orders or [None]),
        *optional(documents or [None], lambda present: [_PRESENT, present], _NULL),
    )
    return list(messages)


def decode_batches(
    partition: PartitionId, messages: Sequence[Any]
) -> tuple[list[DeltaBatch], list[Undecodable]]:
    """The deltas in some messages, and the messages that hold no sound delta of `partition`."""
    batches, strays = [], []
    for start in range(0, len(messages), _MESSAGES_AT_ONCE):
        some = messages[start : start + _MESSAGES_AT_ONCE]
        if matched := _matched(partition, [message.value() or b"" for message in some]):
            batches += matched
        else:
            deltas, unsound = _decode_each(_sound_delta, partition, some)
            batches += batches_of(deltas)
            strays += unsound
    return batches, strays


def _sound_delta(message: bytes) -> DeltaRecord:
    delta = decode_delta(message)
    hashes = filter(None, (delta.fingerprint, delta.previous_fingerprint))
    if not (delta.key and delta.id == delta.expected_id() and all(map(_HASH.fullmatch, hashes))):
        raise NotOurs
    return delta


class _Ending(NamedTuple):
    """A message's last fields, which the deltas of one block share."""

    poll: tuple[str, str, str]
    source_offset: int
    order: str | None
    document: Document | None


def _matched(partition: PartitionId, values: list[bytes]) -> list[DeltaBatch] | None:
    """Cut the messages up by a pattern, or return None. An id covers all of a delta's content, so
    it shows any cut in the wrong place, as it shows damage."""
    try:
        names = tuple(DELTA.decode(values[0])["key"])
        matches: list[Any] = list(map(_pattern(partition, names).fullmatch, values))
        if not (names and all(matches)):
            return None
        columns: list[Any] = list(zip(*map(re.Match.groups, matches), strict=True))
        scopes, seqs, endings = columns[0], columns[len(names) + 3], columns[-1]
        columns[-1] = endings = list(map(_ending, endings))
        seqs = _seqs(seqs)
        bases = map(sub, seqs, range(len(seqs)))
        batches, start = [], 0
        for (scope, poll, _), run in groupby(zip(scopes, map(itemgetter(0), endings), bases)):  # noqa: B905
            end = start + len(list(run))
            origin = Origin(partition, scope.decode(), names, *poll)
            batches.append(_batch(origin, seqs[start], [c[start:end] for c in columns[1:]]))
            start = end
    except (NotOurs, ValueError, IndexError):
        return None
    return batches


def _seqs(varints: Sequence[bytes]) -> Sequence[int]:
    """Read the numbers, which mostly follow one another."""
    first = _number(varints[0])
    if tuple(_growing_longs(following := range(first, first + len(varints)))) == varints:
        return following
    return list(map(_number, varints))


def _batch(origin: Origin, first_seq: int, columns: list[Sequence[Any]]) -> DeltaBatch:
    """Make a batch of the pattern's groups after the scope. Raises unless every id is right."""
    *parts, ops, versions, _, ids, befores, afters, names, fingerprints, previous, endings = columns
    key_json = list(map(escaped, parts))
    key: list[Piece] = [piece for column in key_json for piece in (b',"', column, b'"')]
    _, offsets, orders, documents = zip(*endings, strict=True)
    for row in filterfalse(bytes.isascii, filter(None, chain(befores, afters))):
        row.decode()
    batch = DeltaBatch(
        origin=origin,
        first_seq=first_seq,
        keys=list(joined(len(ids), b"[", _encode(origin.scope), *key, b"]")),
        versions=list(map(_number, versions)),
        offsets=offsets,
        befores=befores,
        afters=afters,
        fingerprints=[text and unhexlify(text) for text in fingerprints],
        previous_fingerprints=[text and unhexlify(text) for text in previous],
        changed_fields=list(map(_changed_fields, names)),
        orders=orders,
        documents=documents,
    )
    batch.key_texts, batch.key_json = parts, key_json
    batch.ops = list(map(_OP_NAMES.__getitem__, ops))
    if batch.ids != list(map(unhexlify, ids)):
        raise NotOurs
    return batch


@lru_cache(maxsize=1024)
def _pattern(partition: PartitionId, key_fields: tuple[str, ...]) -> re.Pattern[bytes]:
    """A row is an object in JSON, so it ends with a brace and holds no control character."""
    number = rb"[\x80-\xff]*+[\x00-\x7f]"
    text, digest = number + rb"(.*?)", re.escape(_HASH_LENGTH) + rb"(.{64})"
    row = rb"(?:\x00|\x02" + number + rb"([^\x02]*\}\s*))"
    fingerprint = rb"(?:\x00|\x02" + digest + rb")"
    parts = [
        re.escape(_lead(partition)) + text,
        re.escape(_long(len(key_fields))),
        *(re.escape(_text(name)) + text for name in key_fields),
        rb"\x00([\x00\x02\x04])(" + number + rb")",
        re.escape(_long(partition.number)) + rb"(" + number + rb")",
        digest + row + row + rb"([^\x00]*\x00)" + fingerprint + fingerprint + rb"(.*)",
    ]
    return re.compile(b"".join(parts), re.DOTALL)


@lru_cache(maxsize=256)
def _ending(rest: bytes) -> _Ending:
    fields = _ENDING.decode(rest)
    poll = fields["policy_id"], fields["poll_id"], _time(fields["polled_at"])
    document = fields["document"] and Document(**fields["document"])
    return _Ending(poll, fields["source_offset"], fields["order"], document)


@lru_cache(maxsize=4096)
def _changed_fields(array: bytes) -> tuple[str, ...]:
    return tuple(_FIELDS.decode(array)["changed_fields"])


@lru_cache(maxsize=1 << 15)
def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(varint)) >> 1


def _lead(partition: PartitionId) -> bytes:
    return DELTA.header + _text(partition.feed) + _long(partition.epoch)


def _text(text: str) -> bytes:
    return _long(len(encoded := text.encode())) + encoded


def _sized(texts: Sequence[bytes]) -> list[Piece]:
    return [spelled(list(map(len, texts)), _long), texts]


def _optional_text(column: Sequence[bytes | None]) -> list[Piece]:
    return optional(column, lambda present: [_PRESENT, *_sized(present)], _NULL)


def _optional_hash(column: Sequence[bytes | None]) -> list[Piece]:
    lead = _PRESENT + _HASH_LENGTH
    return optional(column, lambda present: [lead, map(hexlify, present)], _NULL)


@lru_cache(maxsize=4096)
def _names(*names: str) -> bytes:
    return _FIELDS.encode({"changed_fields": names})


def _document(document: Document) -> bytes:
    where = _text(document.place) + _text(document.idempotency_key)
    return _text(document.payload_sha256) + length_prefix(document.size) + where


def _growing_longs(numbers: range) -> list[bytes]:
    """Spell consecutive numbers. All but their first two bytes seldom change."""
    span, longs = 1 << _LOW_BITS, list[bytes]()
    for high in range(numbers.start // span, numbers[-1] // span + 1):
        first, end = max(numbers.start - high * span, 0), min(numbers.stop - high * span, span)
        if high:
            rest = length_prefix(high * span)[2:]
            longs += [low + rest for low in _low_bytes()[first:end]]
        else:
            longs += map(_long, range(first, end))
    return longs


@cache
def _low_bytes() -> list[bytes]:
    return [bytes((low, high)) for high in range(128, 256) for low in range(128, 256, 2)]


@lru_cache(maxsize=256)
def _micros(time: str) -> int:
    return (datetime.fromisoformat(time) - _TIME_ZERO) // _MICROSECOND


@lru_cache(maxsize=256)
def _time(micros: int) -> str:
    try:
        return time_text(_TIME_ZERO + micros * _MICROSECOND)
    except OverflowError:
        raise NotOurs from None
