"""What is slow is not called dead."""

import signal
import threading

from harness import eventually

from streams.core.errors import Unavailable
from streams.core.health import Group, Lag
from streams.feed.folder import FeedFolder
from streams.monitor import verdicts
from streams.monitor.watcher import Watchers

HANGS = "import threading\ndef rows():\n    threading.Event().wait()\n"


def test_a_source_that_hangs_is_not_a_dead_poller_until_the_poller_dies(project, outside):
    project.poll([{"id": 1}])
    (project.folder / "portal.py").write_text(HANGS)
    source = '[source]\ntype = "python"\nfunction = "portal:rows"\n'
    project.configure(top='every = "0.3s"', source=source)
    run, seen = project.start("run"), outside(project)
    eventually(lambda: ("poll_slow", None) in seen.look())
    assert ("poller_dead", None) not in seen.look()
    run.stop(signal.SIGKILL)
    eventually(lambda: ("poller_dead", None) in seen.look())


def test_a_handler_that_takes_seven_seconds_is_not_stuck(embedded):
    embedded.configure(top='every = "1s"')

    def codes(still):
        lag = Lag(
            topic="t", partition=0, offset=0, done=0, messages=9, seconds=60, still_seconds=still
        )
        group = Group(name="app", role="subscriber", members=1, partitions=[lag], reading=0)
        return [found.code for found in verdicts.of_group(embedded.feed, group, still, 0)]

    assert (codes(7), codes(19), codes(21)) == ([], [], ["consumer_stuck"])


def test_a_server_that_answers_for_other_feeds_is_asked_again(embedded, monkeypatch):
    embedded.poll([{"id": 1}])
    other = embedded.folder / "other.toml"
    other.write_text(embedded.file.read_text().replace(embedded.name, "other"))
    mode, late = embedded.mode, [Unavailable("timed out")]

    def kafka(feed):
        if feed.name == embedded.name and late:
            raise late.pop()

    monkeypatch.setattr(mode, "server_checks", lambda feed, _: {"kafka": lambda: kafka(feed)})
    statuses = Watchers(FeedFolder([embedded.file, other]), mode).look(threading.Event())
    assert [status.findings for status in statuses if status.feed == embedded.name] == [[]]
    assert not late
