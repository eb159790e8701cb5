"""Findings that outlast the poll which gave cause for them."""

import threading
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest
from harness import counts

from streams.admin import erase as erasing
from streams.admin.reconcile import reconcile
from streams.core.errors import StreamsError, Unavailable
from streams.core.health import moment_text
from streams.core.protocol.erasure import Exclusion
from streams.core.rows.instants import time_text
from streams.modes.embedded import snapshot_log
from streams.monitor.watcher import Watcher
from streams.queries.export import Export
from streams.stages.differ import in_process
from streams.stages.poller import poll as poll_module
from streams.stages.poller.kept_out import KeptOut
from streams.store.ledger import entries, polls


def codes(project):
    return [finding.code for finding in Watcher(project.feed, project.mode).look().findings]


def poll_shifted(project, rows, days):
    """Poll under a clock that is wrong by so many days."""
    now = datetime.now(UTC) + timedelta(days=days)

    class Clock(datetime):
        @classmethod
        def now(cls, _zone):
            return now

    with (
        patch.object(poll_module, "datetime", Clock),
        patch.object(in_process.InProcessPoll, "_now_ms", lambda _: round(now.timestamp() * 1000)),
    ):
        project.poll(rows)


def exported(project, as_of):
    with project.database() as database:
        return len(Export(database, project.epoch(), as_of))


def rows(count):
    return [{"id": number} for number in range(count)]


def test_a_cursor_feeds_quarantined_row_is_a_finding_until_delivered_or_dismissed(embedded):
    (embedded.folder / "schema.json").write_text('{"properties": {"n": {"minimum": 0}}}')
    embedded.configure('[cursor]\norder = "at"', top='schema = "schema.json"')
    bad = [{"id": 1, "at": 1, "n": -1}, {"id": 2, "at": 2, "n": -1}]
    embedded.poll(bad)
    embedded.poll([{"id": 1, "at": 3, "n": 1}])
    assert codes(embedded) == ["rows_quarantined"]
    found = reconcile(embedded.feed, embedded.mode, threading.Event(), documents=False).summary()
    assert (found["ok"], found["undelivered"]) == (False, 1)
    assert embedded.results("quarantine dismiss", 2, "--reason", "a test")[0]["dismissed"] == 1
    embedded.poll(bad[1:])
    assert codes(embedded) == []
    embedded.poll([{"id": 2, "at": 4, "n": -2}])
    assert codes(embedded) == ["rows_quarantined"]


def test_a_row_that_a_stalled_poll_brings_back_reopens_its_erasure(embedded):
    def stalled_poll():  # it asked what is kept out before the erasure began
        with patch.object(KeptOut, "read_erased", lambda _: None):
            embedded.poll([{"id": 1, "name": "Ada"}])

    def erase():
        return erasing.erase(embedded.feed, embedded.mode, key, threading.Event())

    key = Exclusion("", {"id": "1"})
    stalled_poll()
    with (
        patch.object(erasing, "_delete_for_subscribers", lambda *_: True),
        pytest.raises(StreamsError, match="delivered the row since: run this again"),
    ):
        erase()
    assert erase().finished
    assert codes(embedded) == []
    stalled_poll()
    assert codes(embedded) == ["erasure_unfinished"]
    assert erase().deleted
    assert codes(embedded) == []


def test_a_poll_dated_tomorrow_hides_neither_rows_nor_a_dead_poller(embedded):
    embedded.configure(top='every = "1s"')
    poll_shifted(embedded, rows(1), -1)
    poll_shifted(embedded, rows(2), 1)
    assert exported(embedded, time_text(datetime.now(UTC))) == 2
    assert sorted(codes(embedded)) == ["clock_wrong", "poller_dead"]


@pytest.mark.parametrize(("days", "as_of"), [((-5, -1, -3, 0), -2), ((-5, -4, -9, 0), -4.5)])
def test_a_misdated_poll_is_placed_by_its_neighbours(embedded, days, as_of):
    for count, shift in enumerate(days, 1):
        poll_shifted(embedded, rows(count), shift)
    time = moment_text(datetime.now(UTC).timestamp() + as_of * 86_400)
    assert exported(embedded, time) == (3 if as_of == -2 else 1)


def test_status_says_that_the_ledger_is_behind_the_topic(kafka):
    kafka.configure("[topics]\npartitions = 1")
    kafka.poll(rows(5))
    with patch.object(entries, "head_seqs", lambda *_: [2]):
        assert "ledger_behind" in codes(kafka)
    assert "ledger_behind" not in codes(kafka)


def test_an_altered_document_is_logged_and_a_finding(embedded, caplog):
    (embedded.folder / "deed.txt").write_text("abc")
    embedded.configure('[documents]\nfield = "file"\nfolder = "."\nstore = "store"')
    embedded.poll([{"id": 1, "file": "deed.txt"}])
    stored = embedded.folder / "store" / embedded.ledger()[0].document.place
    stored.write_text("forged")
    assert counts(embedded.poll()) == {"unchanged": 1}
    assert (stored.read_text(), codes(embedded)) == ("abc", ["document_altered"])
    assert [record.event for record in caplog.records].count("document.altered") == 1


def test_an_embedded_poll_that_died_among_its_deletes_is_reported(embedded):
    embedded.poll(rows(2500))
    embedded.configure('[policy]\nignore = ["at"]')
    write = snapshot_log._LedgerStore.write

    def die_at_the_last(store, step, unfinished):
        if step.report:
            raise Unavailable("killed")
        write(store, step, unfinished)

    dying = patch.object(snapshot_log._LedgerStore, "write", die_at_the_last)
    with dying, pytest.raises(Unavailable):
        embedded.poll(rows(1), allow_deletes=True)
    last = embedded.ledger()[-1]
    with embedded.database() as database:
        assert database.query("SELECT 1 FROM policies WHERE id = ?", last.policy_id)
        embedded.configure()
        assert embedded.poll(allow_deletes=True)["deleted"] == 499
        (report,) = polls.of_polls(database, [last.poll_id])
    assert (report.outcome, report.counts.deleted) == ("superseded", 2000)
