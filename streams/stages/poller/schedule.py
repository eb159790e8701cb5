"""When scopes are polled: all of them once, or each on the feed's schedule."""

import heapq
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from streams.core.errors import PollFailed, SettingsError, StreamsError, Unavailable
from streams.core.health import moment
from streams.feed.file import Feed
from streams.feed.timetable import Cron, Timetable
from streams.service.backoff import Backoff
from streams.service.deadline import Deadline, in_thread
from streams.service.log import log
from streams.stages.poller.poll import Polled, PollOptions
from streams.stages.poller.poller import Poller
from streams.store.db.database import Database
from streams.store.ledger import epochs, life
from streams.store.ledger.epochs import Epoch
from streams.store.tables import scopes
from streams.store.tables.scopes import ScopeRecord

LEASE_WAIT_SECONDS = 30
_TICK_SECONDS = 0.2
_CHECK_SECONDS, _CHECK_SECONDS_MAX = 1, 10
_CHECK_SHARE = 0.02
"""Of our time. With many feeds in a process the checks slow down, and so give way to polls."""
_STANDBY_SECONDS = 5
_FOLLOW_SECONDS = 5


class DueQueue:
    """A heap in which a scope's time can be moved: an outdated entry is dropped when it is met."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []

    def put(self, scope: str, time: float) -> None:
        self._times[scope] = time
        heapq.heappush(self._heap, (time, scope))
        if len(self._heap) > 2 * len(self._times) + 16:
            self._heap = sorted((at, name) for name, at in self._times.items())

    def drop(self, scope: str) -> None:
        self._times.pop(scope, None)

    def time_of(self, scope: str) -> float | None:
        return self._times.get(scope)

    @property
    def first_time(self) -> float:
        while self._heap and self._times.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def take(self, now: float) -> tuple[float, str] | None:
        """Remove the scope that has been due for longest, and return its time and its name."""
        if self.first_time > now:
            return None
        time, scope = heapq.heappop(self._heap)
        del self._times[scope]
        return time, scope


class Agenda:
    """A scope is queued, or taken (while it is polled), or set aside (while it is paused).

    Times are by `clock`, which for an interval is one that is never set. Moments are wall time.
    """

    def __init__(self, timetable: Timetable, delay: float) -> None:
        self.clock = time.time if isinstance(timetable, Cron) else time.monotonic
        self.listed: set[str] = set()
        self.wanted: dict[str, float] = {}
        """The scopes to poll out of turn, unless a poll has begun since this moment."""
        self._timetable = timetable
        self._offset = delay if isinstance(timetable, Cron) else 0.0
        self._queue = DueQueue()
        self._taken: set[str] = set()
        self._paused: set[str] = set()

    @property
    def seconds_to_next(self) -> float:
        return self._queue.first_time - self.clock()

    def list_scopes(self, scopes: Iterable[str], last_polls: Mapping[str, float]) -> None:
        """Make these the feed's scopes. A new one is due at once, unless it has a last poll."""
        before, listed, now = self.listed, list(scopes), self.clock()
        self.listed = set(listed)
        for scope in before - self.listed:
            self._queue.drop(scope)
            self._paused.discard(scope)
            self.wanted.pop(scope, None)
        for scope in listed:
            if scope not in before and scope not in self._taken:
                due = self.after_poll_at(last_polls[scope]) if scope in last_polls else now
                self._queue.put(scope, max(due, now))

    def want(self, scope: str, since: float) -> None:
        if scope in self.listed:
            self.wanted[scope] = since
            if self._queue.time_of(scope) is not None:
                self._queue.put(scope, self.clock())

    def take(self, is_paused: Callable[[str], object]) -> tuple[str, float] | None:
        """Return a scope that is due, and when the poll after this one will be."""
        now = self.clock()
        while taken := self._queue.take(now):
            due, scope = taken
            if is_paused(scope):
                self._paused.add(scope)
                continue
            self._taken.add(scope)
            # A late poll keeps its place in the interval, so that the polls do not drift.
            late = isinstance(self._timetable, Cron) or now - due > self._timetable.period / 2
            return scope, self._next_after(now if late else due)
        return None

    def give_back(self, scope: str, due: float) -> None:
        self._taken.discard(scope)
        if scope in self.listed:
            self._queue.put(scope, due)

    def wake_paused(self) -> None:
        while self._paused:
            self._queue.put(self._paused.pop(), self.clock())

    def after_poll_at(self, moment: float) -> float:
        """When a scope is due whose last poll began at this moment, which may be another's."""
        return self._next_after(self.clock() - max(time.time() - moment, 0))

    def _next_after(self, began: float) -> float:
        return self._timetable.next_after(began) + self._offset


