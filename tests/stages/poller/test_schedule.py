"""When scopes are polled, across restarts, pauses and requests."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from harness import eventually
from msgspec.structs import replace

from streams.admin import feed_life
from streams.core.errors import SettingsError, StreamsError
from streams.feed.timetable import Cron, Every
from streams.monitor import verdicts
from streams.monitor.watcher import Watcher
from streams.runtime.pipeline import open_poller
from streams.service.backoff import Backoff
from streams.stages.poller.poll import PollOptions
from streams.stages.poller.schedule import Agenda, DueQueue, Schedule
from streams.store.ledger import decisions, life
from streams.store.tables import scopes

SCOPED = '[source]\ntype = "file"\npath = "{scope}.jsonl"\n[scopes]\nlist = ["a", "b", "c"]\n'


@contextmanager
def polling(project):
    stop, feed = threading.Event(), project.feed
    schedule = Schedule(feed, PollOptions(), Backoff(feed.name, "poller", stop), stop)
    with open_poller(feed, project.mode, stop) as poller, ThreadPoolExecutor(1) as pool:
        running = pool.submit(schedule.run, poller)
        try:
            yield poller
        finally:
            stop.set()
            running.result()


@pytest.mark.parametrize("timing", ['every = "1d"', 'cron = "0 0 29 2 *"'])
def test_a_restart_polls_only_what_failed_and_then_what_is_asked_for(embedded, timing):
    embedded.configure(top=timing, source=SCOPED)
    for scope in "ab":
        embedded.write([{"id": 1}], f"{scope}.jsonl")
    assert embedded.poll()["outcome"] == "failed"
    with polling(embedded) as poller, embedded.database() as database:
        eventually(lambda: poller.began_at)
        feed_life.request_poll(database, embedded.feed, "b")
        eventually(lambda: "b" in poller.began_at)
    assert list(poller.began_at) == ["c", "b"]


def test_a_request_waits_for_a_poller_and_passes_over_a_paused_scope(embedded):
    embedded.configure(top='every = "1d"', source=SCOPED)
    for scope in "abc":
        embedded.write([{"id": 1}], f"{scope}.jsonl")
    embedded.poll()
    with embedded.database() as database:
        feed = embedded.feed
        assert [feed_life.pause(database, feed, "a", by="ana") for _ in "12"] == [True, False]
        with pytest.raises(StreamsError, match="paused by ana"):
            feed_life.request_poll(database, feed, "a")
        with pytest.raises(SettingsError, match="no scope 'd'"):
            feed_life.pause(database, feed, "d")
        before = scopes.polled(database, embedded.epoch())
        report = embedded.poll()
        assert (report["polls"], "scope a was paused by ana" in report["reasons"][0]) == (2, True)
        feed_life.request_poll(database, feed)
        with polling(embedded) as poller:
            eventually(lambda: len(poller.began_at) == 2)
            assert scopes.polled(database, embedded.epoch())["a"] == before["a"]
            assert feed_life.resume(database, feed)
            eventually(lambda: "a" in poller.began_at)


def test_each_pause_stands_alone(embedded):
    embedded.configure(source=SCOPED)
    embedded.poll()
    with embedded.database() as database:
        given = database, embedded.feed

        def reasons():
            standing = life.Pauses.read(database, embedded.name).standing
            return [one.statement.reason for one in standing]

        assert feed_life.pause(*given, "a", by="ana", reason="bad rows")
        assert feed_life.pause(*given, by="ana", reason="migration")
        assert feed_life.pause(*given, by="bo", reason="audit")
        assert feed_life.resume(*given, by="ana")
        assert reasons() == ["bad rows", "audit"]
        number = life.Pauses.read(database, embedded.name).standing[-1].number
        assert [feed_life.resume(*given, number=number) for _ in "12"] == [True, False]
        assert reasons() == ["bad rows"]
        decisions.record(database, embedded.name, life.RESUMED, {})  # as 0.1.0 wrote it
        assert reasons() == []


def test_status_knows_when_a_cron_poll_is_due_and_when_it_is_overdue(embedded):
    embedded.configure(top='cron = "0 6 * * MON"\ntimezone = "Asia/Tokyo"')
    embedded.poll([{"id": 1}])
    feed = embedded.feed
    status = Watcher(feed, embedded.mode).look()
    due = status.next_poll_at
    assert time.strftime("%w %H:%M", time.gmtime(due)) == "0 21:00"

    def codes(at, **scope):
        polls = replace(status.polls, scopes=[replace(status.polls.scopes[0], **scope)])
        later = replace(status, at=at, polls=polls)
        return [finding.code for finding in verdicts.of_polls(feed, later, None)]

    assert codes(due - 1) == codes(due + 200) == []
    assert codes(due + 400) == ["poller_dead"]
    assert codes(due + 400, paused=True) == codes(due + 400, resumed_at=due + 390) == []


def test_a_delay_puts_off_each_cron_time_and_no_interval():
    for timetable, offset in ((Every(3600), 0), (Cron("@yearly", "UTC"), 30)):
        agenda, now = Agenda(timetable, 30), time.time()
        agenda.list_scopes(["new", "known"], {"known": now})
        assert agenda.take(lambda _: False)[0] == "new"
        wait = timetable.next_after(now) + offset - time.time()
        assert agenda.seconds_to_next == pytest.approx(wait, abs=5)


def test_the_queue_gives_each_scope_once_at_its_latest_time():
    queue = DueQueue()
    for turn in range(100):
        for scope, time_ in (("a", 9), ("b", 5), ("c", 1), ("d", 20)):
            queue.put(scope, time_ + 99 - turn)
    queue.put("c", 10)
    queue.drop("b")
    assert list(iter(lambda: queue.take(10), None)) == [(9, "a"), (10, "c")]
    assert queue.first_time == 20
