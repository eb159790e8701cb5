"""Scopes that follow another feed's keys."""

from contextlib import closing

import pytest
from harness import Project, counts, eventually

from streams.admin.feed_life import begin_epoch
from streams.core.errors import SettingsError
from streams.store.tables import scopes

DETAIL = '[source]\ntype = "file"\npath = "{scope}.jsonl"\n'


@pytest.fixture
def hotels(embedded):
    yield from leader(embedded)


def leader(project, more=""):
    (folder := project.folder / "hotels").mkdir()
    with closing(Project(folder, project.settings)) as hotels:
        project.configure(
            f'[scopes]\nfeed = "{hotels.name}"\n{more}', source=DETAIL, top='every="1s"'
        )
        for name in "ab":
            project.write([{"id": n, "at": n} for n in range(20)], f"{name}.jsonl")
        yield hotels


def polled(project):
    with project.database() as database:
        return list(scopes.polled(database, project.epoch()))


def test_a_deleted_key_takes_its_scopes_rows_but_for_a_held_one(project):
    for hotels in leader(project):
        hotels.poll([{"id": "a"}, {"id": "b"}, {"id": "no\nname"}])
        assert counts(project.poll()) == {"new": 40}
        project.call("hold add", "7", "--scope", "b", "--reason", "a case")
        hotels.poll([{"id": "a", "stars": 4}])
        (project.folder / "b.jsonl").unlink()
        assert counts(project.poll()) == {"unchanged": 20, "deleted": 19, "deletes_held": 1}
        project.call("hold release", "7", "--scope", "b", "--reason", "closed")
        assert counts(project.poll()) == {"unchanged": 20, "deleted": 1}
        assert (project.poll()["polls"], polled(project)) == (1, ["a"])


def test_a_cursor_scope_that_comes_back_is_read_from_its_start(embedded):
    for hotels in leader(embedded, '[cursor]\norder = "at"'):
        for listed, expected in (("ab", {"new": 40}), ("a", {"deleted": 20}), ("ab", {"new": 20})):
            hotels.poll([{"id": name} for name in listed])
            assert counts(embedded.poll()).items() >= expected.items()


def test_only_a_delete_ends_a_scope(embedded, hotels):
    with pytest.raises(SettingsError, match="run that feed first"):
        embedded.poll()
    hotels.poll([{"id": "a"}, {"id": "b"}])
    embedded.poll()
    assert hotels.poll([])["deletes_withheld"]
    assert counts(embedded.poll()) == {"unchanged": 40}

    hotels.configure(key=("chain", "id"))
    begin_epoch(hotels.feed, hotels.mode, force=False)
    hotels.poll([{"chain": 1, "id": "a"}, {"chain": 2, "id": "a"}])
    with pytest.raises(SettingsError, match="set `field`"):
        embedded.poll()
    embedded.file.write_text(embedded.file.read_text() + 'field = "id"')
    hotels.poll([{"chain": 2, "id": "a"}])
    assert counts(embedded.poll()) == {"unchanged": 20}


def test_a_service_follows_keys_as_they_come_and_go(embedded, hotels):
    hotels.poll([{"id": "a"}])
    service = embedded.start("run")
    eventually(lambda: service.events("poll.changed"))
    hotels.poll([{"id": "b"}])
    eventually(lambda: len(embedded.ledger()) == 60 and polled(embedded) == ["b"])
    assert service.stop() == 0
