"""Frames in through `push` and a Python source, and out through `changes` and `export`."""

import os
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import json_lines

import streams

MOMENT = datetime(2026, 3, 29, 1, 30, 0, 120000, tzinfo=UTC)
TABLE = pa.table(
    {
        "id": [1, 2],
        "count": pa.array([7, None], pa.int32()),
        "price": pa.array([Decimal("12345678901234567.10"), None], pa.decimal128(20, 2)),
        "share": pa.array([0.1, None], pa.float32()),
        "at": pa.array([MOMENT, None], pa.timestamp("us", "Europe/Lisbon")),
        "local": pa.array([MOMENT.replace(tzinfo=None), None], pa.timestamp("ns")),
        "day": [date(2026, 1, 2), None],
        "clock": [time(9, 30, 0, 500), None],
        "tags": [["a", None], None],
        "owner": [{"name": "é", "since": date(2020, 1, 1)}, None],
        "kind": pa.array(["red", None]).dictionary_encode(),
        "raw": [b"\xff\x00", None],
        "open": [True, None],
    }
)


def push(project, rows, **options):
    return streams.push(project.name, rows, key="id", connections=project.connections, **options)


def test_the_same_table_gives_the_same_rows_from_every_library(project):
    pq.write_table(TABLE, path := project.folder / "table.parquet")
    pandas = TABLE.to_pandas()
    assert push(project, path).new == 2
    frames = [pl.from_arrow(TABLE), pandas, pandas.set_index("id"), pandas.iloc[[1, 0, 1]][:2]]
    frames += [TABLE, duckdb.connect().from_arrow(TABLE), iter(TABLE.to_batches(1))]
    for frame in frames if project.connections.embedded else frames[:2]:
        report = push(project, frame)
        assert (report.unchanged, report.rows, report.needs_attention) == (2, 2, False)


