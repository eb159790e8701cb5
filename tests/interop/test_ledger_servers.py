"""The ledger on the oldest PostgreSQL that we support, and behind PgBouncer."""

import psycopg
import pytest
from faults.scenes import await_history, rows
from harness import ROOT

from ops.servers import Postgres
from ops.servers.pgbouncer import PgBouncer
from streams.core.errors import SettingsError
from streams.store.db import postgres_connection


@pytest.fixture
def start(tmp_path):
    started = []

    def one(version=None):
        started.append(Postgres(tmp_path / "postgres", version))
        started[-1].start()
        return started[-1]

    yield one
    for server in started:
        server.erase()


def does_the_main_job(project, url):
    project.settings["STREAMS_DATABASE_URL"] = url
    project.poll(rows(0))
    project.poll(rows(1))
    await_history(project, 0, 1)
    project.call("hold add", 1, "--reason", "a case")
    assert project.poll([*rows(1)[2:], "not JSON"], allow_deletes=True)["deleted"] == 1
    assert project.results("ledger verify")[0]["entries"] == 41
    assert len(project.call("export").stdout.splitlines()) == 19
    [status] = project.results("status", status=3)
    assert [finding["code"] for finding in status["findings"]] == ["rows_quarantined"]
    with project.database() as one, project.database() as other, one.lease("a", 60) as ours:
        assert (ours, other.is_leased("a"), other.is_leased("b")) == (True, True, False)


def test_postgresql_13(kafka, start):
    server = start(13)
    does_the_main_job(kafka, server.url)
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute((ROOT / "ops/grants.sql").read_text())


def test_postgresql_12_is_refused(kafka, start):
    kafka.settings["STREAMS_DATABASE_URL"] = start(12).url
    with pytest.raises(SettingsError, match="PostgreSQL 12, and the ledger needs 13"):
        kafka.poll(rows(0))


def test_pgbouncer_in_transaction_mode(kafka, start, tmp_path, monkeypatch):
    pooler = PgBouncer(tmp_path / "pgbouncer", start())
    pooler.start()
    try:
        does_the_main_job(kafka, pooler.url)
        with kafka.database() as database:
            monkeypatch.setattr(postgres_connection, "SILENCE_SECONDS", 1)
            assert database.query("SELECT 7 FROM pg_sleep(2.5)") == [(7,)]
    finally:
        pooler.kill()
