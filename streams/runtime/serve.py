"""A process's services: a supervisor for each feed file, for as long as that file is there."""

import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from zlib import crc32

from streams.core.errors import SettingsError, StreamsError
from streams.core.health import STAGES, ServiceState
from streams.feed.file import Feed
from streams.feed.folder import BrokenFile, FeedFolder
from streams.feed.secrets import Secrets
from streams.modes.mode import Mode
from streams.runtime.services import Kinds, Launch, StormWatch
from streams.runtime.supervisor import FindingWriter, Supervisor
from streams.service.deadline import (
    STOP_SECONDS,
    Deadline,
    Expired,
    ThreadGroup,
    in_thread,
    join_all,
)
from streams.service.log import log
from streams.service.poll_log import listening
from streams.stages.poller.poll import PollOptions
from streams.store.ledger import life

_SECRET = re.compile(r"\$\{[^{}\\]+\}")
SCAN_SECONDS = 1.0
_TICK_SECONDS = 0.2
_FIRST_LOOK_SECONDS = 3
_SPREAD_SECONDS_EACH = 0.25
_SPREAD_SECONDS_MAX = 60


@dataclass
class _Edit:
    """New settings that have not worked yet, and the old ones to go back to."""

    old: Feed
    new: Feed
    error: SettingsError | None = None
    """Why the new ones were given up."""


class Fleet:
    """The feeds' supervisors. Nothing waits: each `adjust` takes every feed one step further."""

    def __init__(self, start: Callable[[Feed], Supervisor], *, polls: bool) -> None:
        self.supervisors: dict[str, Supervisor] = {}
        self._start = start
        self._polls = polls
        self._leaving: dict[str, tuple[Supervisor, float]] = {}
        self._edits: dict[str, _Edit] = {}

    @property
    def refused(self) -> list[BrokenFile]:
        """The files that load, but under which a feed that was working could not run."""
        edits = self._edits.values()
        return [BrokenFile(one.new.path, one.new.name, one.error) for one in edits if one.error]

    @property
    def failure(self) -> BaseException | None:
        """The first feed's error, if no feed works and none is about to."""
        failures = [one.failure for one in self.supervisors.values() if one.services]
        settled = not (self._leaving or self._edits)
        return failures[0] if settled and failures and all(failures) else None

    def adjust(self, feeds: Mapping[str, Feed]) -> None:
        for name, supervisor in list(self.supervisors.items()):
            supervisor.check()
            if name in feeds:
                self._follow_edit(supervisor, feeds[name])
            if name not in feeds or supervisor.feed != self._settings(feeds[name]):
                log.info("feed.restarting" if name in feeds else "feed.stopped", feed=name)
                self._stop(name)
        for name, (supervisor, until) in list(self._leaving.items()):
            if not supervisor.running or time.monotonic() > until:
                del self._leaving[name]
        for name in self._edits.keys() - feeds.keys():
            del self._edits[name]
        for name in feeds:
            if name not in self.supervisors and name not in self._leaving:
                self.supervisors[name] = self._start(self._settings(feeds[name]))

    def retry(self) -> None:
        """Try at once each edit that was given up, and each service that has failed."""
        self._edits = {name: self._edit(one.old, one.new) for name, one in self._edits.items()}
        for name in [name for name, one in self.supervisors.items() if one.has_failed_service]:
            self._stop(name)

    def stop_all(self) -> StreamsError | None:
        """Stop every feed, and wait as `join_all` does."""
        for name in list(self.supervisors):
            self._stop(name)
        return join_all([thread for one, _ in self._leaving.values() for thread in one.running])

    def _edit(self, old: Feed, new: Feed) -> _Edit:
        """A secret that an edit brings in is read now, since the next poll may be hours away."""
        added = set(_SECRET.findall(repr(new.source))) - set(_SECRET.findall(repr(old.source)))
        try:
            Secrets(new.folder).fill_all(sorted(added) if self._polls else [])
        except SettingsError as error:
            return _Edit(old, new, error)
        return _Edit(old, new)

    def _settings(self, feed: Feed) -> Feed:
        edit = self._edits.get(feed.name)
        return edit.old if edit and edit.error and edit.new == feed else feed

    def _follow_edit(self, supervisor: Supervisor, feed: Feed) -> None:
        edit, failure = self._edits.get(feed.name), supervisor.failure
        if edit is None:
            if supervisor.feed != feed and not failure:
                self._edits[feed.name] = self._edit(supervisor.feed, feed)
        elif edit.new != feed:
            self._edits[feed.name] = self._edit(edit.old, feed)
        elif supervisor.feed == feed and isinstance(failure, SettingsError) and edit.old != feed:
            edit.error = failure
        elif failure or (supervisor.feed == feed and supervisor.has_worked):
            del self._edits[feed.name]

    def _stop(self, name: str) -> None:
        supervisor = self.supervisors.pop(name)
        supervisor.stop()
        self._leaving[name] = supervisor, time.monotonic() + STOP_SECONDS


