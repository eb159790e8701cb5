"""Positions, folders and clusters that belong to another history are noticed."""

import json
import shutil

import forked
import pytest
from harness import json_lines

import streams
from streams.admin.feed_life import begin_epoch
from streams.clients.kafka.topics import Admin
from streams.core.errors import SettingsError
from streams.queries.export import Export


def rows(*values):
    return [{"id": number, "value": value} for number, value in enumerate(values)]


def exported(project):
    with project.database() as database:
        return Export(database, project.epoch(), None).position.text


def read(project, start):
    options = {"start": start, "follow": False, "connections": project.connections}
    with streams.subscribe(project.name, **options) as subscription:
        return [delta.op for delta in subscription], subscription.position


def test_a_position_from_a_ledger_that_was_made_anew_is_refused(embedded):
    embedded.poll(rows("a", "b"))
    positions = exported(embedded), read(embedded, None)[1]
    shutil.rmtree(embedded.connections.home)
    embedded.poll(rows("a", "x", "c"))
    for position in positions:
        with pytest.raises(SettingsError, match="another history"):
            read(embedded, position)
    old = {"format": 1, "feed": embedded.name, "epoch": 1, "seqs": [2]}
    assert read(embedded, json.dumps(old))[0] == ["new"]


def test_a_position_from_before_a_restore_is_refused(embedded):
    home, backup = embedded.connections.home, embedded.folder / "backup"
    embedded.poll(rows("a"))
    shutil.copytree(home, backup)
    earlier = exported(embedded)
    embedded.poll(rows("b"))
    later = read(embedded, earlier)[1]
    shutil.rmtree(home)
    backup.rename(home)
    embedded.poll(rows("c", "d"))
    assert read(embedded, earlier)[0] == ["changed", "new"]
    with pytest.raises(SettingsError, match="another history"):
        read(embedded, later)


def test_another_cluster_is_refused_and_so_is_a_position_from_it(kafka, monkeypatch):
    kafka.configure("[topics]\npartitions = 1")
    kafka.poll(rows("a"))
    position, cluster = exported(kafka), kafka.epoch().cluster
    assert read(kafka, position) == ([], position)
    with pytest.raises(SettingsError, match="another history"):
        read(kafka, json.dumps(json.loads(position) | {"history": "staging"}))
    kafka.mode.admin.delete(kafka.name)
    monkeypatch.setattr(Admin, "cluster_id", lambda _: "staging")
    for attempt in (kafka.poll, lambda: begin_epoch(kafka.feed, kafka.mode, force=True)):
        with pytest.raises(SettingsError, match=f"cluster {cluster}.*database of its own"):
            attempt()
    new = begin_epoch(kafka.feed, kafka.mode, force=True, leave_cluster=cluster)
    assert (new.number, new.cluster) == (2, "staging")


def test_a_run_from_another_folder_finds_the_state_or_says_that_it_starts_afresh(embedded):
    del embedded.settings["STREAMS_HOME"]
    embedded.write(rows("a"))
    first, second = embedded.folder / "first", embedded.folder / "second"

    def run_in(folder):
        folder.mkdir(exist_ok=True)
        words = "run", embedded.file, "--once", "--json"
        done = forked.streams(*words, cwd=folder, env=embedded.environment)
        return json_lines(done.stdout)[0]["new"], "starts afresh" in done.stderr

    assert run_in(first) == (1, True)
    (first / ".streams").rename(embedded.folder / ".streams")
    assert run_in(second) == (0, False)
    assert not (second / ".streams").exists()


def test_a_hold_creates_no_ledger(embedded):
    refused = embedded.call("hold add", 1, "--reason", "a case", status=1)
    assert "nothing was recorded" in refused.stderr
    assert not embedded.connections.home.exists()
