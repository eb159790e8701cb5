"""Connections to PostgreSQL, which all the feeds of a process share."""

import secrets
import selectors
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.feed.connections import checked_url
from streams.service.deadline import cut_socket
from streams.service.pool import IdleConnections
from streams.store.db.database import Row

SILENCE_SECONDS = 10.0
_OLDEST_VERSION = 13
# One system call, where the default takes four.
_Selector = getattr(selectors, "PollSelector", selectors.DefaultSelector)
CONNECTION_DEFAULTS = {
    "application_name": "snapshot-streams",
    "client_encoding": "UTF8",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}
_SET = """
    SELECT pg_backend_pid(),
        set_config('search_path', 'streams', {local}),
        set_config('jit', 'off', {local}),
        set_config('lock_timeout', '30s', {local}),
        set_config('idle_in_transaction_session_timeout', '30s', {local}),
        CASE current_setting('synchronous_commit')
            WHEN 'off' THEN set_config('synchronous_commit', 'on', {local}) END
"""
_IS_WORKING = """
    SELECT 1 FROM pg_stat_activity
    WHERE pid = %s AND state IN ('active', 'disabled')
        AND wait_event_type IS DISTINCT FROM 'Client'
"""

Settings = dict[str, Any]
CONNECTIONS_MAX = 12
_TURN_SECONDS = 20
_REST_SECONDS = 30
_NAME = "PostgreSQL (STREAMS_DATABASE_URL)"
READ_ONLY = f"{_NAME} takes no writes: it is a standby, or the database or role is set read-only"


def settings_from(url: str | None) -> Settings:
    try:
        given = conninfo_to_dict(checked_url(url, "STREAMS_DATABASE_URL"))
    except psycopg.Error:
        raise SettingsError(
            "STREAMS_DATABASE_URL should look like postgresql://user:password@host:5432/name"
        ) from None
    return CONNECTION_DEFAULTS | given | {"client_encoding": "UTF8", "autocommit": True}


class Connection(psycopg.Connection[Row]):
    """A connection that fails when the server falls silent, however long a sound query takes.

    After `SILENCE_SECONDS` without a byte, a second connection asks whether the server is still
    working on the statement. If it is not, or cannot be asked, this one is cut.
    """

    is_direct = True
    """False behind a pooler such as PgBouncer, where each transaction may get another session."""
    went_silent = False
    _settings: Settings
    _backend: int | None = None

    @classmethod
    def open(cls, settings: Settings) -> Self:
        connection = cls.connect(**settings)
        try:
            connection._set_up(settings)
        except BaseException:
            connection.close()
            raise
        return connection

    def _set_up(self, settings: Settings) -> None:
        self._settings = settings
        self._check_server()
        # A pooler hands out a process id of its own.
        self.is_direct = self.execute("SELECT pg_backend_pid()").fetchone() == (
            self.info.backend_pid,
        )
        if self.is_direct:
            self._backend = self.info.backend_pid
            self.execute(_SET.format(local="false"))
            self.execute("SET default_transaction_isolation = 'read committed'")
        else:
            self.prepare_threshold = None
            self.isolation_level = psycopg.IsolationLevel.READ_COMMITTED

    def _check_server(self) -> None:
        if (version := self.info.server_version // 10_000) < _OLDEST_VERSION:
            raise SettingsError(
                f"STREAMS_DATABASE_URL leads to PostgreSQL {version}, and the ledger needs "
                f"{_OLDEST_VERSION} or later"
            )
        encoding = self.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):  # the latter stores our bytes as they are
            raise SettingsError(
                f"the database in STREAMS_DATABASE_URL has the encoding {encoding}, which cannot "
                "hold every row. Make one with CREATE DATABASE name ENCODING 'UTF8' TEMPLATE "
                "template0, and move any ledger there with pg_dump"
            )

    @contextmanager
    def with_our_settings(self) -> Iterator[None]:
        """Behind a pooler, a transaction that holds the settings which a session would."""
        if self.is_direct:
            yield
            return
        self._backend = None
        with self.transaction():
            self._backend = self.execute(_SET.format(local="true")).fetchall()[0][0]
            yield
            self.execute("SELECT 1")  # psycopg leaves the block in silence if it is cut off

    @property
    def was_hung_up_on(self) -> bool:
        """Whether the server has written to this idle connection, as it does to end one."""
        with _Selector() as selector:
            selector.register(self.fileno(), selectors.EVENT_READ)
            return bool(selector.select(0))

    def wait(self, gen: Any, *given: Any, **options: Any) -> Any:
        return super().wait(self._minding_silence(gen), *given, **options)

    def _minding_silence(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Pass on psycopg's I/O steps. It sends a false value when a short wait brought nothing."""
        heard_at, given_up = time.monotonic(), False
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard_at, given_up = time.monotonic(), False
                elif given_up:  # one wait later, in case the reply came while we were asking
                    self.went_silent = True
                    cut_socket(self.fileno())
                elif time.monotonic() - heard_at > SILENCE_SECONDS:
                    given_up, heard_at = not self._server_is_working(), time.monotonic()
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    def _server_is_working(self) -> bool:
        if self._backend is None:
            return False
        with suppress(psycopg.Error), Connection.connect(**self._settings) as other:
            return bool(other.execute(_IS_WORKING, [self._backend]).fetchall())
        return False


class Pool:
    """Lends a connection for one statement or one transaction. It connects only when asked.

    psycopg's own pool connects in threads of its own, and so turns a wrong password or an outage
    into a timeout that names no cause.
    """

    def __init__(self, url: str | None) -> None:
        self.token = secrets.randbits(63)
        """Each direct connection shares this advisory lock, so others can tell that we live."""
        self._settings = settings_from(url)
        self._turns = threading.Semaphore(CONNECTIONS_MAX)
        self.idle = IdleConnections[Connection](Connection.close, _REST_SECONDS)
        self._last_failure: tuple[float, str] = (0.0, "")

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
            message = f"{_NAME}: no answer for {SILENCE_SECONDS:g} s"
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            return SettingsError(f"{message}; see the grants in docs/security.md")
        if connection is not None and isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
            message = READ_ONLY
            connection.close()  # after a failover, the address may lead to the new primary
        if connection is None or connection.closed:
            self._last_failure = time.monotonic(), message
            self.idle.close_stale(every=True)
        elif not isinstance(error, psycopg.OperationalError):
            return StreamsError(message)
        return Unavailable(message)

    def _connect(self) -> Connection:
        connection = Connection.open(self._settings)
        if connection.is_direct:
            connection.execute("SELECT pg_advisory_lock_shared(%s)", [self.token])
        return connection

    def _take_idle(self) -> Connection | None:
        self.idle.close_stale()
        while (connection := self.idle.take()) and connection.was_hung_up_on:
            connection.close()
        return connection

    def _put_back(self, connection: Connection) -> None:
        if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
            self.idle.put(connection)
        else:
            connection.close()
