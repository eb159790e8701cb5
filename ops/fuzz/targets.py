"""What must hold for any bytes, and some sound inputs to start from."""

import csv
import io
import json
import math
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Message

from streams.clients.kafka import snapshot_wire, wire
from streams.core.errors import BadRow, PollFailed
from streams.core.protocol.messages import Begin, End, Marker, Rows, Stamp
from streams.core.protocol.records import DeltaRecord, PartitionId, Quarantined, Report
from streams.core.rows.canonical import parse
from streams.feed.file import Feed
from streams.feed.source_settings import FileSource
from streams.sources.formats import content
from streams.sources.formats.blocks import RowBlock, Unreadable
from streams.sources.formats.items import ReadRequest
from streams.sources.formats.registry import RowReader
from streams.stages.differ.dry_run import DryRun
from streams.stages.poller.batcher import RowBatcher

_PLACE = PartitionId("fuzz", 1, 0)
_USUAL_CHUNK_BYTES = content.CHUNK_BYTES
_BETWEEN = b"\n--\n"


def _feed(**settings: Any) -> Feed:
    source = FileSource(path="rows", **settings)
    return Feed(name="fuzz", key=("id",), source=source, path=Path("feed.toml"))


def _read(data: bytes, kind: str, chunk_bytes: int, **settings: Any) -> list[Any] | None:
    """List the lines and rows, with None for an unreadable one. Only `PollFailed` may be raised."""
    feed, found = _feed(**settings), []
    allowance = content.Allowance(ReadRequest("", math.inf), 1 << 20)
    content.CHUNK_BYTES = chunk_bytes
    try:
        for item in RowReader(feed, feed.source).rows(io.BytesIO(data), kind, allowance, {}):
            if isinstance(item, RowBlock):
                found += zip(item.lines, map(_if_sound, item.rows()), strict=True)
            elif isinstance(item, Unreadable):
                found.append((item.line, None))
    except PollFailed:
        return None
    finally:
        content.CHUNK_BYTES = _USUAL_CHUNK_BYTES
    return sorted(found, key=lambda pair: pair[0])


def _if_sound(row: bytes) -> Any:
    assert b"\n" not in row, row
    try:
        parse(row)
    except BadRow:
        return None
    return json.loads(row, parse_float=Decimal)


def _rows(data: bytes, kind: str, **settings: Any) -> list[Any] | None:
    """Read the rows, which must not depend on how the bytes arrive."""
    found = _read(data, kind, _USUAL_CHUNK_BYTES, **settings)
    assert found == _read(data, kind, 7, **settings)
    return found and [row for _, row in found]


def check_json(data: bytes) -> None:
    """The scanner finds the items that the standard library finds."""
    _rows(data, "json", rows_at="a.*.b", carry={"parent": "a.*.id"})
    rows = _rows(data, "json")
    try:
        items = json.loads(data.decode(), parse_float=Decimal)
        msgspec.json.decode(data)
    except (ValueError, ArithmeticError, RecursionError):
        return
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        assert rows is not None
        assert all(row in (item, None) for row, item in zip(rows, items, strict=True))


def check_table(data: bytes) -> None:
    """Any bytes are read or refused, and what the standard library writes is read back."""
    _rows(data, "csv")
    _rows(data, "tsv", quote=False, skip_lines="^#")
    cells = data.decode("utf-8", "ignore").replace("\r", "").replace("\0", "").split("|")
    rows = [{"id": f"{n}", "a": a, "b": b} for n, (a, b) in enumerate(pairwise(cells))]
    # No later line may outrank the header as such.
    rows = [row for row in rows if "id" not in (row["a"] + row["b"]).lower()]
    writer = csv.DictWriter(text := io.StringIO(), ["id", "a", "b"])
    writer.writeheader()
    writer.writerows(rows)
    assert _rows(text.getvalue().encode(), "csv", quote=True) == rows


def check_xml(data: bytes) -> None:
    _read(data, "xml", 7, rows_at="l.h.r", lists=("t",), carry={"parent": "l.h.@id"})
    _read(data, "xml", _USUAL_CHUNK_BYTES)


def check_wire(data: bytes) -> None:
    """Each message is decoded or set aside, and a decoded delta survives a round trip."""
    messages = [
        Message("topic", 0, offset, b'["","1"]', value, timestamp=(TIMESTAMP_LOG_APPEND_TIME, 0))
        for offset, value in enumerate(data.split(_BETWEEN))
    ]
    offsets = set()
    for item in snapshot_wire.decode_snapshots(_PLACE, messages):
        offsets.add(item.offset)
        if isinstance(item, Rows):
            assert all(isinstance(item.contents[at], bytes) for at in range(len(item.keys)))
        elif isinstance(item, Marker):
            snapshot_wire.encode_marker(item.message)
    assert offsets == set(range(len(messages)))
    for kind in (Report, Quarantined, DeltaRecord):
        records, strays = wire.decode_all(kind, _PLACE, messages)
        assert len(records) + len(strays) == len(messages)
    assert all(wire.decode_delta(wire.encode_delta(delta)) == delta for delta in records)


def _wire_seeds() -> list[bytes]:
    """Give the messages of one poll, and those that the differ makes of them."""
    begin = Begin(
        feed="fuzz",
        epoch=1,
        key_fields=["id"],
        poll_id="0" * 32,
        scope="",
        polled_at="2026-01-02T03:04:05.000006Z",
        time_allowed_ms=60_000,
        policy='{"ignore":["at"]}',
        row_bytes=1000,
    )
    batcher = RowBatcher(_feed(), ReadRequest("", math.inf), begin.poll_id)
    [(rows, _)] = batcher.from_storage([b'{"id":1}', b'{"id":2}', b"{"])
    rows.stamps[1] = Stamp(order="5")
    seeds = [*map(snapshot_wire.encode_marker, [begin, End(poll_id=begin.poll_id, rows=3)])]
    seeds += snapshot_wire.encode_rows(rows, cursor=False)
    seeds.append(_BETWEEN.join(seeds))
    steps: list[Any] = []
    with DryRun([], steps.append).open(begin) as poll:
        poll.send(rows)
        poll.end("finished", True, None)
    for step in steps:
        seeds += map(wire.encode_delta, step.deltas)
        seeds += map(wire.encode_record, filter(None, [*step.quarantine, step.report]))
    return seeds


TARGETS = {
    "json": (
        check_json,
        [
            b'[{"id":1,"v":"a\\"]"},\n {"id":2,"v":[{"id":1.5e3}]},{"id":3}]',
            b'{"n":[{}],"a":[{"b":[{"id":1},{"id":2}],"id":"x"},{"id":null,"b":[]}]}',
        ],
    ),
    "table": (
        check_table,
        [
            b'Title\r\nid,v,v\r\n1,"a ""b""\nc",d|e\n2,\n\n3,x,y\nTotal,,5\n```',
            b'id\tv\n1\t"a\n2\tb"\n# c\n3\t\xc3\xa9',
            b'id, v\n1, "a, b"\n',
        ],
    ),
    "xml": (
        check_xml,
        [
            b'<?xml version="1.0"?><l><h id="1"><r a="1">'
            b'<t>x &amp; y</t><p c="E">5<b/></p></r></h></l>',
            b"<rss><channel><item><guid a='b'><![CDATA[1]]></guid></item></channel></rss>",
        ],
    ),
    "wire": (check_wire, _wire_seeds()),
}
