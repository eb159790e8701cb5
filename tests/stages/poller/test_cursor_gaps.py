"""A cursor skips no row: late commits, dates in the future, pages out of order."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from harness import counts

from streams.core.errors import SettingsError
from streams.core.protocol.messages import Rows, Stamp
from streams.feed.source_settings import Cursor
from streams.stages.poller.cursor_poll import Bookmark
from streams.store.tables.scopes import ScopeRecord

SOURCE = '[source]\ntype = "python"\nfunction = "{module}:rows"\n'
MODULE = """
import json, pathlib

def rows(cursor):
    for row in map(json.loads, (pathlib.Path(__file__).parent / "rows.jsonl").open()):
        if row == "fail":
            raise ConnectionError("the source went away")
        if cursor is None or row["at"] > cursor:
            yield row
"""
NOW = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()


def feed(project, settings=""):
    module = project.name.replace("-", "_")
    (project.folder / f"{module}.py").write_text(MODULE)
    project.configure(f'[cursor]\norder = "at"\n{settings}', source=SOURCE.format(module=module))
    return project


def row(key, at):
    return {"id": key, "at": at if len(at) > 8 else f"2026-03-01T{at}Z"}


def delivered(project):
    return sorted(int(delta.key["id"]) for delta in project.ledger())


def cursor_after(orders, lookback=None, start=None):
    bookmark = Bookmark(Cursor(order="at", lookback=lookback), start, "dmy", NOW)
    bookmark.watch(Rows("", [], [], {n: Stamp(order=str(at)) for n, at in enumerate(orders)}))
    return bookmark.at_end()


def test_a_row_that_commits_late_arrives(embedded):
    rows = [row(0, "09:00:00"), row(2, "10:00:02"), row(3, "10:00:03")]
    feed(embedded).poll(rows)
    assert counts(embedded.poll([*rows, row(1, "10:00:01")])) == {"new": 1, "duplicates": 2}


@pytest.mark.parametrize(
    ("orders", "lookback", "cursor"),
    [
        (["1 Mar 2026 9:58", "1 Mar 2026 9:59", "1 Mar 2026 10:00"], None, "1 Mar 2026 9:58"),
        (["2026-03-01 09:00", "2026-03-01 09:30", "2026-03-01 10:00"], "45m", "2026-03-01 09:00"),
        (["2026-03-01 10:00:01", "2026-03-01 10:00:02"], "0s", "2026-03-01 10:00:01"),
        (["2026-03-01 11:00", "2026-03-01 20:00", "2026-03-01 21:00"], None, "2026-03-01 11:00"),
        (["2026-02-27", "2026-02-28"], None, "2026-02-27"),
        ([7, 8, 9, 10], None, "9"),
        ([7, 8, 9, 10], 2, "7"),
        ([1772300000, 1772300100, 1772300110], None, "1772300000"),
        ([1772300000000, 1772300100000, 1772300200000], "2m", "1772300000000"),
        (["1e999999999", 1, 2], None, "2"),
    ],
)
def test_the_cursor_is_a_value_that_the_source_gave_before_the_lookback(orders, lookback, cursor):
    assert cursor_after(orders, lookback) == cursor


def test_a_long_lookback_over_many_rows_never_goes_too_far():
    assert 49_000 < int(cursor_after(range(100_000), 50_000)) < 49_999
    assert cursor_after([5, 6], start="5") == cursor_after([2, 3], start="5") == "5"


def test_a_lookback_that_is_no_duration_is_refused(embedded):
    with pytest.raises(SettingsError, match="lookback"):
        feed(embedded, 'lookback = "soon"').poll([])


def test_a_time_far_ahead_is_quarantined_and_hides_nothing(embedded):
    rows = [row(1, "10:00:00"), row(2, "2062-03-01T00:00:00Z"), row(3, "2062-03-02T00:00:00Z")]
    report = feed(embedded).poll(rows)
    assert counts(report) == {"new": 1, "quarantined": 2}
    assert "more than a day ahead" in report["reasons"][0]
    embedded.poll([rows[0], row(2, "11:00:00"), rows[2], row(4, "11:00:00")])
    assert delivered(embedded) == [1, 2, 4]


def test_a_cursor_that_an_older_release_stored_far_ahead_is_dropped(embedded):
    feed(embedded).poll([row(1, "10:00:00")])
    with embedded.database() as database:
        record = ScopeRecord(database, embedded.epoch(), "")
        memory = record.claim("older", record.polled_at())
        memory.cursor = "2062-03-01T00:00:00Z"
        record.save(memory, settled=True)
    assert counts(embedded.poll([row(2, "11:00:00")])) == {"new": 1}


@pytest.mark.parametrize(("settings", "read_again"), [("", True), ("sorted = true", False)])
def test_a_failed_poll_moves_the_cursor_only_if_the_source_is_sorted(
    embedded, settings, read_again
):
    start = datetime(2026, 3, 1, tzinfo=UTC)
    first = [row(n, (start + timedelta(minutes=n)).isoformat()) for n in range(1, 1201)]
    assert feed(embedded, settings).poll([*first, json.dumps("fail")])["outcome"] == "failed"
    embedded.poll([*first, row(0, start.isoformat())])
    assert (0 in delivered(embedded)) == read_again
