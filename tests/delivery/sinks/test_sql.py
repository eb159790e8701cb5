"""The `sql` sink, on each of its four databases."""

import json
import signal
import sqlite3
from contextlib import closing
from datetime import UTC
from decimal import Decimal
from unittest.mock import patch

import psycopg
import pytest
from delivery.sinks.driving import findings, run
from delivery.sinks.warehouses import Warehouse, new_epoch, rates, warehouse_of
from harness import eventually

from streams.admin import subscribers
from streams.admin.subscribers import replay
from streams.delivery.sinks.sink import Refused
from streams.delivery.sinks.sql.columns import RowMaker
from streams.delivery.sinks.sql.sink import SqlSink
from streams.store.tables import dead_letters, sink_states


@pytest.mark.slow
def test_the_table_equals_the_source_and_the_history_has_every_version(warehouse):
    project = warehouse.project
    warehouse.declare()
    assert run(project, rates(a=1, b=2, c=3)) == {}
    project.poll(rates(a=5, c=3))
    project.poll(rates(a=6, c=3))
    assert run(project, source := rates(a=6, b=7)) == {}
    history = [
        *(("a", 1, False), ("a", 5, False), ("a", 6, True)),
        *(("b", 2, False), ("b", 7, True), ("c", 3, False)),
    ]
    assert (warehouse.rows(), warehouse.versions()) == (source, history)

    for since in (project.ledger()[1].polled_at, project.ledger()[3].polled_at, None):
        assert replay(project.feed, "out", since, project.mode, dry_run=False)[0].to_seq < 8
        assert run(project) == {}
        assert (warehouse.rows(), warehouse.versions()) == (source, history)

    warehouse.query(f"DROP TABLE {warehouse.table}")
    assert run(project) == {}
    assert (warehouse.rows(), warehouse.versions()) == (source, history)

    old = Warehouse(project, warehouse.kind, warehouse.url, warehouse.connect)
    old.table, old.history = warehouse.table, warehouse.history
    for name in ("history", "table"):  # the tables that are left behind are cleared too
        setattr(warehouse, name, getattr(warehouse, name) + "2")
        warehouse.history += "x" * (name == "table")
        warehouse.declare()
        assert run(project) == {}
    project.call("ledger erase", "a")
    for tables in (old, warehouse):
        assert (tables.rows(), tables.versions()) == (source[1:], history[3:])


def test_columns_are_typed_added_and_widened(warehouse):
    project = warehouse.project
    policy = '[policy]\nnumbers = ["price"]\ntimestamps = ["at"]\n'
    warehouse.declare(tables=policy, types={"day": "date", "score": "float"})
    first = {"id": 7, "rate": 120, "later": None, "open": True, "tags": ["a"], "zip": "007"}
    first |= {"price": "$1,200.50", "at": "2026-03-01T13:00:00.25+01:00", "day": "2026-03-01"}
    assert run(project, [first]) == {}
    second = '{"id": 8, "rate": 129.123456789012345678, "later": 3, "price": "", "score": 0.5}'
    assert run(project, [first, second]) == {}
    one, two = warehouse.rows()
    assert (one["id"], one["rate"], one["open"], one["zip"], one["score"]) == (
        7,
        120,
        1,
        "007",
        None,
    )
    assert (one["price"], str(one["day"])) == (1200.5, "2026-03-01")
    assert one["tags"] in (["a"], '["a"]')
    at = one["at"].astimezone(UTC) if warehouse.kind == "postgres" else one["at"]
    assert str(at).replace("T", " ").startswith("2026-03-01 12:00:00.25")
    assert Decimal(two["rate"]) == Decimal("129.123456789012345678")
    assert (two["later"], two["price"], two["score"], two["zip"]) == (3, None, 0.5, None)


def test_names_and_values_stay_text(warehouse):
    names = ['a"; DROP TABLE x; --', "50% %s ?", ":x $1", "Rate", "rate", "valid_from", "xmin", ""]
    names += ["é" * 40 + "1", "é" * 40 + "2", "😀", "end ", "`b`", "a) VALUES (%s", "cells"]
    names += ["İl", "il", "DB_ROW_ID"]
    keys = ["a", "A", "a ", "'); --", "%s\\"]
    warehouse.declare()
    for turn in "12":
        source = [{"id": key} | {name: f"{turn}'\\%{name}" for name in names} for key in keys]
        assert run(warehouse.project, source) == {}
        found = sorted(warehouse.rows(), key=lambda row: keys.index(row["id"]))
        assert [list(row.values()) for row in found] == [list(row.values()) for row in source]
        keys.pop(0)
    assert {*names[:4], "valid_from"} <= found[0].keys()


