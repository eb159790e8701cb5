"""A large file whose bytes have not changed is hashed, and not read."""

import os

import pytest
from harness import counts

from streams.sources import file

ROWS = [{"id": number, "rate": 1} for number in range(30)]


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(file, "BYTES_MIN", 0)


def told(report):
    return report["outcome"], counts(report)


def test_its_rows_count_as_unchanged(project):
    project.poll(ROWS)
    assert told(project.poll(ROWS)) == ("not_modified", {"unchanged": 30})


def test_an_edit_that_keeps_the_size_and_the_time_is_found(embedded):
    embedded.poll(ROWS)
    assert told(embedded.poll()) == told(embedded.poll()) == ("not_modified", {"unchanged": 30})
    file = embedded.folder / "rows.jsonl"
    before = file.stat()
    file.write_text(file.read_text().replace('"rate": 1', '"rate": 2', 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert told(embedded.poll()) == ("finished", {"changed": 1, "unchanged": 29})


@pytest.mark.parametrize("odd", [ROWS[0], {"no": "key"}])
def test_rows_that_were_set_aside_are_reported_again(embedded, odd):
    embedded.poll([*ROWS, odd])
    report = embedded.poll()
    assert (report["outcome"], report["duplicates"] + report["quarantined"]) == ("finished", 1)


def test_withheld_deletes_can_still_be_allowed(embedded):
    embedded.poll(ROWS)
    assert embedded.poll(ROWS[:2])["deletes_withheld"]
    assert embedded.poll()["deletes_withheld"]
    assert embedded.poll(allow_deletes=True)["deleted"] == 28


def test_it_is_read_under_other_settings_and_once_a_day(embedded, monkeypatch):
    embedded.poll(ROWS)
    embedded.configure('[policy]\nignore = ["rate"]')
    assert embedded.poll()["outcome"] == "finished"
    monkeypatch.setattr(file, "SECONDS_MAX", 0)
    assert embedded.poll()["outcome"] == "finished"
