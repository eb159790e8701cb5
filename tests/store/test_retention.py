"""What an idle feed, and a row that stays bad, add to the ledger."""

import time

import pytest
from delivery.subscribers.reading import rows

from streams.queries.history import whole_history
from streams.store.ledger import polls
from streams.store.tables import quarantine, retention


@pytest.fixture(autouse=True)
def _few_recent_polls(monkeypatch):
    monkeypatch.setattr(retention, "RECENT_POLLS", 2)


def reports(project):
    with project.database() as database:
        return polls.where(database, "feed = ? ORDER BY finished_at", project.name)


def subjects(project):
    with project.database() as database:
        return list(quarantine.subjects(database, project.epoch()))


def last_seen(project, key):
    with project.database() as database:
        return list(whole_history(database, project.epoch(), "", {"id": key}))[-1].last_seen_at


def test_idle_polls_and_bad_rows_do_not_pile_up(project):
    project.configure("[topics]\npartitions = 2")
    for _ in range(10):
        project.poll([*rows(3), "{bad", {"no": "key"}])
    # The first load, the latest few, and perhaps the last of an hour.
    assert len({report.poll_id for report in reports(project)}) <= 7
    assert reports(project)[0].counts.new + reports(project)[1].counts.new == 3
    assert [(it.times, it.first_at < it.last_at) for it in subjects(project)] == [(10, True)] * 2


def test_past_the_retention_only_what_proves_last_seen_stays(embedded):
    embedded.configure('[ledger]\npolls_retention = "1ms"\nquarantine_retention = "1ms"')
    embedded.poll([*rows(3), "{bad"])
    for _ in range(3):
        embedded.poll(rows(3))
    witness = reports(embedded)[-1]
    embedded.poll(rows(2))
    assert last_seen(embedded, "2") == witness.polled_at
    time.sleep(0.002)
    for _ in range(12):
        embedded.poll(rows(2))
    assert reports(embedded)[0] == witness
    assert len(reports(embedded)) <= 6
    assert last_seen(embedded, "2") == witness.polled_at
    assert last_seen(embedded, "1") == reports(embedded)[-1].polled_at
    assert not subjects(embedded)


def test_a_key_that_has_left_the_window_was_last_seen_within_it(embedded):
    embedded.configure('[window]\nfield = "id"\nfrom = "today"\n[ledger]\npolls_retention = "1ms"')
    for hour in (10, 11):
        embedded.poll([{"id": "2026-03-01"}], at=(last := f"2026-03-01T{hour}:00:00.000000Z"))
    with embedded.database() as database:  # as if they had been polled then
        database.execute("UPDATE polls SET record = json_remove(record, '$.backfilled_at')")
    for _ in range(8):
        embedded.poll([{"id": "2999-01-01"}])
    assert reports(embedded)[0].polled_at == last_seen(embedded, "2026-03-01") == last


def test_a_long_failure_does_not_remove_the_last_finished_poll(embedded):
    embedded.configure('[ledger]\npolls_retention = "1ms"\nquarantine_retention = "1ms"')
    embedded.poll([*rows(3), "{bad"])
    (finished,) = reports(embedded)
    (embedded.folder / "rows.jsonl").unlink()
    for _ in range(12):
        assert embedded.poll()["outcome"] == "failed"
    assert reports(embedded)[0] == finished
    assert len(subjects(embedded)) == 1


def test_a_poll_adds_a_bounded_number_of_rows(embedded, monkeypatch):
    monkeypatch.setattr(quarantine, "NEW_IN_A_POLL_MAX", 3)
    for _ in range(2):
        assert embedded.poll([*rows(1), *({"no": n} for n in range(9))])["quarantined"] == 9
    assert [subject.times for subject in subjects(embedded)] == [2, 2, 2]
