"""The `sql` sink under what people do around it: views, emptied tables and changed types."""

import datetime
import threading
from decimal import Decimal

import psycopg
import pyarrow
import pyarrow.parquet
import pytest
from delivery.sinks.driving import findings, run, serving, sink
from delivery.sinks.warehouses import new_epoch, rates, warehouse_of
from harness import eventually

from streams.admin.reconcile import reconcile
from streams.delivery.sinks import runner
from streams.delivery.sinks.sql import reload
from streams.delivery.sinks.sql.sink import SqlSink


def watch_reloads(warehouse, monkeypatch):
    """Return the list that gets a reader's counts of both tables after each batch."""
    seen, deliver = [], SqlSink.deliver

    def watched(*given):
        deliver(*given)
        seen.append((len(warehouse.rows()), len(warehouse.versions())))

    monkeypatch.setattr(SqlSink, "batch_deltas", 2)
    monkeypatch.setattr(SqlSink, "deliver", watched)
    return seen


def wrong(project):
    found = reconcile(project.feed, project.mode, threading.Event(), documents=False)
    return [(one.key and one.key["id"], one.detail.partition("out ")[2]) for one in found]


def test_a_change_of_types_keeps_every_row_in_sight_with_views_and_indexes(warehouse, monkeypatch):
    project, table = warehouse.project, warehouse.table
    warehouse.declare()
    run(project, rates(a="1", b="2", c="3"))
    run(project, rates(a="1", b="2", c="4"))
    warehouse.query(f"CREATE VIEW {table}_v AS SELECT id, rate FROM {table}")
    warehouse.query(f"CREATE VIEW {table}_vv AS SELECT rate FROM {table}_v")
    warehouse.query(f"CREATE INDEX {table}_i ON {table} (rate)")
    seen = watch_reloads(warehouse, monkeypatch)
    warehouse.declare(types={"rate": "integer"})
    assert run(project) == {}
    assert seen == [(3, 4), (3, 4)]
    assert warehouse.query(f"SELECT sum(rate) AS n FROM {table}_vv") == [{"n": 7}]
    assert (warehouse.rows(), wrong(project)) == (rates(a=1, b=2, c=4), [])
    warehouse.query(f"DROP INDEX {table}_i" + f" ON {table}" * (warehouse.kind == "mariadb"))

    warehouse.declare(types={"rate": "date"})
    assert "does not fit" in run(project)["out"]
    assert warehouse.rows() == rates(a=1, b=2, c=4)
    warehouse.declare(types={"rate": "integer"})
    assert (run(project, rates(a=9)), warehouse.rows()) == ({}, rates(a=9))
    drafts = warehouse.query("SELECT name, record FROM streams_sinks WHERE name LIKE '%draft%'")
    assert not [draft for draft in drafts if project.name in draft["record"]]


def test_a_column_that_widens_keeps_views_and_indexes(warehouse):
    project, table = warehouse.project, warehouse.table
    warehouse.declare()
    run(project, [{"id": "a", "rate": 5, "later": None}])
    warehouse.query(f"CREATE VIEW {table}_v AS SELECT rate, later FROM {table}")
    warehouse.query(f"CREATE INDEX {table}_i ON {table} (rate)")
    warehouse.query(f"CREATE INDEX {table}_j ON {table} (later)")
    assert run(project, [{"id": "a", "rate": 5.5, "later": 5}]) == {}
    assert warehouse.query(f"SELECT * FROM {table}_v") == [{"rate": 5.5, "later": 5}]


@pytest.mark.slow
def test_a_view_keeps_its_grants_or_is_named(request, embedded):
    warehouse = warehouse_of(request, embedded, "postgres")
    table = warehouse.table
    warehouse.declare()
    run(embedded, rates(a=1))
    warehouse.query(f"CREATE VIEW {table}_v WITH (security_barrier) AS SELECT rate FROM {table}")
    warehouse.query(f"GRANT SELECT ON {table}_v TO PUBLIC; COMMENT ON VIEW {table}_v IS '5%'")
    warehouse.query(f"CREATE MATERIALIZED VIEW {table}_m AS SELECT rate + 1 AS n FROM {table}")
    assert run(embedded, rates(a=1.5)) == {}
    about = f"""SELECT relacl::text, reloptions, obj_description(oid) FROM pg_class
        WHERE relname = '{table}_v'"""
    before = warehouse.query(about)
    warehouse.declare(types={"rate": "text"})
    assert f"the view {table}_m" in run(embedded)["out"]
    assert (warehouse.rows(), len(warehouse.versions())) == (rates(a=1.5), 2)
    warehouse.query(f"DROP MATERIALIZED VIEW {table}_m")
    assert (run(embedded), warehouse.rows()) == ({}, rates(a="1.5"))
    assert warehouse.query(about) == before


def test_a_table_that_was_emptied_cut_or_edited_is_found_and_loaded_again(warehouse):
    project, table = warehouse.project, warehouse.table
    warehouse.declare(types={"at": "timestamp", "day": "date", "f": "float"})
    more = {"at": "2026-03-01T13:00:00.25+01:00", "day": "2026-03-01", "f": 0.1, "j": {"b": 1.10}}
    run(project, rates(a=1, b=2, z=0))
    run(project, [row | more | {"yes": True} for row in rates(a=1, b=2.5, c=3)])
    rows, versions = warehouse.rows(), warehouse.versions()
    assert wrong(project) == []
    for damage, found in [
        (f"DELETE FROM {table} WHERE id = 'b'", ("b", "lacks the row")),
        (f"INSERT INTO {table} (id) VALUES ('x')", (None, "has 1 rows that the ledger lacks")),
        (f"DELETE FROM {warehouse.history}", (None, "has 0 versions in its history, not 6")),
        (f"ALTER TABLE {table} DROP COLUMN yes", (None, "was dropped, or lacks a column")),
    ]:
        warehouse.query(damage)
        assert wrong(project) == [found]
        assert (run(project), warehouse.rows(), warehouse.versions()) == ({}, rows, versions)
    warehouse.query(f"UPDATE {table} SET rate = 7 WHERE id = 'c'")
    project.poll([*rates(a=5, b=2.5), rates(c=3)[0] | more | {"yes": True}])
    assert wrong(project) == [("c", "differs in rate")]