def test_a_value_that_does_not_fit_waits_until_its_type_is_changed(warehouse):
    project = warehouse.project
    warehouse.declare(types={"rate": "integer"})
    assert "'rate' does not fit its integer column" in run(project, rates(a=1, b=2.5, c=3))["out"]
    assert warehouse.rows() == rates(a=1)
    assert "seq 2" in findings(project)["sink_failing"].message
    warehouse.declare(types={"rate": "decimal"})
    assert run(project) == {}
    assert warehouse.rows() == rates(a=1, b=2.5, c=3)
    assert "sink_failing" not in findings(project)

    long = '{"id": "d", "rate": 0.' + "1" * 40 + "}"
    failed = run(project, [*rates(a=1, b=2.5, c=3), long])
    assert bool(failed) == (warehouse.kind in ("duckdb", "mariadb"))
    warehouse.declare(types={"rate": "text"})
    assert run(project) == {}
    assert [row["rate"] for row in warehouse.rows()] == ["1", "2.5", "3", "0." + "1" * 40]


def test_a_new_epoch_with_another_key_leaves_no_stale_row(warehouse):
    project = warehouse.project
    warehouse.declare()
    run(project, rates(a=1, b=2))
    warehouse.declare(key=("rate", "id"))
    new_epoch(project)
    assert run(project, source := [*rates(a=3), *rates(a=4)]) == {}
    assert sorted(warehouse.rows(), key=str) == source
    found = warehouse.query(f"SELECT rate FROM {warehouse.history} WHERE valid_to IS NULL")
    assert sorted(row["rate"] for row in found) == [3, 4]


def test_a_replay_of_one_partition_from_its_start_still_deletes(request, kafka):
    lite = warehouse_of(request, kafka, "sqlite")
    lite.declare(history=False, tables="[topics]\npartitions = 2\n")
    run(kafka, rates(**dict.fromkeys("abcdefgh", 1)))
    kafka.poll(source := rates(a=2))
    with kafka.database() as database:
        subscribers.move_sink_back(database, kafka.name, "out", [0, 99], kafka.epoch())
    assert (run(kafka), lite.rows()) == ({}, source)


@pytest.mark.parametrize(
    ("before", "value"),
    [(1, "007"), (1, "n/a"), (1, True), (True, 1), (1.5, [1])],
)
def test_a_guessed_type_takes_nothing_of_another_kind(lite, before, value):
    lite.declare()
    run(lite.project, rates(a=before))
    assert "does not fit" in run(lite.project, rates(a=value))["out"]


def test_keys_that_a_number_would_confuse_are_refused_until_they_are_text(lite):
    lite.declare()
    run(lite.project, [{"id": 7}])
    assert "'id' does not fit" in run(lite.project, [{"id": 7}, {"id": "007"}])["out"]
    lite.declare(types={"id": "text"})
    assert run(lite.project) == {}
    assert lite.rows() == [{"id": "007"}, {"id": "7"}]


def test_a_late_sink_is_given_only_the_current_rows(request, project):
    lite = warehouse_of(request, project, "sqlite")
    project.poll(rates(a="no number", b=1, c=2))
    project.poll(source := rates(a=1, b=2))
    lite.declare(history=False, types={"rate": "integer"})
    assert (run(project), lite.rows()) == ({}, source)
    assert (run(project, source := rates(b=3, c=4)), lite.rows()) == ({}, source)
    assert "consumer_stopped" not in findings(project)


def test_scopes_and_a_schema_shape_the_table(lite):
    project = lite.project
    schema = {"properties": {"rate": {"type": ["number", "null"]}}}
    (project.folder / "schema.json").write_text(json.dumps(schema))
    lite.declare(tables='[scopes]\nlist = ["x", "y"]\n', top='schema = "schema.json"')
    project.file.write_text(project.file.read_text().replace("rows.jsonl", "{scope}.jsonl"))
    for scope in "xy":
        project.write(rates(a=None), f"{scope}.jsonl")
    assert run(project, []) == {}
    assert lite.rows() == [{"_scope": scope, "id": "a", "rate": None} for scope in "xy"]
    types = lite.query(f"SELECT type FROM pragma_table_info('{lite.table}')")
    assert [row["type"] for row in types] == ["TEXT", "TEXT", ""]