def lease(database: Database, feed: Feed, scope: str) -> AbstractContextManager[bool]:
    return database.lease(lease_name(feed, scope), feed.limits.poll_time)


def lease_name(feed: Feed, scope: str) -> str:
    return f"poll {feed.name} {scope}"


def is_polled(database: Database, feed: Feed, epoch: Epoch) -> bool:
    """Say whether a poll is under way. A poller looks for a pause while it holds its lease."""
    names = scopes.polled(database, epoch)
    return any(database.is_leased(lease_name(feed, scope)) for scope in names)


def _concurrency(feed: Feed) -> int:
    return feed.scopes.concurrency if feed.scopes else 1


def unpaused(poller: Poller, names: list[str]) -> tuple[list[str], list[str]]:
    """Return the scopes that are not paused, and a line on each pause."""
    state = life.Pauses.read(poller.database, poller.feed.name)
    notes = [
        f"{f'scope {scope}' if scope else 'the feed'} was paused by {said.by}, and is not polled"
        for _, scope, said in state.standing
    ]
    return [scope for scope in names if not state.pause_of(scope)], notes


def poll_once(poller: Poller, names: list[str], options: PollOptions) -> list[Polled]:
    def in_turn(scope: str) -> Polled:
        for _ in Deadline.after(LEASE_WAIT_SECONDS, poller.stop).tries(_TICK_SECONDS):
            with lease(poller.database, poller.feed, scope) as ours:
                if ours and not poller.stop.is_set():
                    life.refuse_removed(poller.database, poller.feed.name)
                    return poller.poll(scope, options)
        if poller.stop.is_set():
            raise StreamsError("stopped before every scope was polled")
        what = f"{poller.feed.name} {scope}".strip()
        raise StreamsError(f"another poller has been reading {what} for a while: try later")

    poller.record_orders(options, names)
    pool = ThreadPoolExecutor(_concurrency(poller.feed), f"poll {poller.feed.name}")
    try:
        return list(pool.map(in_turn, names))
    finally:
        pool.shutdown(cancel_futures=True)


def require_schedule(feed: Feed) -> Timetable:
    if feed.timetable is None:
        raise SettingsError(
            f'{feed.path}: set `every`, as in every = "60s", or `cron`; or pass --once'
        )
    return feed.timetable