def serve(
    folder: FeedFolder,
    kinds: Kinds,
    mode: Mode,
    options: PollOptions,
    stop: threading.Event,
    *,
    reload: threading.Event | None = None,
    rebuild: bool = False,
    on_stage: Callable[[ServiceState], None] = lambda _: None,
    on_rows: Callable[[str, int], None] | None = None,
) -> None:
    """Run some kinds of `SERVICES` for each feed, until `stop` is set or no feed works.

    Setting `reload` has every file read at once. `on_stage` is given each service as it starts;
    `on_rows`, a feed's name and each batch's size.
    """
    if set(kinds) <= set(STAGES) - set(mode.stages):
        raise SettingsError(
            "this stage runs alone only with a broker: set STREAMS_KAFKA, or use `streams run`"
        )
    storm_watch, writer, removals = StormWatch(mode, stop), FindingWriter(mode), _Removals(mode)
    problems, reload = _FileProblems(writer, on_stage), reload or threading.Event()
    removals.wait(Deadline.after(_FIRST_LOOK_SECONDS, stop))
    first_feeds = folder.feeds.keys() - removals.names
    if not first_feeds:
        raise folder.broken[0].error if folder.broken else life.removed_error(min(folder.feeds))

    def start(feed: Feed) -> Supervisor:
        given = replace(options, progress=partial(on_rows, feed.name)) if on_rows else options
        launch = Launch(
            feed=feed, mode=mode, stop=threading.Event(), options=given, rebuild=rebuild
        )
        launch = replace(launch, delay=_delay(feed, len(folder.feeds)))
        # The command's flags were not meant for a feed that is added or edited later.
        supervisor = Supervisor(
            launch if feed.name in first_feeds else launch.again(), kinds, writer
        )
        first_feeds.discard(feed.name)
        for service in supervisor.services:
            on_stage(service)
        supervisor.start()
        return supervisor

    fleet, scanned_at = Fleet(start, polls="poller" in kinds), time.monotonic()
    with listening(storm_watch.note), ThreadGroup(stop) as threads:
        threads.start("the storm watch", storm_watch.run)
        threads.start("the finding writer", partial(writer.run, stop))
        try:
            for _ in Deadline(stop=stop).tries(_TICK_SECONDS):
                if reload.is_set():
                    reload.clear()
                    folder.scan(at_once=True)
                    fleet.retry()
                elif time.monotonic() - scanned_at >= SCAN_SECONDS:
                    folder.scan()
                    removals.refresh()
                    scanned_at = time.monotonic()
                fleet.adjust(
                    {n: feed for n, feed in folder.feeds.items() if n not in removals.names}
                )
                problems.update([*fleet.refused, *folder.broken], fleet.supervisors)
                if failure := fleet.failure:
                    raise failure
        finally:
            late = fleet.stop_all()
    if late:
        raise late


def _delay(feed: Feed, feeds: int) -> float:
    """A feed's own part of a span that grows with the number of feeds. One feed has none."""
    span = min((feeds - 1) * _SPREAD_SECONDS_EACH, _SPREAD_SECONDS_MAX)
    return span * crc32(feed.name.encode()) / 2**32


class _Removals:
    """The feeds that `feed remove` has ended. They are read aside, since the ledger may be away."""

    def __init__(self, mode: Mode) -> None:
        self.names: set[str] = set()
        self._mode = mode
        self._reading: Future[None] = in_thread(self._read)

    def wait(self, deadline: Deadline) -> None:
        with suppress(Expired):
            deadline.result(self._reading)

    def refresh(self) -> None:
        if self._reading.done():
            self._reading = in_thread(self._read)

    def _read(self) -> None:
        with suppress(StreamsError), self._mode.open_database() as database:
            self.names = life.removed_feeds(database)


@dataclass
class _FileState:
    """A broken feed file, as the metrics see it."""

    feed: str
    reason: str
    stage: str = "feed file"
    cause: None = None
    ready: bool = False
    failed: bool = True
    ended: bool = False


class _FileProblems:
    """Says in the log, the metrics and the ledger which feed files cannot be used."""

    def __init__(self, writer: FindingWriter, on_stage: Callable[[ServiceState], None]) -> None:
        self._writer = writer
        self._on_stage = on_stage
        self._standing: dict[str, _FileState] = {}

    def update(self, broken: list[BrokenFile], running: Collection[str]) -> None:
        now = {str(file.path): file for file in broken}
        for path, state in list(self._standing.items()):
            file = now.get(path)
            if not file or (file.name, str(file.error)) != (state.feed, state.reason):
                self._standing.pop(path).ended = True
                self._writer.clear(state.feed, "feed_file_broken", path)
        for path, file in now.items():
            if path not in self._standing:
                self._standing[path] = state = _FileState(file.name, str(file.error))
                self._on_stage(state)
                log.error("feed.file_broken", feed=file.name, reason=state.reason)
                kept = ", so its earlier settings are running" if file.name in running else ""
                self._writer.store(file.name, file.finding(kept))
