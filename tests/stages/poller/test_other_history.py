"""What the poller remembers is of another time, or of another source."""

import shutil

import pytest
from harness import counts

from streams.core.guard.deletes import UNFORESEEN
from streams.store.ledger import polls


def rows(count, first=0):
    return [{"id": number} for number in range(first, first + count)]


def back_up_memory(project):
    """Returns what puts the poller's memory back, as a restore of the ledger would."""
    with project.database() as database:
        (row,) = database.query("SELECT memory FROM scopes WHERE feed = ?", project.name)

    def restore():
        with project.database() as database:
            database.execute("UPDATE scopes SET memory = ? WHERE feed = ?", *row, project.name)

    return restore


def test_a_sample_of_an_older_state_allows_no_mass_delete(project, monkeypatch):
    project.poll(rows(20))
    restore = back_up_memory(project)
    project.poll(rows(200))
    restore()
    monkeypatch.setattr(polls, "has_later", lambda *_: False)  # the writer has not caught up
    report = project.poll(rows(19))
    assert (report["deleted"], report["missing"], report["reasons"]) == (0, 181, [UNFORESEEN])
    assert "90% of the known keys" in project.poll()["reasons"][0]
    assert counts(project.poll(rows(199))) == {"unchanged": 199, "deleted": 1}


def test_a_sample_is_drawn_again_once_the_ledger_knows_of_a_later_poll(embedded):
    embedded.poll(rows(20))
    restore = back_up_memory(embedded)
    embedded.poll(rows(200))
    restore()
    assert counts(embedded.poll(rows(180))) == {"unchanged": 180, "deleted": 20}


def test_two_sources_under_one_name_delete_nothing_of_each_other(embedded):
    embedded.write(rows(3, first=3), "other.jsonl")
    embedded.poll(rows(3))
    for path in ("other.jsonl", "rows.jsonl", "other.jsonl"):
        embedded.configure(source=f'[source]\ntype = "file"\npath = "{path}"')
        report = embedded.poll()
        assert (report["deleted"], report["missing"]) == (0, 3)
        assert "not the one that the last poll read" in report["reasons"][0]
    assert embedded.poll()["deleted"] == 3


@pytest.mark.parametrize(("carry", "deleted"), [(shutil.copytree, 0), (shutil.move, 1)])
def test_a_folder_that_was_moved_is_the_same_source(embedded, carry, deleted):
    first, second = embedded.folder / "first", embedded.folder / "second"
    first.mkdir()
    embedded.file = embedded.file.rename(first / "feed.toml")
    embedded.write(rows(3), "first/rows.jsonl")
    embedded.poll()
    carry(first, second)
    embedded.file = second / "feed.toml"
    embedded.write(rows(2), "second/rows.jsonl")
    assert embedded.poll()["deleted"] == deleted


def test_another_source_is_not_given_the_cursor(embedded):
    for name, first in (("old", 100), ("new", 1)):
        module = f"{name}_{embedded.name[5:]}"
        (embedded.folder / f"{module}.py").write_text(
            "def rows(cursor):\n"
            f"    every = range({first}, {first + 5})\n"
            "    return [{'id': n} for n in every if n > int(cursor or 0)]"
        )
        source = f'[source]\ntype = "python"\nfunction = "{module}:rows"'
        embedded.configure('[cursor]\norder = "id"', source=source)
        assert counts(embedded.poll()) == {"new": 5}
