"""A removed feed keeps a ledger that can be erased from, and a new epoch brings it back."""

import threading

import pytest
from faults.scenes import publish
from harness import counts

from streams.admin import feed_life as removing
from streams.admin.erase import erase
from streams.admin.feed_life import begin_epoch
from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.erasure import Exclusion

ROWS = [{"id": number, "name": "private"} for number in range(3)]


def remove(project, **more):
    mode = project.mode
    with mode.open_database() as database:
        removing.remove_feed(project.feed, mode, database, threading.Event(), **more)


def test_a_removed_feed_can_be_removed_again_erased_from_and_begun_anew(project):
    project.poll(ROWS)
    remove(project)
    remove(project)
    with pytest.raises(SettingsError, match="was removed"):
        project.poll()
    erased = erase(project.feed, project.mode, Exclusion("", {"id": "1"}), threading.Event())
    assert (erased.entries, erased.finished) == (1, True)
    assert sum("private" in delta.after for delta in project.ledger()) == 2

    begin_epoch(project.feed, project.mode, force=False)
    assert counts(project.poll())["new"] == 2
    with project.database() as database:
        assert removing.plan_removal(project.feed, project.mode, database).ledger_entries == 5


def test_polls_that_are_not_in_the_ledger_are_given_up_only_by_force(kafka, monkeypatch):
    publish(kafka, ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(removing, "WAIT_SECONDS", 1)
        with pytest.raises(StreamsError, match="paused, and not removed"):
            remove(kafka)
    assert len(kafka.mode.admin.describe(kafka.name)) == 4
    remove(kafka, force=True)
    assert kafka.mode.admin.describe(kafka.name) == {}
