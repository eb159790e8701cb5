"""Cursor feeds, against a table that gives the rows beyond the cursor."""

import json
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from harness import counts

from streams.core.errors import PollFailed, Unavailable
from streams.core.protocol.messages import Rows, Stamp
from streams.feed.source_settings import Cursor
from streams.stages.poller.cursor_poll import Bookmark, set_back
from streams.store.tables.scopes import ScopeRecord

QUERY = "SELECT * FROM records WHERE at > :cursor ORDER BY at"
CURSOR = '[cursor]\norder = "at"\ndeleted = "gone"\nstart = "2000-01-01"\n'


def at(hour):
    return f"2026-03-01T{hour:02}:00:00Z"


class Repository:
    def __init__(self, project, tables=""):
        self._path = project.folder / "source.db"
        source = f'[source]\ntype = "sql"\nurl = "sqlite:///{self._path}"\nquery = "{QUERY}"'
        project.configure(CURSOR + tables, source=source)
        self._run("CREATE TABLE records (id PRIMARY KEY, at, text, gone)")

    def put(self, key, hour, text="", gone=0):
        self._run("REPLACE INTO records VALUES (?, ?, ?, ?)", key, at(hour), text, gone)

    def _run(self, sql, *values):
        with closing(sqlite3.connect(self._path)) as connection, connection:
            connection.execute(sql, values)


def test_rows_that_share_the_last_time_are_not_skipped(project):
    source = Repository(project)
    for key, hour in ((1, 1), (2, 2), (3, 3)):
        source.put(key, hour)
    assert counts(project.poll()) == {"new": 3}
    source.put(4, 3)
    assert counts(project.poll()) == {"new": 1, "duplicates": 1}


@pytest.mark.parametrize(("setting", "late"), [("", 1), ("recheck_every = false", 0)])
def test_a_row_that_commits_late_comes_with_the_daily_recheck(project, monkeypatch, setting, late):
    source = Repository(project, setting)
    for hour in (10, 11, 12):
        source.put(hour, hour)
    project.poll()
    source.put(1, 9)
    assert project.poll()["new"] == 0
    tomorrow = SimpleNamespace(time=lambda: time.time() + 86_400)
    monkeypatch.setattr("streams.stages.poller.cursor_poll.time", tomorrow)
    assert project.poll()["new"] == late
    assert counts(project.poll()) == {"duplicates": 1}


@pytest.mark.parametrize(
    ("cursor", "earlier"),
    [
        ("2026-03-01T11:00:00+01:00", "2026-02-27T11:00:00+01:00"),
        ("2026/03/01 11:00", "2026/02/27 11:00"),
        ("1772362800000", "1772190000000"),
        ("2000-01-02", "2000-01-01"),
        ("1 March 2026", "2000-01-01"),
    ],
)
def test_a_recheck_begins_two_days_back_in_the_sources_spelling(cursor, earlier):
    start = "2000-01-01" if "-" in earlier else None
    assert set_back(cursor, Cursor(order="at", start=start), None) == earlier


def test_deletes_come_from_the_flag_and_drift_is_quarantined(project):
    source = Repository(project)
    source.put(1, 1)
    source.put(2, 2, "first")
    project.poll()
    source.put(1, 3, gone=1)
    source.put(2, 2, "altered")
    assert counts(project.poll()) == {"deleted": 1, "quarantined": 1}
    assert [delta.order for delta in project.ledger() if delta.op == "deleted"] == [at(3)]
    assert "drift" in project.results("quarantine list")[0]["reason"]


def test_a_crash_before_the_cursor_is_stored_adds_no_delta(project, monkeypatch):
    source = Repository(project)
    for key in range(1, 4):
        source.put(key, key)

    def crash(*_, **__):
        raise Unavailable("crashed")

    with monkeypatch.context() as patch:
        patch.setattr(ScopeRecord, "save", crash)
        with pytest.raises(Unavailable):
            project.poll()
    assert counts(project.poll()) == {"duplicates": 3}
    assert len(project.ledger()) == 3


def test_a_repeated_page_cannot_turn_time_back(embedded):
    embedded.configure(CURSOR)
    embedded.poll([{"id": 1, "at": "2026-03-01T12:00:00+00:00", "text": "later"}])
    earlier = {"id": 1, "at": "2026-03-01T13:00:00+02:00", "text": "earlier"}
    assert counts(embedded.poll([earlier])) == {"duplicates": 1}


def test_a_released_keys_latest_row_comes_although_the_cursor_has_passed(project):
    source = Repository(project)
    project.database().close()
    project.call("hold add", 1, "--reason", "sealed")
    for hour in (1, 2):
        source.put(1, hour, f"draft {hour}")
        assert project.poll()["held"] == 1
    source.put(2, 3)
    source.put(3, 4)
    project.poll()
    project.call("hold release", 1, "--reason", "unsealed")
    assert counts(project.poll()) == {"new": 1, "duplicates": 1}
    assert [json.loads(d.after)["text"] for d in project.ledger() if d.key["id"] == "1"] == [
        "draft 2"
    ]
    assert counts(project.poll()) == {"duplicates": 1}


def test_a_poll_that_has_lost_its_scope_leaves_the_parked_rows_alone(project):
    Repository(project)
    project.poll()
    with project.database() as database:
        stalled, later = (ScopeRecord(database, project.epoch(), "") for _ in range(2))
        stalled.claim("stalled", at(1))
        later.claim("later", at(2))
        later.park(b"key", b"newer")
        with pytest.raises(PollFailed, match="taken the scope over"):
            stalled.park(b"key", b"older")
        with pytest.raises(PollFailed, match="taken the scope over"):
            stalled.unpark(b"key")
        assert list(later.parked()) == [b"newer"]


def test_a_failed_document_is_tried_again_although_the_cursor_has_passed(project):
    (project.folder / "files").mkdir()
    source = Repository(project, '[documents]\nfield = "text"\nfolder = "files"\nstore = "store"')
    source.put(1, 1, "deed.txt")
    source.put(2, 2)
    source.put(3, 3)
    assert counts(project.poll()) == {"new": 2, "quarantined": 1}
    (project.folder / "files/deed.txt").write_text("abc")
    assert counts(project.poll()) == {"new": 1, "duplicates": 1}
    (document,) = (delta.document for delta in project.ledger() if delta.document)
    assert (document.size, document.payload_sha256[:8]) == (3, "ba7816bf")
    assert project.results("quarantine list") == []


def test_rows_out_of_order_move_the_cursor_only_at_the_end():
    bookmark = Bookmark(Cursor(order="at"), "0", None, 0)
    bookmark.watch(Rows("", [], [], dict(enumerate(Stamp(order=n) for n in ("9", "10", "5")))))
    assert (bookmark.after_page(None, is_sorted=True), bookmark.at_end()) == ("0", "9")


def test_an_order_that_is_no_time_does_not_hide_later_changes(embedded):
    embedded.configure('[cursor]\norder = "at"')
    assert counts(embedded.poll([{"id": 1, "at": "0000-00-00"}])) == {"quarantined": 1}
    assert counts(embedded.poll([{"id": 1, "at": at(1)}])) == {"new": 1}
