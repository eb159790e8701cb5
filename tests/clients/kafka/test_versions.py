"""The second versions of the begin marker and the report."""

import json

import msgspec
import pytest

from streams.clients.kafka.avro import Schema
from streams.clients.kafka.snapshot_wire import BEGIN, END, encode_marker
from streams.clients.kafka.wire import REPORT
from streams.core.protocol.messages import Begin, End, Window
from streams.core.protocol.records import Report

PLAIN = Begin(
    feed="rooms",
    epoch=1,
    key_fields=["night"],
    poll_id="ab" * 16,
    scope="",
    polled_at="2026-03-01T00:00:00.000000Z",
    time_allowed_ms=1000,
    policy="{}",
    row_bytes=1000,
    held=[b"\xff"],
)


def test_a_marker_that_uses_nothing_new_is_written_as_released():
    assert Begin(**Schema("begin").decode(encode_marker(PLAIN))) == PLAIN


@pytest.mark.parametrize(
    "new",
    [
        {"window": Window("night", "2026-03-01T00:00:00+01:00", None)},
        {"backfilled_at": "2026-04-01T00:00:00.000000Z"},
    ],
)
def test_a_new_field_travels_in_the_second_version(new):
    begin = msgspec.structs.replace(PLAIN, **new)
    message = encode_marker(begin)
    assert message.startswith(BEGIN.second.header)
    assert msgspec.convert(BEGIN.decode(message), Begin) == begin


def test_a_new_enum_symbol_travels_in_the_second_version():
    end = End(poll_id="ab" * 16, rows=0, outcome="held_back")
    assert msgspec.convert(END.second.decode(encode_marker(end)), End) == end


@pytest.mark.parametrize(("schemas", "kind"), [(BEGIN, Begin), (END, End), (REPORT, Report)])
def test_the_second_version_has_the_released_fields_and_every_new_one(schemas, kind):
    first, second = (json.loads(one.text)["fields"] for one in (schemas.first, schemas.second))
    assert [field["name"] for field in second[: len(first)]] == [field["name"] for field in first]
    assert {field["name"] for field in second} == set(kind.__struct_fields__)
