"""Several feeds watched at once, so that a dead server's wait is not paid for each in turn."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from msgspec.structs import replace

from streams.core.errors import StreamsError
from streams.core.health import Finding, Status
from streams.feed.folder import BrokenFile, FeedFolder
from streams.modes.mode import Mode
from streams.monitor import verdicts
from streams.monitor.watcher import Watcher
from streams.service.deadline import Deadline
from streams.store.ledger import findings

_THREADS_MAX = 16
_SCAN_SECONDS = 1


class Watchers:
    """A `Watcher` for each feed that the folder has now, and a status for each broken file."""

    def __init__(self, folder: FeedFolder, mode: Mode) -> None:
        self._folder = folder
        self._mode = mode
        self._watchers: dict[str, Watcher] = {}

    def look(self, stop: threading.Event | None = None) -> list[Status]:
        """Look at every feed. With `stop`, watch those where messages wait for a while."""
        kept, mode = self._watchers, self._mode
        self._watchers = watchers = {
            name: kept[name] if name in kept and kept[name].feed == feed else Watcher(feed, mode)
            for name, feed in self._folder.feeds.items()
        }
        statuses = {one.feed: one for one in examine(list(watchers.values()), stop)}
        for file in self._folder.broken:
            self._add_broken(statuses, file)
        return list(statuses.values())

    def _add_broken(self, statuses: dict[str, Status], file: BrokenFile) -> None:
        """A service that has met the file knows its feed's name, and whether that still runs."""
        name, finding = _reported(self._mode, file) or (file.name, file.finding(""))
        mode = self._mode
        blank = Status(feed=name, mode=mode.name, stages=mode.stages, at=time.time())
        status = statuses.setdefault(name, blank)
        others = [one for one in status.findings if one.subject != finding.subject]
        status.findings = [verdicts.with_path(finding, file.path), *others]


def examine(watchers: list[Watcher], stop: threading.Event | None) -> list[Status]:
    """Look at each feed, and again wherever one look could raise a false alarm."""
    statuses: dict[Watcher, Status] = {}
    with ThreadPoolExecutor(_THREADS_MAX) as pool:

        def look(some: list[Watcher]) -> None:
            statuses.update(zip(some, pool.map(Watcher.look, some), strict=True))

        look(watchers)
        down = [one for one in watchers if _met_outage(statuses[one])]
        if len(down) < len(watchers):  # the servers do answer, so they may only have been late
            look(down)
        due = {
            one: status.at + seconds
            for one, status in statuses.items()
            if (seconds := one.seconds_to_second_look(status))
        }
        if stop and due and not stop.wait(max(due.values()) - time.time()):
            undecided = list(due)
            for _ in Deadline.after(2 * verdicts.STILL_SECONDS_MIN, stop).tries(_SCAN_SECONDS):
                look(undecided)
                undecided = [one for one in undecided if one.is_undecided(statuses[one])]
                if not undecided:
                    break
    return list(statuses.values())


def _met_outage(status: Status) -> bool:
    return any(finding.code == "server_down" for finding in status.findings)


def _reported(mode: Mode, file: BrokenFile) -> tuple[str, Finding] | None:
    with suppress(StreamsError), mode.open_database() as database:
        for name in [*findings.feeds_with(database, str(file.path)), file.name]:
            for finding in findings.standing(database, name, "feed_file_broken"):
                return name, replace(finding, cause=str(file.error))
    return None


def require_a_feed(folder: FeedFolder, mode: Mode) -> None:
    """Raise a broken file's error if there is nothing else to tell: no feed, and no service."""
    if not folder.feeds and not any(_reported(mode, file) for file in folder.broken):
        raise folder.broken[0].error


def rounds(
    folder: FeedFolder,
    mode: Mode,
    pause: float,
    stop: threading.Event,
    reload: threading.Event | None = None,
) -> Iterator[list[Status]]:
    """Look again and again. Setting `reload` has every file read, and the next look made, now."""
    watchers, reload = Watchers(folder, mode), reload or threading.Event()
    while not stop.is_set():
        yield watchers.look()
        deadline = Deadline.after(pause, stop)
        while not deadline.expired and not reload.is_set():
            deadline.sleep(_SCAN_SECONDS)
            folder.scan()
        if reload.is_set():
            reload.clear()
            folder.scan(at_once=True)
