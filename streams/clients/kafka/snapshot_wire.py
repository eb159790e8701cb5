"""The snapshots topic's messages: markers, and blocks of rows."""

from collections.abc import Iterator
from datetime import UTC, datetime
from io import BytesIO
from itertools import repeat
from typing import Any
from zlib import crc32

import fastavro
import msgspec
from confluent_kafka import Message, murmur2

from streams.clients.kafka.avro import HEADER_BYTES, NotOurs, Schema, Versions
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
    runs_of_distinct_keys,
)
from streams.core.protocol.records import PartitionId
from streams.core.rows.instants import time_text
from streams.core.rows.keys import KEYLESS
from streams.core.rows.policy import compiled_policy

BEGIN = Versions("begin", "begin_v2", "begin_v3")
END = Versions("end", "end_v2")
APPROVED = Schema("approved")
BLOCK = Schema("block")
ROW = Schema("row")
STAMPED_ROW = Schema("stamped_row")
"""Earlier releases sent each row alone, as one of these two."""
BLOCK_BYTES = 512 << 10
"""Only a block of one row is larger. Every topic takes twice as much."""
_APPROVED_BYTES = 256 << 10
_CRC_BYTES = 4


def partition_of(key: bytes, partitions: int) -> int:
    """Choose a key's partition, as Java's default partitioner does."""
    return murmur2(key, partitions)


def spread(keys: list[bytes], partitions: int) -> list[list[int]]:
    """List, for each partition, the indexes of its keys."""
    indexes: list[list[int]] = [[] for _ in range(partitions)]
    for index, partition in enumerate(map(murmur2, keys, repeat(partitions))):
        indexes[partition].append(index)
    return indexes


def encode_marker(marker: Begin | End) -> bytes:
    schema = BEGIN if isinstance(marker, Begin) else END
    return schema.encode(msgspec.to_builtins(marker, builtin_types=[bytes]))


def encode_approved(poll_id: str, keys: list[bytes]) -> Iterator[bytes]:
    """One partition's approved keys, in messages that any topic takes."""
    count = _APPROVED_BYTES // max(map(len, keys))
    for start in range(0, len(keys), count):
        yield APPROVED.encode({"poll_id": poll_id, "keys": keys[start : start + count]})


def encode_rows(rows: Rows, *, cursor: bool) -> Iterator[bytes]:
    """One partition's rows, in messages that any topic takes.

    A recovery runs a block again after some of its deltas. A cursor poll's block then gives the
    same deltas only if no row of it is compared with a later one, so none has a key twice.
    """
    count = len(rows.contents)
    for run in runs_of_distinct_keys(rows.keys) if cursor else [range(count)]:
        yield from _encode_parts(rows, run)