def test_a_long_frame_of_many_chunks_is_taken_whole(embedded):
    parts = (pl.DataFrame({"id": range(at, at + 7001)}) for at in range(0, 21003, 7001))
    frame = pl.concat(parts, rechunk=False).with_columns(
        kind=(pl.col("id") // 5000).cast(pl.String).cast(pl.Categorical)
    )
    assert push(embedded, frame).new == 21003
    assert push(embedded, frame.to_dicts()).unchanged == 21003


def test_a_frame_comes_back_in_its_own_types(embedded):
    table = TABLE.append_column("took", pa.array([timedelta(seconds=-1.5), None]))
    table = table.append_column("by", pa.array([[(1, 2.5)], None], pa.map_("int8", "float64")))
    push(embedded, table)
    back = pa.table(streams.export(embedded.name, connections=embedded.connections))
    assert back.to_pylist() == table.to_pylist()
    differing = [field.name for field in table.schema if field.type != back[field.name].type]
    assert (back.column_names, differing) == (table.column_names, ["tags"])  # a large list


def test_the_net_changes_as_a_frame(project):
    def rates(**by_id):
        days = [date(2026, 1, 1)] * len(by_id)
        return pl.DataFrame({"id": list(by_id), "rate": list(by_id.values()), "day": days})

    push(project, rates(a=1.5, b=2.5, c=3.5, same=0.0))
    since = datetime.now(UTC)
    push(project, rates(a=9.0, b=9.0, c=3.5, same=0.0))
    push(project, rates(a=1.5, b=2.75, d=4.5, same=0.0))
    changes = streams.changes(project.name, since=since, connections=project.connections)
    assert (changes.new, changes.changed, changes.deleted, changes.unchanged) == (1, 1, 1, 2)
    frame = pl.DataFrame(changes).sort("id")
    assert frame.select("id", "rate", "_op", "_changed_fields").rows() == [
        ("b", 2.75, "changed", ["rate"]),
        ("c", 3.5, "deleted", []),
        ("d", 4.5, "new", []),
    ]
    assert frame["_before"].struct["rate"].to_list() == [2.5, 3.5, None]
    assert frame.schema["day"] == pl.Date
    assert "changed id=b  rate: 2.5 → 2.75" in repr(changes)
    none = streams.changes(project.name, since="1ms", connections=project.connections)
    assert (pl.DataFrame(none).schema, none.unchanged) == (frame.schema, 4)


def test_rows_of_unknown_types_lose_no_digit_and_stay_text_in_a_notebook(embedded):
    rows = [
        {"id": "<b>", "big": 2**70, "exact": Decimal("0.12345678901234567890"), "mixed": 1},
        {"id": "\x1b", "big": 1, "half": 0.5, "mixed": {"a": [1]}, "_op": "own"},
    ]
    push(embedded, rows)
    changes = streams.changes(embedded.name, since="1h", connections=embedded.connections)
    columns = pa.table(changes).to_pydict()
    assert (columns["big"], columns["exact"]) == ([2**70, 1], [rows[0]["exact"], None])
    assert (columns["half"], columns["mixed"]) == ([None, 0.5], ["1", '{"a":[1]}'])
    assert (columns["__op"], columns["_op"]) == ([None, "own"], ["new", "new"])
    exported = streams.export(embedded.name, connections=embedded.connections)
    for shown in (changes, exported):
        assert "<b>" not in shown._repr_html_()
        assert "\x1b" not in repr(shown)


def test_the_values_of_pandas_and_numpy_are_as_in_their_frame(embedded):
    frame = TABLE.to_pandas().drop(columns=["share", "clock"])
    frame["took"] = pd.to_timedelta(["1 day 1.5s", None])
    frame["nullable"] = pd.array([1, None], dtype="Int64")
    push(embedded, frame)
    assert push(embedded, frame.to_dict("records")).unchanged == 2
    assert push(embedded, (dict(row) for _, row in frame.iterrows())).unchanged == 2
    scalars = {"id": np.int64(3), "a": np.float32(0.1), "b": np.bool_(True), "c": np.str_("x")}
    scalars |= {"d": np.array([1.5, np.nan]), "e": np.datetime64("2026-01-02"), "f": pd.NA}
    assert streams.fingerprint(scalars) == streams.fingerprint(
        {"id": 3, "a": 0.1, "b": True, "c": "x", "d": [1.5, None], "e": "2026-01-02", "f": None}
    )


@pytest.mark.parametrize("body", ["return frame", "yield frame[:1]; yield {'id': 2, 'n': nan}"])
def test_a_python_source_may_give_frames(embedded, body):
    (embedded.folder / "rows.py").write_text(
        "from math import nan\nimport pandas\n"
        f"frame = pandas.DataFrame({{'id': [1, 2], 'n': [0.5, nan]}})\ndef rows(): {body}"
    )
    embedded.configure(source='[source]\ntype = "python"\nfunction = "rows:rows"')
    assert embedded.poll()["new"] == 2
    assert json_lines(embedded.call("export").stdout) == [{"id": 1, "n": 0.5}, {"id": 2, "n": None}]


def test_push_goes_through_the_guard_from_any_folder(embedded, monkeypatch):
    push(embedded, [{"id": n} for n in range(100)])
    (embedded.folder / "other").mkdir()
    monkeypatch.chdir(embedded.folder / "other")
    assert push(embedded, [{"id": n} for n in range(99)]).deleted == 1
    report = push(embedded, pl.DataFrame({"id": [1]}))
    assert (report.deleted, report.missing, report.needs_attention) == (0, 98, True)
    embedded.file = embedded.name  # a feed without a file goes by its name in every command
    embedded.call("deletes list")
    embedded.call("deletes approve")
    assert push(embedded, [{"id": 1}]).deleted == 98

    def failing():
        yield {"id": 2}
        raise OSError("gone")

    with pytest.raises(streams.PollFailed, match="OSError: gone"):
        push(embedded, failing())
    embedded.call("feed pause")
    with pytest.raises(streams.PollFailed, match="were not taken"):
        push(embedded, [{"id": 1}])


def test_a_mistyped_first_key_can_be_put_right(project):
    given = {"connections": project.connections}
    assert streams.push(project.name, [{"id": 1}], key="idd", **given).quarantined == 1
    assert push(project, [{"id": 1, "n": 1}]).new == 1
    with pytest.raises(streams.SettingsError, match="its key is"):
        streams.push(project.name, [{"id": 1, "n": 1}], key="n", **given)


def test_a_file_is_pushed_whatever_its_age(embedded):
    for name, age in (("a.csv", 2000), ("b.csv", 1000)):
        (path := embedded.folder / name).write_text(f"id,n\n1,{age}\n")
        os.utime(path, (age, age))
        report = push(embedded, path)
    assert (report.outcome, report.changed) == ("finished", 1)


def test_poll_and_push_run_the_sinks(project):
    sink = '[[sink]]\nname = "copy"\ntype = "sql"\nurl = "sqlite:///{}"\ntable = "t"'
    given = {"connections": project.connections}
    project.configure(sink.format(project.folder / "copy.db"))
    project.write([{"id": 1}])
    streams.poll(project.file, **given)
    with closing(sqlite3.connect(project.folder / "copy.db")) as copy:
        assert copy.execute("SELECT count(*) FROM t").fetchone() == (1,)
        assert not streams.push(project.file, [{"id": 1}, {"id": 2}], **given).needs_attention
        assert copy.execute("SELECT count(*) FROM t").fetchone() == (2,)
    assert streams.poll(project.file, **given).deleted == 1  # though its file is as it last read it
    project.configure(sink.format("${NOT_SET}"), source="")
    report = streams.push(project.file, [{"id": 3}], **given)
    assert (report.new, report.needs_attention) == (1, True)
    assert "the sink copy has not caught up" in repr(report)


def test_what_push_refuses(embedded):
    given = {"connections": embedded.connections}
    embedded.poll([{"id": 1}])
    for feed, rows, options, message in [
        (embedded.name, [], {"key": "id"}, "has a feed file"),
        (embedded.file, [], {"key": "other"}, "its key is"),
        (embedded.file, [], {"scope": "a"}, r"has no \[scopes\]"),
        ("fresh", [], {}, "needs its key"),
        ("fresh", {"id": [1]}, {"key": "id"}, "not dict"),
        ("fresh", "gone.csv", {"key": "id"}, "is no file"),
        ("fresh", pl.LazyFrame({"id": [1]}), {"key": "id"}, "collect"),
    ]:
        with pytest.raises(streams.SettingsError, match=message):
            streams.push(feed, rows, **options, **given)
