"""A process's services: a supervisor for each feed file, for as long as the file is there."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from zlib import crc32

from streams.core.errors import SettingsError, StreamsError
from streams.core.health import STAGES, ServiceState
from streams.feed.file import Feed
from streams.feed.folder import BrokenFile, FeedFolder
from streams.modes.mode import Mode
from streams.runtime.finding_writer import FindingWriter
from streams.runtime.fleet import STOP_SECONDS, Fleet, stop_all
from streams.runtime.services import Kinds, Launch
from streams.runtime.storm_watch import StormWatch
from streams.runtime.supervisor import Supervisor
from streams.service.deadline import Deadline, Expired, in_thread
from streams.service.log import log
from streams.service.poll_log import listening
from streams.service.threads import ThreadGroup
from streams.stages.poller.poll import PollOptions
from streams.store.ledger import life

SCAN_SECONDS = 1.0
_TICK_SECONDS = 0.2
_FIRST_LOOK_SECONDS = 3
_SPREAD_SECONDS_EACH = 0.25
_SPREAD_SECONDS_MAX = 60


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
        its = replace(options, progress=partial(on_rows, feed.name)) if on_rows else options
        launch = Launch(feed=feed, mode=mode, stop=threading.Event(), options=its, rebuild=rebuild)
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
            late = stop_all(fleet.everyone)
    if late:
        raise StreamsError(f"{', '.join(late)} did not stop within {STOP_SECONDS} s")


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
