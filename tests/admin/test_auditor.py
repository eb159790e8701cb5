"""The service that verifies all the time."""

import sqlite3
import threading
import time
from contextlib import closing

import pytest
from delivery.subscribers.reading import rows
from harness import eventually

import streams
from streams.admin.auditor import Checks
from streams.monitor.ledger_facts import stale_head
from streams.runtime.services import Launch
from streams.stages.poller.poll import PollOptions
from streams.store.audit import heads
from streams.store.audit.verify import verify
from streams.store.ledger import findings

HOUR = 3600


@pytest.fixture
def database(embedded):
    with embedded.database() as database:
        yield database


def checks(project, database):
    launch = Launch(
        feed=project.feed, mode=project.mode, stop=threading.Event(), options=PollOptions()
    )
    return Checks(launch, database)


def standing(project, database):
    return {it.code: it.cause for it in findings.standing(database, project.name)}


def tamper(project, sql):
    with closing(sqlite3.connect(project.folder / "home/streams.db")) as raw:
        for (name,) in raw.execute(
            "SELECT name FROM sqlite_master WHERE type = 'trigger'"
        ).fetchall():
            raw.execute(f"DROP TRIGGER {name}")
        raw.executescript(sql)


def test_an_old_entry_is_reached_at_the_bounded_rate_across_restarts(embedded, database):
    embedded.configure('[audit]\nentries_per_second = 2\nheads = "heads"')
    embedded.poll(rows(10))
    tamper(embedded, "UPDATE stored_entries SET after = after || ' ' WHERE seq = 9")
    for _ in range(2):
        checks(embedded, database).turn(HOUR)
        assert not standing(embedded, database)
    auditor = checks(embedded, database)
    auditor.turn(HOUR)
    assert "seq 9" in standing(embedded, database)["ledger_broken"]
    auditor.turn(3 * HOUR)
    assert len(list(embedded.folder.glob("heads/*/*.json"))) == 1  # none of a broken ledger

    tamper(embedded, "UPDATE stored_entries SET after = trim(after)")
    for _ in range(6):
        auditor.turn(5 * HOUR)
    assert not standing(embedded, database)


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE stored_entries SET op = 'new' WHERE seq = 5",
        "DELETE FROM stored_entries WHERE seq > 2",
        "UPDATE stored_entries SET after = NULL WHERE seq = 6",
    ],
)
def test_new_entries_are_verified_as_they_come(embedded, database, sql):
    embedded.poll(rows(3))
    auditor = checks(embedded, database)
    auditor.turn(HOUR)
    embedded.poll(rows(3, value=1))
    assert not standing(embedded, database)
    tamper(embedded, sql)
    auditor.turn(HOUR + 2)
    assert "ledger_broken" in standing(embedded, database)


def test_heads_are_written_on_schedule_and_a_stale_one_is_a_finding(embedded, database):
    address = f"file://{embedded.folder}/kept"
    embedded.configure(f'[audit]\nheads = "{address}"\nheads_every = "10m"')
    embedded.poll(rows(3))
    auditor = checks(embedded, database)
    for minutes in (0, 5, 11):
        auditor.turn(HOUR + 60 * minutes)
    kept = [heads.read(path) for path in embedded.folder.glob("kept/*/*.json")]
    assert len(kept) == 2
    assert verify(database, embedded.name, kept).ok
    last = findings.last_audits(database, embedded.name)
    assert not list(stale_head(embedded.feed, last, 0, HOUR + 60 * 30))
    status = streams.status(embedded.file, connections=embedded.connections)
    assert [finding.code for finding in status.findings] == ["head_stale"]


def test_only_a_discrepancy_that_outlasts_a_poll_is_a_finding(embedded, database):
    embedded.configure('[audit]\nreconcile_every = "1d"', top='every = "1ms"')
    embedded.poll(rows(30))
    auditor = checks(embedded, database)
    for value in (1, 2):  # the source is always ahead of the ledger
        embedded.poll()
        embedded.write(rows(30, value=value))
        auditor.turn(time.time())
        assert not standing(embedded, database)
    embedded.poll()
    assert embedded.poll(rows(3, value=2))["deletes_withheld"]
    auditor.turn(later := time.time() + 25 * HOUR)
    auditor.turn(later + 1)
    assert standing(embedded, database)["discrepancy"].startswith("extra")
    assert findings.last_audits(database, embedded.name)["reconcile"].result["extra"] == 27


def test_run_starts_it(embedded):
    embedded.configure('[audit]\nheads = "heads"', top='every = "1s"')
    embedded.poll(rows(1))
    service = embedded.start("run")
    eventually(lambda: list(embedded.folder.glob("heads/*/*.json")))
    assert service.stop() == 0
