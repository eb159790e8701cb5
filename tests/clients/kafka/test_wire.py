import json
from datetime import UTC, datetime
from io import BytesIO

import avro.io
import avro.schema
import msgspec
import pytest
from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Message
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from stages.differ.partition import PLACE, Output, Partition

from streams.clients.kafka import wire
from streams.clients.kafka.avro import HEADER_BYTES
from streams.clients.kafka.snapshot_wire import (
    BLOCK_BYTES,
    decode_snapshots,
    encode_marker,
    encode_rows,
    row_count,
)
from streams.clients.kafka.wire import (
    DELTA,
    decode_all,
    delta_fields,
    encode_batch,
    encode_delta,
    encode_record,
)
from streams.core.protocol.delta_batch import batches_of
from streams.core.protocol.messages import Document, Marker, Rows, Stamp, Undecodable
from streams.core.protocol.records import DeltaRecord, Quarantined, Report
from streams.core.rows.instants import time_text

texts = st.text(max_size=8)
longs = st.integers(0, 2**63 - 1)
documents = st.builds(Document, size=longs)
stamps = st.builds(
    Stamp,
    kind=st.sampled_from(["sound", "invalid", "held", "deleted"]),
    reason=st.none() | texts,
    line=st.none() | longs,
    order=st.none() | texts,
    document=st.none() | documents,
)
contents = st.binary(max_size=9) | st.builds(
    bytes.__mul__,
    st.sampled_from([b"x", b"\xff", b"\n"]),
    st.sampled_from([63, 64, 8191, 200_000, 1 << 20]),
)


def as_messages(pairs):
    return [
        Message("topic", 0, offset, key, value, timestamp=(TIMESTAMP_LOG_APPEND_TIME, 0))
        for offset, (key, value) in enumerate(pairs)
    ]


def on_the_wire(inputs):
    pairs = []
    for item in inputs:
        if isinstance(item, Marker):
            pairs.append((b'[""]', encode_marker(item.message)))
        else:
            pairs += [(b'[""]', value) for value in encode_rows(item, cursor=False)]
    return pairs


def example(cursor=False):
    partition = Partition(cursor=cursor)
    partition.poll([{"id": "a", "at": 1}, {"id": "b", "at": 1}])
    partition.poll([{"id": "a", "at": 2}, {"id": "b", "at": 1}, {"id": "é", "at": 3}, {"at": 4}])
    return partition


def encoded(record):
    return encode_delta(record) if isinstance(record, DeltaRecord) else encode_record(record)


OUTPUT = example().run()
RECORDS = [OUTPUT.deltas[2], OUTPUT.reports[1], OUTPUT.quarantine[0]]


@st.composite
def damaged(draw, value):
    at = draw(st.integers(0, len(value)))
    junk = draw(st.binary(max_size=3) | st.sampled_from([b"\xff" * 9 + b"\x01", b"\xfe" * 12]))
    return value[:at] + junk + value[at + draw(st.sampled_from([0, 1, 1, 2, len(value)])) :]


@given(st.lists(st.tuples(texts, contents, st.none() | stamps), min_size=1), st.booleans())
def test_rows_come_back_as_they_were_sent_in_messages_of_a_bounded_size(rows, cursor):
    keys, sent = [key.encode() for key, _, _ in rows], [content for _, content, _ in rows]
    marks = {index: stamp for index, (_, _, stamp) in enumerate(rows) if stamp}
    values = list(encode_rows(Rows("poll", keys, sent, marks), cursor=cursor))
    blocks = list(decode_snapshots(PLACE, as_messages((None, value) for value in values)))
    assert [(key.encode() if stamp else b"", content, stamp) for key, content, stamp in rows] == [
        (key, block.contents[index], block.stamps.get(index))
        for block in blocks
        for index, key in enumerate(block.keys)
    ]
    for value, block in zip(values, blocks, strict=True):
        assert row_count(value) == len(block.contents)
        assert len(value) <= BLOCK_BYTES or row_count(value) == 1
        named = list(filter(None, block.keys))
        assert not cursor or len(set(named)) == len(named)


@pytest.mark.parametrize("cursor", [False, True])
def test_the_wire_changes_nothing_that_the_differ_puts_out(cursor):
    partition = example(cursor)
    output = Output().take([decode_snapshots(PLACE, as_messages(on_the_wire(partition.inputs)))])
    assert output.steps == partition.run().steps


awkward = texts | st.sampled_from(["\0", "\2", "}", "\4id", "x" * 64, "é" * 9000])
objects = st.none() | st.dictionaries(awkward, awkward, max_size=2).map(
    lambda row: json.dumps(row, ensure_ascii=False)
)
hashes = st.none() | st.binary(min_size=32, max_size=32).map(bytes.hex)


