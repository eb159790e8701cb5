"""The differ's records as Kafka messages."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from streams.clients.kafka import delta_encoder
from streams.clients.kafka.avro import NotOurs, Schema, Versioned
from streams.core.protocol.messages import Document, Undecodable
from streams.core.protocol.records import DeltaRecord, PartitionId, Quarantined, Report
from streams.core.rows.instants import time_text

DELTA = Schema("delta")
REPORT = Versioned("report")
QUARANTINE = Schema("quarantine")
_TIME_ZERO = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

Record = TypeVar("Record", DeltaRecord, Report, Quarantined)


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
    quick = delta_encoder.encode(DELTA.header, delta, _micros(delta.polled_at))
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
