"""The differ's records as Kafka messages.

The message is built as one string with a character for each byte, and encoded as Latin-1. The tests
hold it against fastavro, which writes every other delta and reads them all.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from streams.clients.kafka.avro import NotOurs, Schema, Versioned, length_prefix
from streams.core.protocol.messages import Document, Undecodable
from streams.core.protocol.records import DeltaRecord, PartitionId, Quarantined, Report
from streams.core.rows.instants import time_text

_OPS = {"new": "\0", "changed": "\2", "deleted": "\4"}
_SMALL = 1 << 13
"""Below this a number takes two bytes at most."""
DELTA = Schema("delta")
REPORT = Versioned("report")
QUARANTINE = Schema("quarantine")
_TIME_ZERO = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

Record = TypeVar("Record", DeltaRecord, Report, Quarantined)


class _Longs(dict[int, str]):
    """Avro's spelling of each number that is not negative. It remembers the small ones."""

    def __missing__(self, number: int) -> str:
        if number < _SMALL:
            self[number] = length_prefix(number).decode("latin-1")
            return self[number]
        return (
            f"{chr(number << 1 & 0x7F | 0x80)}{chr(number >> 6 & 0x7F | 0x80)}{_rest(number >> 13)}"
        )


@lru_cache(maxsize=256)
def _rest(number: int) -> str:
    return chr(number) if number < 0x80 else chr(number & 0x7F | 0x80) + _rest(number >> 7)


_LONGS = _Longs()


def _text(text: str) -> str:
    if not text.isascii():
        text = text.encode().decode("latin-1")
    return _LONGS[len(text)] + text


_common_text = lru_cache(maxsize=4096)(_text)


@lru_cache(maxsize=256)
def _lead(header: bytes, feed: str, epoch: int, scope: str, key_fields: int) -> str:
    return (
        f"{header.decode('latin-1')}{_text(feed)}{_LONGS[epoch]}{_text(scope)}{_LONGS[key_fields]}"
    )


@lru_cache(maxsize=256)
def _poll(policy_id: str, poll_id: str, micros: int) -> str:
    return f"{_text(policy_id)}{_text(poll_id)}{_LONGS[micros]}"


def encode(header: bytes, delta: DeltaRecord, micros: int) -> bytes | None:
    """Returns None for a delta that is left to fastavro."""
    numbers = delta.epoch | delta.version | delta.partition | delta.seq | delta.source_offset
    if delta.order is not None or delta.document or not delta.key or (numbers | micros) < 0:
        return None
    longs, null, some = _LONGS, "\0", "\2"
    key = "".join(map(_common_text, sum(delta.key.items(), ())))
    before, after, names = delta.before, delta.after, delta.changed_fields
    fingerprint, previous = delta.fingerprint, delta.previous_fingerprint
    fields = longs[len(names)] + "".join(map(_common_text, names)) if names else ""
    return (
        f"{_lead(header, delta.feed, delta.epoch, delta.scope, len(delta.key))}{key}\0"
        f"{_OPS[delta.op]}{longs[delta.version]}{longs[delta.partition]}{longs[delta.seq]}"
        f"{_text(delta.id)}"
        f"{null if before is None else some + _text(before)}"
        f"{null if after is None else some + _text(after)}{fields}\0"
        f"{null if fingerprint is None else some + _text(fingerprint)}"
        f"{null if previous is None else some + _text(previous)}"
        f"{_poll(delta.policy_id, delta.poll_id, micros)}{longs[delta.source_offset]}\0\0"
    ).encode("latin-1")


@lru_cache(maxsize=256)
def _micros(time: str) -> int:
    return (datetime.fromisoformat(time) - _TIME_ZERO) // _MICROSECOND


@lru_cache(maxsize=256)
def _time(micros: int) -> str:
    return time_text(_TIME_ZERO + micros * _MICROSECOND)


def delta_fields(delta: DeltaRecord) -> dict[str, Any]:
    """A delta as a record of schemas/delta.avsc."""
    fields = msgspec.structs.asdict(delta)
    fields["polled_at"] = _micros(delta.polled_at)
    if delta.document:
        fields["document"] = msgspec.structs.asdict(delta.document)
    return fields


def encode_delta(delta: DeltaRecord) -> bytes:
    quick = encode(DELTA.header, delta, _micros(delta.polled_at))
    return quick or DELTA.encode(delta_fields(delta))


def decode_delta(message: bytes) -> DeltaRecord:
    fields = DELTA.decode(message)
    if fields["document"]:
        fields["document"] = Document(**fields["document"])
    delta = DeltaRecord(**fields)
    try:
        delta.polled_at = _time(delta.polled_at)
    except OverflowError:
        raise NotOurs from None
    return delta


def encode_record(record: Report | Quarantined) -> bytes:
    schema = REPORT if isinstance(record, Report) else QUARANTINE
    return schema.encode(msgspec.to_builtins(record, builtin_types=[bytes]))


def _decode(kind: type[Record], message: bytes) -> Record:
    if kind is DeltaRecord:
        delta = decode_delta(message)
        if delta.id != delta.expected_id():
            raise NotOurs
        return delta  # type: ignore[return-value]
    return msgspec.convert((REPORT if kind is Report else QUARANTINE).decode(message), kind)


def decode_all(
    kind: type[Record], place: PartitionId, messages: Iterable[Any]
) -> tuple[list[Record], list[Undecodable]]:
    """The records in some messages, and the messages that hold no sound record of `place`."""
    records, strays = [], []
    ours = place.columns
    for message in messages:
        value = message.value() or b""
        try:
            record = _decode(kind, value)
            if (record.feed, record.epoch, record.partition) != ours:
                raise NotOurs
            records.append(record)
        except NotOurs:
            strays.append(Undecodable(value, message.offset()))
    return records, strays