def test_an_idle_service_makes_a_dropped_table_again(lite, monkeypatch):
    monkeypatch.setattr(runner, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(runner, "_LINGER_SECONDS", 0.01)
    lite.declare()
    run(lite.project, rates(a=1, b=2))
    made = f"SELECT 1 FROM sqlite_master WHERE name = '{lite.table}'"
    with serving(lite.project):
        for damage in ("DELETE FROM", "DROP TABLE"):
            lite.query(f"{damage} {lite.table}")
            eventually(lambda: lite.query(made) and lite.rows() == rates(a=1, b=2))


def test_ordinary_work_is_never_taken_for_damage(lite, monkeypatch):
    monkeypatch.setattr(reload.Reload, "finish", lambda *_: pytest.fail("it was loaded again"))
    project = lite.project
    lite.declare()
    for polls in ([rates(a=1, b=1)], [rates(a=2), rates(a=2, b=2, c=1), rates(b=3)], [rates(a=1)]):
        for rows in polls:
            project.poll(rows)
        assert run(project) == {}
    project.call("ledger erase", "a")
    assert (run(project, rates(b=1)), run(project), lite.rows()) == ({}, {}, rates(b=1))


def test_a_new_epoch_keeps_the_old_rows_until_its_first_poll(lite):
    lite.declare()
    run(lite.project, rates(a=1, b=2))
    new_epoch(lite.project)
    assert "until every scope" in run(lite.project)["out"]
    assert (lite.rows(), "sink_failing" in findings(lite.project)) == (rates(a=1, b=2), True)
    assert (run(lite.project, rates(b=3)), lite.rows()) == ({}, rates(b=3))
    assert lite.versions() == [("a", 1, False), ("b", 2, False), ("b", 3, True)]


@pytest.mark.parametrize("late", [False, True])
def test_duckdb_keeps_numbers_that_its_decimal_is_too_short_for(request, embedded, late):
    warehouse = warehouse_of(request, embedded, "duckdb")
    warehouse.table = "mirror.t"  # as the file is named
    warehouse.declare()
    if late:
        run(embedded, rates(a=9.5, b=10.5))
    source = rates(a=9.5, b=10.5, c=0.0003333333333333333)
    assert (run(embedded, source), run(embedded), warehouse.rows()) == ({}, {}, source)


def test_the_types_that_a_source_declares_reach_the_table(request, embedded):
    warehouse = warehouse_of(request, embedded, "duckdb")
    warehouse.declare(tables='[transform]\nrename = { d = "day" }\n')
    embedded.file.write_text(embedded.file.read_text().replace("rows.jsonl", "rows.parquet"))
    row = {"id": 1, "d": datetime.date(2026, 3, 1), "price": Decimal("1.10"), "f": 0.5}
    table = pyarrow.Table.from_pylist([row]).append_column("n", pyarrow.nulls(1, pyarrow.int32()))
    pyarrow.parquet.write_table(table, embedded.folder / "rows.parquet")
    embedded.call("run", "--once")
    described = warehouse.query(f"DESCRIBE {warehouse.table}")
    assert {column["column_name"]: column["column_type"] for column in described} == {
        "id": "BIGINT",
        "day": "DATE",
        "price": "DECIMAL(38,18)",
        "f": "DOUBLE",
        "n": "BIGINT",
    }


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_a_row_that_is_too_wide_is_refused_with_its_width(request, embedded, kind):
    warehouse = warehouse_of(request, embedded, kind)
    warehouse.declare(history=False)
    wide = {"id": "a"} | {f"f{n}": f"{n * 7919:020}" for n in range(450)}
    assert "451 columns is too wide" in run(embedded, [wide])["out"]
    assert (run(embedded, rates(a=1)), warehouse.rows()[0]["rate"]) == ({}, 1)


@pytest.mark.slow
def test_a_nul_in_jsonb_is_named(request, embedded):
    warehouse = warehouse_of(request, embedded, "postgres")
    warehouse.declare()
    assert run(embedded, rates(a=["\\u0000"])) == {}
    assert "NUL" in run(embedded, rates(a=["\0"]))["out"]


@pytest.mark.slow
def test_connecting_takes_no_lock_that_a_vacuum_holds(request, embedded):
    warehouse = warehouse_of(request, embedded, "postgres")
    warehouse.declare()
    run(embedded, rates(a=1))
    with psycopg.connect(warehouse.url) as vacuum:
        vacuum.execute(f"LOCK {warehouse.history} IN SHARE UPDATE EXCLUSIVE MODE")
        assert run(embedded, rates(a=2)) == {}


def test_another_feeds_table_is_one_finding_which_check_gives_too(embedded):
    embedded.configure(sink(type="sql", url="sqlite:///mirror.db", table="t"))
    run(embedded, rates(a=1))
    first, embedded.name = embedded.name, f"{embedded.name}-2"
    embedded.configure(sink(type="sql", url="sqlite:///mirror.db", table="t"))
    assert f"belongs to the feed {first}" in run(embedded, rates(a=1))["out"]
    assert list(findings(embedded)) == ["sink_failing"]
    done = embedded.call("check", status=2)
    assert f"belongs to the feed {first}" in " ".join((done.stdout + done.stderr).split())
