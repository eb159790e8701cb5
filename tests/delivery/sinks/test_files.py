"""The `files` sink."""

import os
import sqlite3
from contextlib import closing
from decimal import Decimal

import duckdb
import fsspec
import pytest
from delivery.sinks.driving import run, sink
from harness import json_lines

from streams.admin.subscribers import replay
from streams.store.tables import sink_states


def ids_in(project):
    paths = (project.folder / "out").glob("date=*/*.jsonl")
    return sorted(delta["id"] for path in paths for delta in json_lines(path.read_text()))


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_duckdb_reads_the_folder_with_one_query(embedded, form):
    embedded.configure(sink(type="files", path="out", format=form))
    run(embedded, [{"id": 1, "rate": 1.5}, {"id": 2}], at="2026-03-01T10:00:00.000000Z")
    assert run(embedded, [{"id": 1, "rate": 2.5, "more": [1]}]) == {}
    reader = "read_parquet(?)" if form == "parquet" else "read_json(?, union_by_name = true)"
    sql = f"SELECT date, op, after::JSON ->> 'rate' FROM {reader} ORDER BY seq"
    found = duckdb.execute(sql, [f"{embedded.folder}/out/*/*.{form}"]).fetchall()
    assert [(op, rate and Decimal(rate)) for _, op, rate in found] == [
        *(("new", 1.5), ("new", None), ("changed", 2.5), ("deleted", None))
    ]
    assert str(found[0][0]) == "2026-03-01" != str(found[-1][0])


@pytest.mark.parametrize("step", [(os, "fsync"), (sink_states, "move")], ids=["draft", "whole"])
def test_a_crash_leaves_whole_files_and_no_delta_twice(embedded, monkeypatch, step):
    class Crash(BaseException):
        pass

    def crash(*_):
        raise Crash

    embedded.configure(sink(type="files", path="out"))
    embedded.poll([{"id": 1}, {"id": 2}])
    with monkeypatch.context() as patch:
        patch.setattr(*step, crash)
        with pytest.raises(Crash):
            run(embedded)
    assert len(ids_in(embedded)) == (2 if step[1] == "move" else 0)
    assert run(embedded, [{"id": 1}, {"id": 2}, {"id": 3}]) == {}
    assert ids_in(embedded) == sorted(delta.id for delta in embedded.ledger())
    assert not list(embedded.folder.glob("out/*/.*"))


def test_a_replay_writes_only_the_files_that_are_missing(embedded):
    embedded.configure(sink(type="files", path="out"))
    for count in (1, 2, 3):
        run(embedded, [{"id": number} for number in range(count)])
    sorted(embedded.folder.glob("out/*/*"))[1].unlink()
    replay(embedded.feed, "out", None, embedded.mode, dry_run=False)
    assert run(embedded) == {}
    assert ids_in(embedded) == sorted(delta.id for delta in embedded.ledger())


def test_another_ledgers_files_are_not_taken_for_ours(embedded):
    embedded.configure(sink(type="files", path="out"))
    run(embedded, [{"id": 1}])
    embedded.settings["STREAMS_HOME"] = str(embedded.folder / "other")
    run(embedded, [{"id": 2}])
    assert len(ids_in(embedded)) == 2


def test_a_restored_ledgers_new_deltas_are_written(embedded):
    embedded.configure(sink(type="files", path="out"))
    run(embedded, [{"id": 1}])
    with closing(sqlite3.connect(embedded.folder / "home/streams.db")) as live:
        live.backup(backup := sqlite3.connect(":memory:"))
        run(embedded, [{"id": 1}, {"id": 2}])
        backup.backup(live)
    assert run(embedded, [{"id": 1}, {"id": 3}]) == {}
    assert {delta.id for delta in embedded.ledger()} < set(ids_in(embedded))


def test_an_fsspec_address(embedded):
    embedded.configure(sink(type="files", path=f"memory://{embedded.name}"))
    assert run(embedded, [{"id": 1}]) == {}
    [content] = fsspec.filesystem("memory").cat(f"/{embedded.name}/*/*").values()
    assert json_lines(content.decode())[0]["after"] == {"id": 1}


def test_verify_accepts_the_ledger_format_and_misses_no_file(project):
    project.configure(sink(type="files", path="out", format="ledger"))
    for value in range(2):
        assert run(project, [{"id": number, "value": value} for number in range(4)]) == {}
    [verdict] = project.results("ledger verify", "--file", "out")
    assert (verdict["ok"], verdict["entries"]) == (True, 8)
    min(project.folder.glob("out/*/*")).unlink()
    project.call("ledger verify", "--file", "out", status=1)