def test_a_crash_before_the_ledger_hears_of_a_batch_repeats_nothing(lite, monkeypatch, impatient):
    project = lite.project
    lite.declare()
    run(project, rates(a=1))
    with monkeypatch.context() as patch:
        patch.setattr(sink_states, "move", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(project, rates(a=2, b=1))
    monkeypatch.setattr(SqlSink, "deliver", lambda *_: pytest.fail("it was delivered again"))
    assert run(project) == {}
    assert lite.versions() == [("a", 1, False), ("a", 2, True), ("b", 1, True)]


def test_a_dead_letter_that_is_sent_again_never_lands_on_a_newer_row(lite):
    project = lite.project
    lite.declare(types={"rate": "integer"}, dead_letter_after=3)
    run(project, rates(a=1.5, b=2.5))
    assert (run(project, rates(a=3, b=2.5)), lite.rows()) == ({}, rates(a=3))
    assert "2 dead letters" in findings(project)["dead_letters"].message
    lite.declare(types={"rate": "integer"})
    with project.database() as database:
        letters = dead_letters.listed(database, project.name)
        subscribers.resend(database, project.feed, "out", letters, "")
    lite.declare(types={"rate": "decimal"})
    assert (run(project), lite.rows()) == ({}, rates(a=3, b=2.5))
    assert "dead_letters" not in findings(project)


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_a_dead_letter_that_is_sent_again_takes_its_place_in_the_history(request, embedded, kind):
    warehouse = warehouse_of(request, embedded, kind)
    warehouse.declare(dead_letter_after=1)
    run(embedded, rates(a=1))
    with patch.object(RowMaker, "_cells", side_effect=Refused("a constraint")):
        run(embedded, rates(a=2))
    run(embedded, rates(a=3))
    with embedded.database() as database:
        letters = dead_letters.listed(database, embedded.name)
        subscribers.resend(database, embedded.feed, "out", letters, "")
    assert run(embedded) == {}
    assert warehouse.versions() == [("a", 1, False), ("a", 2, False), ("a", 3, True)]


def test_a_ledger_that_was_made_anew_or_restored_reloads_the_table(lite):
    project, home = lite.project, lite.project.folder / "home"
    lite.declare(history=False)
    run(project, rates(a=1))
    with closing(sqlite3.connect(home / "streams.db")) as live:
        live.backup(backup := sqlite3.connect(":memory:"))
        run(project, rates(a=1, b=2))
        backup.backup(live)
    assert (run(project, source := rates(a=1, c=3)), lite.rows()) == ({}, source)
    project.settings["STREAMS_HOME"] = str(project.folder / "other")
    assert (run(project, source := rates(d=4)), lite.rows()) == ({}, source)


def test_what_is_stored_beside_the_tables_stays_as_it_is(lite):
    lite.declare()
    run(lite.project, [{"id": "a", "ID": 1}])
    [stored], [delta] = lite.query("SELECT record FROM streams_sinks"), lite.project.ledger()
    position = {"format": 1, "epoch": 1, "began_at": lite.project.epoch().began_at, "seqs": [1]}
    assert json.loads(stored["record"]) == {
        "format": 1,
        "feed": lite.project.name,
        "key": ["id"],
        "erasures": 0,
        "rows": 1,
        "versions": 1,
        "polled_at": delta.polled_at,
        "former_histories": [],
        "history_table": lite.history,
        "position": position | {"moves": 0, "last": [0, delta.id], "replay_to": None, "ahead": []},
        "columns": {
            "id": {"name": "id", "type": "text"},
            "ID": {"name": "ID_b4d8b0da", "type": "integer"},
        },
    }
    assert lite.query(f"SELECT _key_hash AS it FROM {lite.history}") == [
        {"it": "1958ef6f7fededf493768f1447db06de"}
    ]


def test_a_table_that_is_not_ours_is_left_alone(lite):
    lite.query(f"CREATE TABLE {lite.table} AS SELECT 'mine' AS id")
    lite.declare()
    assert "did not make it" in run(lite.project, rates(a=1))["out"]
    assert lite.rows() == [{"id": "mine"}]


@pytest.mark.slow
def test_a_service_that_is_killed_inside_a_transaction_applies_each_delta_once(request, embedded):
    warehouse = warehouse_of(request, embedded, "postgres")
    warehouse.declare()
    run(embedded, rates(a=1, b=1))
    embedded.poll(rates(a=2, b=2))
    blocked = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    with psycopg.connect(warehouse.url) as holder:
        holder.execute(f"SELECT FROM {warehouse.history} FOR UPDATE")
        service = embedded.start("sink")
        eventually(lambda: holder.execute(blocked).fetchone())
        service.stop(signal.SIGKILL)
    assert run(embedded) == {}
    assert warehouse.versions() == [(key, n, n == 2) for key in "ab" for n in (1, 2)]
