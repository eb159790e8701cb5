"""The snapshots topic's messages.

Most are plain rows, and most of those are unchanged. So a plain row's Avro record is built and
read by its fixed offsets, for a whole run of rows at once.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec
from confluent_kafka import Message, murmur2

from streams.clients.kafka.avro import HEADER_BYTES, NotOurs, Schema, Versioned, length_prefix
from streams.core.guard.window import window_of
from streams.core.protocol.messages import (
    Approved,
    Begin,
    End,
    Input,
    Marker,
    Rows,
    Stamp,
    Undecodable,
)
from streams.core.protocol.records import PartitionId
from streams.core.rows.instants import time_text
from streams.core.rows.keys import KEYLESS
from streams.core.rows.policy import compiled_policy

BEGIN = Versioned("begin")
END = Versioned("end")
APPROVED = Schema("approved")
_APPROVED_BYTES = 256 << 10
ROW = Schema("row")
STAMPED_ROW = Schema("stamped_row")
_DIGEST_AT = HEADER_BYTES + 16
_CONTENT_AT = _DIGEST_AT + 40
_lead_of = itemgetter(slice(_DIGEST_AT))
_digest_of = itemgetter(slice(_DIGEST_AT, _CONTENT_AT))
_prefix = lru_cache(maxsize=8192)(length_prefix)


def partition_of(key: bytes, partitions: int) -> int:
    """As Java's default partitioner has it."""
    return murmur2(key, partitions)


def encode_marker(marker: Begin | End) -> bytes:
    schema = BEGIN if isinstance(marker, Begin) else END
    return schema.encode(msgspec.to_builtins(marker, builtin_types=[bytes]))


def encode_approved(poll_id: str, keys: list[bytes]) -> Iterator[bytes]:
    """One partition's approved keys, in messages that any topic takes."""
    count = _APPROVED_BYTES // max(map(len, keys))
    for start in range(0, len(keys), count):
        yield APPROVED.encode({"poll_id": poll_id, "keys": keys[start : start + count]})


def encode_rows(rows: Rows) -> list[bytes]:
    lead = ROW.header + bytes.fromhex(rows.poll_id)
    join = b"".join
    contents: Any = rows.contents
    values = [
        join((lead, digest, _prefix(len(content)), content))
        for digest, content in zip(rows.digests, contents, strict=True)
    ]
    for index, stamp in rows.stamps.items():
        fields = {"poll_id": rows.poll_id, "digest": rows.digests[index]}
        values[index] = STAMPED_ROW.encode(
            fields | {"content": contents[index]} | msgspec.to_builtins(stamp)
        )
    return values


class _PlainContents:
    """Cuts a row out of its message only when it is needed."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._values = values

    def __getitem__(self, index: int) -> bytes:
        value, at = self._values[index], _CONTENT_AT
        while value[at : at + 1] > b"\x7f":
            at += 1
        return value[at + 1 :]


def decode_snapshots(place: PartitionId, messages: list[Message]) -> Iterator[Input]:
    values: list[Any] = list(map(Message.value, messages))
    keys: list[Any] = list(map(Message.key, messages))
    offsets: list[Any] = list(map(Message.offset, messages))
    if not all(values) or not all(keys):
        values, keys = [value or b"" for value in values], [key or KEYLESS for key in keys]
    start = 0
    for lead, run in groupby(map(_lead_of, values)):
        span = slice(start, start := start + len(list(run)))
        if lead.startswith(ROW.header) and len(lead) == _DIGEST_AT:
            digests = list(map(_digest_of, values[span]))
            contents = _PlainContents(values[span])
            yield Rows(lead[HEADER_BYTES:].hex(), keys[span], digests, contents, {}, offsets[span])
        else:
            yield from _decode_others(place, messages[span])


def _decode_others(place: PartitionId, messages: list[Message]) -> Iterator[Input]:
    """Markers, and runs of stamped rows."""
    run: Any = None
    for message in messages:
        item = _decode_one(place, message)
        if run and isinstance(item, Rows) and item.poll_id == run.poll_id:
            run.stamps[len(run.keys)] = item.stamps[0]
            run.keys += item.keys
            run.digests += item.digests
            run.contents += item.contents
            run.offsets += item.offsets
            continue
        if run:
            yield run
        run = item if isinstance(item, Rows) else None
        if not run:
            yield item
    if run:
        yield run


def _is_sound(place: PartitionId, begin: Begin) -> bool:
    """Whether the deltas and the report of this poll could be made, sent and stored."""
    try:
        compiled_policy(begin.policy)
        window_of(begin)
        datetime.fromisoformat(begin.backfilled_at or begin.polled_at)
        polled_at = time_text(datetime.fromisoformat(begin.polled_at).astimezone(UTC))
    except (msgspec.DecodeError, ValueError, OverflowError):
        return False
    return (
        (begin.feed, begin.epoch, begin.polled_at) == (place.feed, place.epoch, polled_at)
        and 0 < len(begin.key_fields) == len(set(begin.key_fields))
        and "\0" not in begin.scope + begin.poll_id
    )


def _decode_one(place: PartitionId, message: Any) -> Input:
    value, offset = message.value() or b"", message.offset()
    try:
        if value.startswith(END.headers):
            return Marker(msgspec.convert(END.decode(value), End), offset, message.timestamp()[1])
        if value.startswith(BEGIN.headers):
            begin = msgspec.convert(BEGIN.decode(value), Begin)
            if not _is_sound(place, begin):
                raise NotOurs
            return Marker(begin, offset, message.timestamp()[1])
        if value.startswith(APPROVED.header):
            return Approved(**APPROVED.decode(value), offset=offset)
        fields = STAMPED_ROW.decode(value)
    except (NotOurs, msgspec.ValidationError):
        return Undecodable(value, offset)
    key, stamp = message.key() or KEYLESS, msgspec.convert(fields, Stamp)
    return Rows(
        fields["poll_id"], [key], [fields["digest"]], [fields["content"]], {0: stamp}, [offset]
    )
