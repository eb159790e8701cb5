"""When each of a feed's scopes is polled next. It does no I/O."""

import heapq
import math
import time
from collections.abc import Callable, Iterable, Mapping

from streams.feed.timetable import Cron, Timetable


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
