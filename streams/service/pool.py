"""Keeps connections open between their uses: to PostgreSQL, to Kafka, and over HTTP."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Connection = TypeVar("Connection")


class IdleConnections(Generic[Connection]):
    """Holds the connections that nobody is using, for as long as someone has joined.

    One that was idle for `rest_seconds` is not trusted: a firewall may have forgotten it. Closing
    can be slow, so that is never done under the lock.
    """

    def __init__(self, close: Callable[[Connection], object], rest_seconds: float) -> None:
        self._close, self._rest_seconds = close, rest_seconds
        self._lock = threading.Lock()
        self._idle: list[tuple[float, Connection]] = []
        self._users = 0

    def __len__(self) -> int:
        return len(self._idle)

    def join(self) -> None:
        with self._lock:
            self._users += 1

    def leave(self) -> None:
        """End one `join`. The last user to leave closes the connections."""
        with self._lock:
            self._users -= 1
        self.close_stale()

    def take(self) -> Connection | None:
        """Return the one that was used last, so that any surplus grows old and is closed."""
        with self._lock:
            return self._idle.pop()[1] if self._idle else None

    def put(self, connection: Connection) -> None:
        with self._lock:
            self._idle.append((time.monotonic(), connection))
        self.close_stale()

    def close_stale(self, *, every: bool = False) -> None:
        """Close those that have rested too long or, after an outage, `every` one."""
        with self._lock:
            since = math.inf if every or not self._users else time.monotonic() - self._rest_seconds
            stale = [connection for at, connection in self._idle if at < since]
            del self._idle[: len(stale)]
        for connection in stale:
            self._close(connection)
