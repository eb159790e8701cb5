"""When each of a feed's scopes is polled next. No I/O: the schedule tells it what happened."""

import time
from collections.abc import Callable, Iterable, Mapping

from streams.feed.timetable import Cron, Timetable
from streams.stages.poller.due_queue import DueQueue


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
        while found := self._queue.take(now):
            due, scope = found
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
