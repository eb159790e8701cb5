"""`streams feed move`, from embedded mode to Kafka and then to another partition count."""

import json
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import pytest
from harness import counts

import streams
from streams.admin.check import check_feed
from streams.admin.reconcile import reconcile
from streams.core.errors import SettingsError, Unavailable
from streams.modes import choose_mode
from streams.modes.kafka.move_feed import KafkaBrokers
from streams.monitor.watcher import Watcher
from streams.runtime.pipeline import open_poller
from streams.stages.poller.poll import PollOptions
from streams.store import moves

SINK = """[[sink]]
name = "mirror"
type = "sql"
url = "sqlite:///mirror.db"
table = "rows"
history_table = "versions"
"""


def rows(values):
    return [{"id": number, "value": value} for number, value in enumerate(values) if value != "-"]


def move(project):
    return project.mode.move_feed(project.feed, "it has grown", threading.Event())


def killed_in(project, owner, step):
    with patch.object(owner, step, side_effect=Unavailable("killed")), pytest.raises(Unavailable):
        move(project)


class Copy:
    """A subscriber's copy of the rows, which checks that each key's versions follow on."""

    def __init__(self, project, group=None):
        self._project, self._group, self._start = project, group, None
        self._last = {}

    def read(self):
        project, options = self._project, {"group": self._group, "start": self._start}
        with streams.subscribe(
            project.name, follow=False, connections=project.connections, **options
        ) as subscription:
            for delta in subscription:
                last = self._last.get(delta.key["id"])
                assert (delta.version, delta.before) == (
                    (last.version + 1, last.after) if last else (1, None)
                )
                self._last[delta.key["id"]] = delta
            self._start = None if self._group else subscription.position
        live = [delta.after for delta in self._last.values() if delta.after]
        return sorted(live, key=lambda row: row["id"])


def mirrored(project, sql="SELECT id, value FROM rows ORDER BY id"):
    with closing(sqlite3.connect(project.folder / "mirror.db")) as mirror, mirror:
        return [{"id": key, "value": value} for key, value in mirror.execute(sql)]


def test_a_feed_goes_on_through_two_moves_that_are_killed_on_the_way(kafka):
    servers, kafka.settings = kafka.settings, {"STREAMS_HOME": kafka.settings["STREAMS_HOME"]}
    embedded = kafka.connections
    kafka.configure(SINK + "[topics]\npartitions = 2")
    behind, alone = Copy(kafka, f"{kafka.name}-behind"), Copy(kafka)
    kafka.poll(rows("aaaaaaaa"))
    assert behind.read() == alone.read() == rows("aaaaaaaa")
    kafka.write(rows("ba-aaaaa"))
    kafka.call("run", "--once")
    kafka.call("hold add", 7, "--reason", "a case")
    (kafka.folder / "head.json").write_text(kafka.call("ledger head").stdout)

    kafka.settings = servers
    killed_in(kafka, moves, "_copy_entries")
    for connections in (kafka.connections, embedded):
        with pytest.raises(SettingsError, match="feed move"):
            streams.poll(kafka.file, connections=connections)
        mode = choose_mode(connections)
        checked = check_feed(kafka.feed, mode, [], PollOptions(), threading.Event())
        [finding] = Watcher(kafka.feed, mode).look().findings
        assert [check.detail for check in checked.checks if check.error] == [finding.cause]
        assert "run it again" in finding.cause
    assert "feed move" in kafka.call("epoch new", status=2).stderr
    assert kafka.results("feed move")[0]["keys"] == 8
    assert move(kafka) is None
    report = kafka.poll(rows("bccaa-ax"))
    assert counts(report) == {"new": 1, "changed": 1, "deleted": 1, "unchanged": 4, "held": 1}

    kafka.write(rows("dccaa-ax"))
    with open_poller(kafka.feed, kafka.mode, threading.Event()) as poller:
        poller.poll("", PollOptions())  # it is on the topic, and no differ has seen it
    kafka.configure(SINK + "[topics]\npartitions = 3")
    killed_in(kafka, KafkaBrokers, "commit")
    killed_in(kafka, moves, "finish")
    assert move(kafka).number == 3
    kafka.write(rows("dcc-aeax"))
    report = kafka.results("run", "--once")[0]
    assert counts(report) == {"new": 1, "deleted": 1, "unchanged": 5, "held": 1}

    final = rows("dcc-aeaa")
    assert behind.read() == behind.read() == alone.read() == alone.read() == final
    assert Copy(kafka, f"{kafka.name}-new").read() == mirrored(kafka) == final
    assert len(kafka.results("tail", "--from-start", "--no-follow")) == 16
    assert kafka.results("ledger verify", "--head", "head.json")[0]["entries"] == 16
    assert reconcile(kafka.feed, kafka.mode, threading.Event(), documents=False).summary()["ok"]
    (kafka.folder / "head.json").write_text(kafka.call("ledger head").stdout)
    assert (
        len(json.loads(kafka.call("ledger prove", 2, "--head", "head.json").stdout)["entries"]) == 3
    )
    mirrored(kafka, "DROP TABLE rows")
    kafka.write(rows("dcc-aeffg"))
    kafka.call("run", "--once")
    assert mirrored(kafka) == rows("dcc-aefag")
    open_versions = "SELECT id, value FROM versions WHERE valid_to IS NULL ORDER BY id"
    assert mirrored(kafka, open_versions) == rows("dcc-aefag")


def test_two_histories_are_not_merged(kafka):
    kafka.poll(rows("a"))
    streams.poll(kafka.file, connections=replace(kafka.connections, kafka=None))
    with pytest.raises(SettingsError, match="another history"):
        move(kafka)
    assert counts(kafka.poll()) == {"unchanged": 1}


def test_a_move_needs_a_broker(embedded):
    with pytest.raises(SettingsError, match="STREAMS_KAFKA"):
        move(embedded)
