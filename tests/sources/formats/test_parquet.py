import gzip
import io
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sources.rig import make_feed, read, read_file

from streams.core.errors import PollFailed
from streams.core.source_memory import SourceMemory
from streams.sources.formats.arrow import values_of
from streams.sources.formats.items import Unreadable

NANOSECONDS = 1_772_366_400_000_000_001


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def test_values_are_exact(tmp_path):
    instant, long = pa.timestamp("ns", "Europe/Oslo"), Decimal("1234567890123456789.0123456789")
    cases = {
        "id": (2**64 - 1, pa.uint64(), 2**64 - 1),
        "decimal": (long, pa.decimal128(38, 10), long),
        "float": (0.1, pa.float32(), Decimal("0.1")),
        "nan": (float("nan"), pa.float64(), "NaN"),
        "instant": (NANOSECONDS, instant, "2026-03-01T12:00:00.000000001Z"),
        "local": (-500, pa.timestamp("ms"), "1969-12-31T23:59:59.5"),
        "far": (3_000_000, pa.date32(), "10183-09-21"),
        "time": (1, pa.time64("ns"), "00:00:00.000000001"),
        "duration": (-1500, pa.duration("ms"), "-PT1.5S"),
        "coded": ("é", pa.dictionary(pa.int8(), pa.string()), "é"),
        "map": ([("k", 0)], pa.map_(pa.string(), pa.date32()), {"k": "1970-01-01"}),
        "nested": (
            [{"at": NANOSECONDS}, None],
            pa.list_(pa.struct({"at": instant})),
            [{"at": "2026-03-01T12:00:00.000000001Z"}, None],
        ),
    }
    columns = {name: pa.array([value, None], kind) for name, (value, kind, _) in cases.items()}
    data = parquet(**columns, __index_level_0__=[7, 8])
    assert read_file(tmp_path, "a.parquet.gz", gzip.compress(data)).rows == [
        {name: expected for name, (_, _, expected) in cases.items()},
        dict.fromkeys(cases),
    ]


def test_text_that_is_not_utf8_fails_in_its_own_row(tmp_path):
    texts = pa.array([b"caf\xe9", b"ok"]).view(pa.string())
    poll = read_file(tmp_path, "a.parquet", parquet(ID=[1, 2], v=texts))
    assert (poll.ids, [bad.line for bad in poll.of(Unreadable)]) == ([2], [1])


def test_a_missing_key_column(tmp_path):
    with pytest.raises(PollFailed, match="no column `id`"):
        read_file(tmp_path, "a.parquet", parquet(code=[1]))


def from_duckdb(folder, query, **asked):
    duckdb.sql(f"COPY ({query}) TO '{folder}/a.parquet'")
    return read(make_feed(folder, 'source = { type = "file", path = "a.parquet" }'), **asked)


def test_an_interval_is_its_value_unless_it_was_stored_as_bytes(tmp_path):
    query = "SELECT 1 id, INTERVAL '14 months 3 days 1.5 seconds' span, NULL::INTERVAL AS no"
    assert from_duckdb(tmp_path, query).rows == [{"id": 1, "span": "P14M3DT1.5S", "no": None}]
    memory = SourceMemory(upgraded=True)
    for _ in range(2):
        assert from_duckdb(tmp_path, query, memory=memory).rows[0]["span"] == "DgAAAAMAAADcBQAA"


@pytest.mark.parametrize("value", ["{'a': 1}::VARIANT", "[INTERVAL 1 DAY]", "MAP {'k'::BLOB: 1}"])
def test_a_column_without_a_json_form_is_named(tmp_path, value):
    with pytest.raises(PollFailed, match="the column `odd"):
        from_duckdb(tmp_path, f"SELECT 1 id, {value} odd")


def test_views_and_slices_of_nested_columns(tmp_path):
    count, time = 2500, "1970-01-01T00:00:00.000000001"
    data = parquet(
        id=range(count),
        list=pa.array(lists := [[1, None], None] * (count // 2), pa.list_(pa.timestamp("ns"))),
        map=pa.array([[(n, 0)] for n in range(count)], pa.map_(pa.int32(), pa.timestamp("s"))),
    )
    assert read_file(tmp_path, "a.parquet", data).rows[-2:] == [
        {"id": 2498, "list": [time, None], "map": {"2498": "1970-01-01T00:00:00"}},
        {"id": 2499, "list": None, "map": {"2499": "1970-01-01T00:00:00"}},
    ]
    view = pa.array(lists, pa.list_view(pa.timestamp("ns")))  # which older pyarrow cannot write
    assert values_of(view[-2:]) == [[time, None], None]


def test_declared_types_are_remembered(tmp_path):
    memory = SourceMemory()
    from_duckdb(tmp_path, "SELECT 1 id, NULL::DATE due, now() seen, [1] list", memory=memory)
    assert memory.types == {"id": "integer", "due": "date", "seen": "timestamptz"}
