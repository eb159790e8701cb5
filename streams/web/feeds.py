"""The feeds that a console serves: their files, their latest health, and their ledger."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace
from starlette.exceptions import HTTPException

from streams.core.errors import StreamsError, Unavailable
from streams.core.health import Status
from streams.feed.file import Feed
from streams.feed.folder import FeedFolder
from streams.modes.mode import Mode
from streams.monitor.watcher import Watchers
from streams.queries.net_changes import NetViews
from streams.service.log import log
from streams.store.db.database import Database, NoLedger
from streams.store.ledger import epochs
from streams.store.ledger.epochs import Epoch
from streams.web.wording import health

FRESH_SECONDS = 2
_IDLE_SECONDS = 20


class NeverRun(StreamsError):
    """The ledger does not know the feed yet."""


class OpenFeed(NamedTuple):
    database: Database
    feed: Feed
    epoch: Epoch


class Feeds:
    """Health is looked at in a thread of its own, so that a dead server holds up no page."""

    def __init__(self, folder: FeedFolder, mode: Mode) -> None:
        self.mode = mode
        self.stop = threading.Event()
        self.net_views = NetViews(mode.open_database)
        self._folder = folder
        self._wanted = threading.Event()
        self._looked = threading.Condition()
        self._statuses: list[Status] | None = None
        self._began_at = self._changed_at = float("-inf")

    def watch(self) -> None:
        """Look whenever someone asks, and now and then besides, until `close`."""
        watchers, kept = Watchers(self._folder, self.mode), None
        while not self.stop.is_set():
            self._wanted.clear()
            began_at = time.monotonic()
            try:
                self._folder.scan()
                statuses = sorted(map(_without_file_text, watchers.look()), key=_urgency)
            except Exception as error:  # the pages say how old the last look is
                log.error("console.look_failed", reason=repr(error))
                self.stop.wait(FRESH_SECONDS)
                continue
            with self._looked:
                self._statuses, self._began_at = statuses, began_at
                self._looked.notify_all()
            with suppress(StreamsError):  # while one is open, requests reuse its connections
                kept = kept or self.mode.open_database()
            self._wanted.wait(_IDLE_SECONDS)
        if kept:
            kept.close()

    def close(self) -> None:
        self.stop.set()
        self.net_views.close()
        self._wanted.set()

    def statuses(self, wait: float) -> list[Status]:
        """Each feed's health, the worst first. After `wait` seconds an older look will do."""
        since = max(time.monotonic() - FRESH_SECONDS, self._changed_at)
        with self._looked:
            if self._began_at < since:
                self._wanted.set()
                self._looked.wait_for(lambda: self._began_at >= since, wait)
            if self._statuses is None:
                raise Unavailable("the first look at the servers is still under way: try again")
            return self._statuses

    def status(self, name: str, wait: float) -> Status:
        for status in self.statuses(wait):
            if status.feed == name:
                return status
        raise _unknown(name)

    @property
    def served(self) -> dict[str, Feed]:
        return self._folder.feeds

    def feed(self, name: str) -> Feed:
        if feed := self._folder.feeds.get(name):
            return feed
        if any(file.name == name for file in self._folder.broken):
            raise HTTPException(409, f"the file of {name} cannot be used: see the list of feeds")
        raise _unknown(name)

    @contextmanager
    def open(self, name: str, number: int = 0) -> Iterator[OpenFeed]:
        """Open the ledger at a feed's latest epoch, or at the one with this number."""
        feed = self.feed(name)
        never_run = NeverRun(f"{name} has not run yet: start it with `streams run`")
        try:
            database = self.mode.open_database()
        except NoLedger:
            raise never_run from None
        with database:
            if (epoch := epochs.latest(database, name)) is None:
                raise never_run
            yield OpenFeed(
                database, feed, epochs.required(database, name, number) if number else epoch
            )

    @contextmanager
    def changing(self, name: str) -> Iterator[OpenFeed]:
        """Open a feed for an action, after which no earlier look at its health is fresh."""
        try:
            with self.open(name) as opened:
                yield opened
        finally:  # one that was refused has found something newer than its page
            self._changed_at = time.monotonic()


def _unknown(name: str) -> HTTPException:
    return HTTPException(404, f"this console serves no feed named {name!r}")


def _urgency(status: Status) -> tuple[object, ...]:
    """Sort as `streams status` does. Only a page shows that a paused source is failing."""
    return status.healthy, health(status).tone != "bad", status.urgency


def _without_file_text(status: Status) -> Status:
    """The error of a broken feed file may quote it."""
    cause = "the command says what is wrong with it"
    status.findings = [
        replace(one, cause=cause) if one.code == "feed_file_broken" else one
        for one in status.findings
    ]
    return status