def _encode_parts(rows: Rows, run: range) -> Iterator[bytes]:
    """One message, or as many of about the same size as the rows need."""
    size = sum(map(len, rows.contents[run.start : run.stop])) + len(run)
    if size <= BLOCK_BYTES or len(run) == 1:
        part = rows if len(run) == len(rows.contents) else rows.only(run)
        message = _encode_block(part)
        if (size := len(message)) <= BLOCK_BYTES or len(run) == 1:
            yield message
            return
    step = -(-len(run) // (size // BLOCK_BYTES + 1))
    for start in range(0, len(run), step):
        yield from _encode_parts(rows, run[start : start + step])


def _encode_block(rows: Rows) -> bytes:
    contents, multiline = rows.contents, {}
    if b"\n" in b"".join(contents):
        multiline = {str(index): row for index, row in enumerate(contents) if b"\n" in row}
        contents = [b"" if b"\n" in row else row for row in contents]
    stamps = [
        {"index": index, "key": rows.keys[index], **msgspec.to_builtins(stamp)}
        for index, stamp in sorted(rows.stamps.items())
    ]
    fields = {
        "count": len(contents),
        "poll_id": rows.poll_id,
        "rows": b"\n".join(contents),
        "multiline": multiline,
        "stamps": stamps,
        "crc32": bytes(_CRC_BYTES),
    }
    body = BLOCK.encode(fields)[:-_CRC_BYTES]
    return body + crc32(body).to_bytes(_CRC_BYTES)


def row_count(value: bytes) -> int:
    """How many rows a message holds. A block is not read beyond that number, nor checked."""
    if not value.startswith(BLOCK.header):
        return int(value.startswith((ROW.header, STAMPED_ROW.header)))
    number = BytesIO(value[HEADER_BYTES : HEADER_BYTES + 4] + b"\0")
    return msgspec.convert(fastavro.schemaless_reader(number, "long", None), int)


def decode_snapshots(partition: PartitionId, messages: list[Message]) -> Iterator[Input]:
    return map(_decode_one, repeat(partition), messages)


def _decode_block(value: bytes, offset: int) -> Rows:
    if crc32(memoryview(value)[:-_CRC_BYTES]).to_bytes(_CRC_BYTES) != value[-_CRC_BYTES:]:
        raise NotOurs
    fields = BLOCK.decode(value)
    contents = fields["rows"].split(b"\n")
    rows = Rows(fields["poll_id"], [KEYLESS] * len(contents), contents, offset=offset)
    indexes = range(len(contents))
    try:
        for index, row in fields["multiline"].items():
            contents[indexes.index(int(index))] = row
        for stamp in fields["stamps"]:
            rows.keys[indexes.index(stamp["index"])] = stamp["key"]
            rows.stamps[stamp["index"]] = msgspec.convert(stamp, Stamp)
    except ValueError:
        raise NotOurs from None
    if len(contents) != fields["count"]:
        raise NotOurs
    return rows


def _decode_lone_row(value: bytes, key: bytes, offset: int) -> Rows:
    """An earlier release's message, as a block of one."""
    if value.startswith(ROW.header):
        fields = ROW.decode(value)
        return Rows(fields["poll_id"].hex(), [KEYLESS], [fields["content"]], offset=offset)
    fields = STAMPED_ROW.decode(value)
    stamps = {0: msgspec.convert(fields, Stamp)}
    return Rows(fields["poll_id"], [key], [fields["content"]], stamps, offset=offset)


def _is_sound(partition: PartitionId, begin: Begin) -> bool:
    """Whether the deltas and the report of this poll could be made, sent and stored."""
    try:
        compiled_policy(begin.policy)
        window_of(begin)
        datetime.fromisoformat(begin.backfilled_at or begin.polled_at)
        polled_at = time_text(datetime.fromisoformat(begin.polled_at).astimezone(UTC))
    except (msgspec.DecodeError, ValueError, OverflowError):
        return False
    return (
        (begin.feed, begin.epoch, begin.polled_at) == (partition.feed, partition.epoch, polled_at)
        and 0 < len(begin.key_fields) == len(set(begin.key_fields))
        and 0 < begin.partitions < 1 << 31
        and "\0" not in begin.scope + begin.poll_id
    )


def _decode_one(partition: PartitionId, message: Any) -> Input:
    value, offset = message.value() or b"", message.offset()
    try:
        if value.startswith(BLOCK.header):
            return _decode_block(value, offset)
        if value.startswith(END.headers):
            return Marker(msgspec.convert(END.decode(value), End), offset, message.timestamp()[1])
        if value.startswith(BEGIN.headers):
            begin = msgspec.convert(BEGIN.decode(value), Begin)
            if not _is_sound(partition, begin):
                raise NotOurs
            return Marker(begin, offset, message.timestamp()[1])
        if value.startswith(APPROVED.header):
            return Approved(**APPROVED.decode(value), offset=offset)
        return _decode_lone_row(value, message.key() or KEYLESS, offset)
    except (NotOurs, msgspec.ValidationError):
        return Undecodable(value, offset)