@st.composite
def runs_of_deltas(draw, parts=awkward, rows=objects | texts):
    """Deltas of two polls, mostly consecutive, around the lengths at which a number grows."""
    names = draw(st.lists(parts, min_size=1, max_size=5, unique=True))
    seq = draw(st.sampled_from([0, 61, 8189, 16381, 2**20 - 3, 2**40]))
    times = st.datetimes(timezones=st.just(UTC)).map(time_text)
    polls = [{"scope": draw(parts), "polled_at": draw(times)} for _ in range(2)]
    each = st.fixed_dictionaries(
        {
            "key": st.fixed_dictionaries(dict.fromkeys(names, parts)),
            "op": st.sampled_from(["new", "changed", "deleted"]),
            "version": longs,
            "before": rows,
            "after": rows,
            "changed_fields": st.lists(parts, max_size=3),
            "fingerprint": hashes,
            "previous_fingerprint": hashes,
            "source_offset": longs,
        },
        optional={"order": texts, "document": documents},
    )
    deltas = []
    for fields in draw(st.lists(each, min_size=1, max_size=6)):
        seq += draw(st.sampled_from([1, 1, 1, 0, 2]))
        fields["key"] = {name: fields["key"][name] for name in names}
        deltas.append(replace(RECORDS[0], seq=seq, **fields, **polls[len(deltas) > 3]))
        deltas[-1].id = deltas[-1].expected_id()
    return deltas


@given(runs_of_deltas())
def test_batches_have_the_ids_and_the_bytes_of_their_deltas_and_come_back_as_sent(deltas):
    batches = batches_of(deltas)
    assert [i.hex() for batch in batches for i in batch.expected_ids()] == [d.id for d in deltas]
    values = [value for batch in batches for value in encode_batch(batch)]
    assert values == [DELTA.encode(delta_fields(delta)) for delta in deltas]
    assert decode_all(DeltaRecord, PLACE, as_messages((None, v) for v in values)) == (deltas, [])


@given(runs_of_deltas(st.text("abé} ", min_size=2, max_size=70), objects))
def test_usual_deltas_are_read_without_fastavro(deltas):
    for delta in deltas:
        delta.changed_fields = [name.replace("}", "") + "name" for name in delta.changed_fields]
        delta.scope, delta.key = "hotel", {"id": "".join(delta.key.values()), "day": "7"}
        delta.fingerprint = "ab" * 32 if delta.after else None
        delta.previous_fingerprint = "cd" * 32
        delta.id = delta.expected_id()
    batches = wire._matched(PLACE, list(map(encode_delta, deltas)))
    assert [delta for batch in batches for delta in batch.records()] == deltas


def test_apaches_own_reader_reads_a_delta():
    body = avro.io.BinaryDecoder(BytesIO(encode_delta(RECORDS[0])[HEADER_BYTES:]))
    fields = avro.io.DatumReader(avro.schema.parse(DELTA.text)).read(body)
    time = datetime.fromisoformat(RECORDS[0].polled_at)
    assert fields == msgspec.structs.asdict(RECORDS[0]) | {"polled_at": time}


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: type(record).__name__)
def test_only_a_whole_record_of_this_partition_is_taken(record):
    value, others = encoded(record), [other for other in RECORDS if other is not record]
    strays = [None, b"", value + b"\0", *(value[:end] for end in range(1, len(value)))]
    strays += map(encoded, [*others, replace(record, epoch=2), replace(record, partition=1)])
    messages = as_messages((None, item) for item in [*strays, value])
    taken, set_aside = decode_all(type(record), PLACE, messages)
    assert taken == [record]
    assert set_aside == [Undecodable(raw or b"", offset) for offset, raw in enumerate(strays)]


@settings(max_examples=300)
@given(st.data(), st.sampled_from(RECORDS))
def test_a_damaged_record_is_set_aside_or_is_still_a_record(data, record):
    value = data.draw(damaged(encoded(record)))
    taken, set_aside = decode_all(type(record), PLACE, as_messages([(None, value)]))
    assert len(taken) + len(set_aside) == 1
    assert taken in ([], [record]) or isinstance(record, Report | Quarantined)


@settings(max_examples=500)
@given(st.data(), st.booleans(), st.integers(3, 5), st.sampled_from([0, 1, 1, 1]))
def test_a_damaged_snapshot_message_stops_nothing_and_makes_up_no_row(data, cursor, offset, part):
    partition = example(cursor)
    pairs = list(map(list, on_the_wire(partition.inputs)))
    pairs[offset][part] = data.draw(damaged(pairs[offset][part]))
    output = Output().take([decode_snapshots(PLACE, as_messages(pairs))])
    assert output.checkpoint.offset == len(pairs)
    sound = [json.loads(delta.after) for delta in partition.run().deltas]
    assert all(delta.after and json.loads(delta.after) in sound for delta in output.deltas)
    for record in [*output.deltas, *output.reports, *output.quarantine]:
        assert decode_all(type(record), PLACE, as_messages([(None, encoded(record))]))[0] == [
            record
        ]


@pytest.mark.parametrize(
    "fields",
    [
        {"feed": "other"},
        {"epoch": 2},
        {"policy": '{"unknown":1}'},
        {"policy": '{"ignore":["a"],"only":["b"]}'},
        {"polled_at": "yesterday"},
        {"polled_at": "2026-01-02"},
        {"polled_at": "0001-01-01T00:00:00+05:00"},
        {"key_fields": ["id", "id"]},
        {"scope": "\0"},
    ],
)
def test_a_begin_marker_that_no_poller_wrote_is_set_aside(fields):
    value = encode_marker(replace(example().inputs[0].message, **fields))
    assert list(decode_snapshots(PLACE, as_messages([(None, value)]))) == [Undecodable(value, 0)]
