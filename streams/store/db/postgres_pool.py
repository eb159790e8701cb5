"""The few connections that all the feeds of a process share, and their errors in our words."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.store.db import postgres_connection
from streams.store.db.postgres_connection import Connection, settings_from

CONNECTIONS_MAX = 12
_TURN_SECONDS = 20
_REST_SECONDS = 30
"""A connection that was idle for longer is not trusted: a firewall may have forgotten it."""
_NAME = "PostgreSQL (STREAMS_DATABASE_URL)"
READ_ONLY = f"{_NAME} takes no writes: it is a standby, or the database or role is set read-only"


class Pool:
    """Lends a connection for one statement or one transaction. It connects only when asked."""

    def __init__(self, url: str | None) -> None:
        self.token = secrets.randbits(63)
        """Each direct connection shares this advisory lock, so others can tell that we live."""
        self._settings = settings_from(url)
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(CONNECTIONS_MAX)
        self._idle: list[tuple[float, Connection]] = []
        self._users = 0
        self._last_failure: tuple[float, str] = (0.0, "")

    def join(self) -> None:
        with self._lock:
            self._users += 1

    def leave(self) -> None:
        """The last user to leave closes the connections."""
        with self._lock:
            self._users -= 1
            unused = not self._users
        if unused:
            self._close_idle()

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        asked_at = time.monotonic()
        if not self._turns.acquire(timeout=_TURN_SECONDS):
            raise Unavailable(f"{_NAME}: all our connections were busy for {_TURN_SECONDS} s")
        connection = None
        try:
            failed_at, message = self._last_failure
            if failed_at > asked_at:  # so that a queue does not sit out one outage in turns
                raise Unavailable(message)
            connection = self._take_idle() or self._connect()
            with connection.with_our_settings():
                yield connection
        except psycopg.Error as error:
            raise self.explained(error, connection) from None
        finally:
            if connection is not None:
                self._put_back(connection)
            self._turns.release()

    def explained(self, error: psycopg.Error, connection: Connection | None) -> StreamsError:
        """Our error for the driver's. After an outage, no earlier connection is used again."""
        message = f"{_NAME}: {str(error).splitlines()[0]}"
        if connection is not None and connection.went_silent:
            message = f"{_NAME}: no answer for {postgres_connection.SILENCE_SECONDS:g} s"
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            return SettingsError(f"{message}; see the grants in docs/security.md")
        if connection is not None and isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
            message = READ_ONLY
            connection.close()  # after a failover, the address may lead to the new primary
        if connection is None or connection.closed:
            self._last_failure = time.monotonic(), message
            self._close_idle()
        elif not isinstance(error, psycopg.OperationalError):
            return StreamsError(message)
        return Unavailable(message)

    def _connect(self) -> Connection:
        connection = Connection.open(self._settings)
        if connection.is_direct:
            connection.execute("SELECT pg_advisory_lock_shared(%s)", [self.token])
        return connection

    def _take_idle(self) -> Connection | None:
        """The one that was used last, so that any surplus grows old and is closed."""
        self._close_idle(time.monotonic() - _REST_SECONDS)
        while True:
            with self._lock:  # no system call under it: many feeds' threads would queue up
                if not self._idle:
                    return None
                connection = self._idle.pop()[1]
            if not connection.was_hung_up_on:
                return connection
            connection.close()

    def _put_back(self, connection: Connection) -> None:
        with self._lock:
            if (
                self._users
                and connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
            ):
                self._idle.append((time.monotonic(), connection))
            else:
                connection.close()

    def _close_idle(self, before: float = float("inf")) -> None:
        with self._lock:
            while self._idle and self._idle[0][0] < before:
                self._idle.pop(0)[1].close()
