"""A feed's whole life under one running process, beside a feed that must not notice."""

import signal
import subprocess
import sys

import pytest
from harness import Project, eventually, json_lines

from streams.feed.folder import FeedFolder
from streams.monitor.watcher import Watchers
from streams.queries.polls import polls
from streams.store.ledger import decisions

TICKS = """
import itertools
ticks = itertools.count(1)
def rows():
    return [{"id": 1, "tick": next(ticks)}]
"""
BREAKER = "[changes]\nmax_fraction = 0.5\n"


def rows(start, **fields):
    return [{"id": number} | fields for number in range(start, 60)]


def past_polls(project):
    with project.database() as database:
        return polls(database, project.epoch(), limit=1000).items


@pytest.mark.slow
def test_a_feed_is_added_broken_paused_reviewed_and_removed_with_no_restart(project):
    steady, feed = project, Project(project.folder, project.settings)
    feed.file = feed.folder / "added.toml"
    (steady.folder / "life_ticks.py").write_text(TICKS)
    (steady.folder / "_defaults.toml").write_text("[topics]\npartitions = 2")
    steady.configure(
        top='every = "0.5s"', source='[source]\ntype = "python"\nfunction = "life_ticks:rows"'
    )
    service = steady.spawn([sys.executable, "-m", "streams", "run", "."])
    mode = project.mode

    def status():
        looks = Watchers(FeedFolder([feed.file]), mode).look()
        return looks[0]

    def until(condition):
        """Wait for a step to take effect, and then for the other feed to poll again."""
        eventually(lambda: service.process.poll() is not None or condition())
        assert service.process.poll() is None, service.stderr
        before = len(steady.ledger())
        eventually(lambda: len(steady.ledger()) > before)

    def has(code):
        return code in {finding.code for finding in status().findings}

    def deltas(op):
        return sum(delta.op == op for delta in feed.ledger())

    until(steady.ledger)
    feed.write(rows(0))
    feed.configure(BREAKER, top='every = "1d"')
    until(lambda: deltas("new") == 60)

    # Broken so that it cannot be read, and then so that it cannot run.
    good = feed.file.read_text()
    feed.file.write_text("not = [toml")
    until(lambda: "earlier settings" in str(status().findings))
    [shown] = feed.results("status", status=3)
    assert shown["feed"] == feed.name
    assert "earlier settings are running" in shown["findings"][0]["message"]
    feed.configure(BREAKER, top='every = "1d"', key=["id", "other"])
    service.process.send_signal(signal.SIGHUP)
    until(lambda: any("the key was" in one["reason"] for one in service.events("feed.file_broken")))
    feed.write([*rows(0), {"id": 60}])
    feed.call("feed poll")
    until(lambda: deltas("new") == 61)
    feed.file.write_text(good)
    until(lambda: not has("feed_file_broken"))

    feed.call("feed pause", "--reason", "a migration")
    polled = len(past_polls(feed))
    feed.write(rows(30))
    feed.configure(BREAKER, top='every = "0.5s"')
    restarts = len(service.events("feed.restarting"))
    until(lambda: len(service.events("feed.restarting")) > restarts)
    until(lambda: status().healthy and status().at - status().polls.finished_at > 3)
    assert (status().paused, len(past_polls(feed))) == (True, polled)
    feed.call("feed resume")

    until(lambda: has("deletes_withheld"))
    assert len(feed.results("deletes list")) == 31
    feed.write(rows(45))
    until(lambda: past_polls(feed)[0].counts.missing == 46)
    assert feed.results("deletes approve", "--reason", "sold")[0]["approved"] == 31
    until(lambda: deltas("deleted") == 31)
    assert {int(delta.key["id"]) for delta in feed.ledger() if delta.op == "deleted"} == {
        *range(30),
        60,
    }

    feed.write(rows(30, etag="a"))
    until(lambda: has("changes_held_back"))
    [shown] = feed.results("breaker show")
    assert (shown["fields"], deltas("changed")) == ({"etag": 30}, 0)
    feed.call("breaker approve", "--id", shown["id"], "--reason", "a new field")
    until(lambda: deltas("changed") == 30)

    for answer, code in (("n\n", 1), ("y\n", 0)):
        asked = subprocess.run(
            feed.command("feed remove"),
            input=answer,
            env=feed.environment,
            capture_output=True,
            text=True,
        )
        assert (asked.returncode, "The ledger stays" in asked.stdout) == (code, True), asked.stderr
    until(lambda: service.events("feed.stopped"))
    assert (status().healthy, bool(status().removed)) == (True, True)
    assert feed.results("ledger verify")[0]["entries"] == 122
    assert "was removed" in feed.call("run", "--once", status=2).stderr
    if "differ" in mode.stages:
        assert mode.admin.describe(feed.name) == {}
    with feed.database() as database:
        kinds = [one.kind for one in decisions.listed(database, feed.name)]
    assert [kind for kind in kinds if kind.startswith(("feed.", "deletes.", "changes."))] == [
        *("feed.poll_requested", "feed.paused", "feed.resumed", "deletes.approved"),
        *("changes.approved", "feed.paused", "feed.removed"),
    ]

    listed = steady.results("polls", "--limit", 1000)
    assert {poll["outcome"] for poll in listed} == {"finished"}
    ticks = [json_lines(delta.after)[0]["tick"] for delta in steady.ledger()]
    assert ticks == list(range(1, len(ticks) + 1))
    troubles = ("feed.restarting", "feed.stopped", "service.failed")
    assert steady.name not in {one["feed"] for name in troubles for one in service.events(name)}
    assert service.stop() == 0