class Schedule:
    """Each scope keeps its own time, so that a slow one delays no other while a thread is free.

    `delay` spreads the feeds of one process: it puts off each time of a `cron`.
    """

    def __init__(
        self,
        feed: Feed,
        options: PollOptions,
        backoff: Backoff,
        stop: threading.Event,
        delay: float = 0.0,
    ) -> None:
        self._timetable = require_schedule(feed)
        self._feed = feed
        self._options = options
        self._backoff = backoff
        self._stop = stop
        self._agenda = Agenda(self._timetable, delay)
        self._pauses = life.Pauses(feed.name)
        self._running: dict[Future[float | None], tuple[str, float]] = {}
        self._polled: set[str] = set()
        self._known_polls: dict[str, str] = {}
        """When each scope's last poll began, as far as the agenda has taken it into account."""
        self._request_number: int | None = None
        self._in_outage = False
        self._check_every: float = _CHECK_SECONDS
        self._listed_at = self._checked_at = -math.inf

    def run(self, poller: Poller) -> None:
        """Poll until stopped. It may be called again after an outage."""
        self._listed_at = self._checked_at = -math.inf
        try:
            while not self._stop.is_set():
                self._turn(poller)
        finally:
            wait(self._running)
            while self._running:
                self._agenda.give_back(self._running.popitem()[1][0], self._agenda.clock())

    def _turn(self, poller: Poller) -> None:
        agenda, free = self._agenda, _concurrency(self._feed) - len(self._running)
        starting = free > 0 and agenda.seconds_to_next <= 0
        self._keep_up(poller, starting)
        while free and (taken := agenda.take(self._pauses.pause_of)):
            wanted = agenda.wanted.pop(taken[0], None)
            self._running[in_thread(partial(self._poll, poller, taken[0], wanted))] = taken
            free -= 1
        pause = max(min(_CHECK_SECONDS, agenda.seconds_to_next), 0) if free else _TICK_SECONDS
        if not self._running:
            self._stop.wait(pause)
        for future in wait(self._running, pause, FIRST_COMPLETED).done:
            self._finish(future, *self._running.pop(future))

    def _keep_up(self, poller: Poller, starting: bool) -> None:
        """Learn of what others have changed: the scopes, the epoch, pauses and requests."""
        now, period = time.monotonic(), max(self._timetable.period, 1)
        if self._feed.scopes and self._feed.scopes.feed:  # it costs one lookup, if nothing is new
            period = min(period, _FOLLOW_SECONDS)
        if now - self._listed_at >= (min(period, max(period / 10, 60)) if starting else period):
            self._list_scopes(poller)
        if now - self._checked_at < (_TICK_SECONDS if starting else self._check_every):
            return
        if starting and epochs.latest(poller.database, self._feed.name) != poller.epoch:
            raise Unavailable(f"{self._feed.name} has begun a new epoch")
        began = time.monotonic()
        self._pauses.refresh(poller.database)
        self._check_every = min(
            max((time.monotonic() - began) / _CHECK_SHARE, _CHECK_SECONDS), _CHECK_SECONDS_MAX
        )
        if self._request_number != self._pauses.number:
            self._agenda.wake_paused()
            self._take_requests(poller)
        self._checked_at = now
        if not (self._in_outage or self._running or starting):
            self._backoff.end()

    def _list_scopes(self, poller: Poller) -> None:
        try:
            listed = poller.scopes.to_poll(poller.epoch, self._stop)
        except PollFailed as error:
            log.warning("scopes.unreadable", feed=self._feed.name, reason=str(error))
            self._listed_at = time.monotonic() - max(self._timetable.period - 60, 0)
            return
        if self._agenda.listed:
            self._agenda.list_scopes(listed, {})
        else:
            self._resume_from_ledger(poller, listed)
        self._listed_at = time.monotonic()

    def _resume_from_ledger(self, poller: Poller, listed: list[str]) -> None:
        """Fill the agenda after a restart. A scope whose last poll went well waits for its time."""
        unfinished = scopes.unfinished(poller.database, poller.epoch)
        self._known_polls = scopes.polled(poller.database, poller.epoch)
        poller.record_orders(self._options, listed)
        is_ordered = self._options.allow_deletes or self._options.rewind
        last_polls = {scope: moment(at) for scope, at in self._known_polls.items()}
        self._agenda.list_scopes(listed, {} if is_ordered else last_polls)
        for scope in unfinished:
            self._agenda.want(scope, 0)

    def _take_requests(self, poller: Poller) -> None:
        """One that was made while no poller ran counts too, unless a poll has begun since."""
        is_first = self._request_number is None
        requests = life.poll_requests(poller.database, self._feed.name, self._request_number)
        latest = {one.subject: one.statement.at for one in requests}
        if latest and not is_first:
            self._list_scopes(poller)
        for subject, at in latest.items():
            for scope in [subject] if subject else self._agenda.listed:
                if not is_first or self._known_polls.get(scope, "") < at:
                    self._agenda.want(scope, moment(at))
        self._request_number = self._pauses.number

    def _finish(self, future: Future[float | None], scope: str, due: float) -> None:
        agenda = self._agenda
        try:
            due = future.result() or due
            self._in_outage = False
            self._backoff.end()
        except Unavailable as error:
            self._in_outage, due = True, agenda.clock()
            self._backoff.wait(error)
        except SettingsError as error:
            if not self._polled:
                raise
            # The settings did work, so this may pass: a secret's file is empty while it is rotated.
            log.error("poll.failed", feed=self._feed.name, scope=scope, reason=str(error))
        finally:
            agenda.give_back(scope, agenda.clock() if scope in agenda.wanted else due)

    def _poll(self, poller: Poller, scope: str, wanted: float | None) -> float | None:
        """Poll a scope, or return when to look again if that is another poller's turn."""
        # What the user ordered at the start is for the first poll, not for every later one.
        later = replace(self._options, allow_deletes=False, rewind=False)
        options = later if scope in self._polled else self._options
        with lease(poller.database, self._feed, scope) as ours:
            if not ours or life.stops_polls(poller.database, self._pauses, scope):
                return self._agenda.clock() + min(self._timetable.period, _STANDBY_SECONDS)
            theirs = self._polled_by_another(poller, scope) if options == later else None
            if theirs and theirs >= (wanted or 0):
                due = self._agenda.after_poll_at(theirs)
                if due > self._agenda.clock():
                    return due
            polled = poller.poll(scope, options)
        self._polled.add(scope)
        if polled.outcome == "failed" and not self._stop.is_set():
            log.error("poll.failed", feed=self._feed.name, scope=scope, reason=polled.reason)
        return None

    def _polled_by_another(self, poller: Poller, scope: str) -> float | None:
        """When another poller began a poll that is news to us, if it saw it through."""
        polled_at = ScopeRecord(poller.database, poller.epoch, scope).polled_at(if_settled=True)
        if polled_at in ("", poller.began_at.get(scope), self._known_polls.get(scope)):
            return None
        self._known_polls[scope] = polled_at
        return moment(polled_at)
