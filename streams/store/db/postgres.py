"""The Kafka mode's ledger database. Our tables are in the schema `streams`."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from hashlib import sha256
from typing import Any

import psycopg

from streams.core.errors import SettingsError, StreamsError
from streams.store.db.database import Database, Row
from streams.store.db.postgres_connection import Connection
from streams.store.db.postgres_leases import Leases
from streams.store.db.postgres_pool import READ_ONLY, Pool

# No timeout of the server's ends a COPY whose client has frozen or was cut off.
_END_ABANDONED = """
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND datname = current_database()
        AND (classid::bigint << 32 | objid::bigint) = ? AND objsubid = 1
        AND wait_event_type = 'Client' AND query_start < clock_timestamp() - interval '30s'
"""
_WRITABLE = """
    SELECT current_setting('transaction_read_only') = 'off',
        has_database_privilege(current_database(), 'CREATE')
        OR EXISTS (SELECT FROM pg_namespace WHERE nspname = 'streams')
"""


class PostgresServer:
    """What the feeds of one process share: a pool of connections, and the renewal of leases."""

    def __init__(self, url: str | None) -> None:
        self._leases = Leases(Pool(url))

    def open(self, *, create: bool) -> "Postgres":
        return Postgres(self._leases, create=create)

    def check_writable(self) -> None:
        """Refuse a database in which the stages could not write, or not set the ledger up."""
        with self._leases.pool.connection() as connection:
            [(takes_writes, has_schema)] = connection.execute(_WRITABLE).fetchall()
        if not takes_writes:
            raise SettingsError(READ_ONLY)
        if not has_schema:
            raise SettingsError(
                "the role in STREAMS_DATABASE_URL may not create the schema `streams`: run "
                "`streams ledger migrate` as the database's owner, and see docs/security.md"
            )


class _OpenTransaction(threading.local):
    connection: Connection | None = None


class Postgres(Database):
    """Holds a connection only during a statement or a transaction, so it outlasts an outage."""

    dialect = "postgres"

    def __init__(self, leases: Leases, *, create: bool) -> None:
        self._leases = leases
        self._pool = leases.pool
        self._transaction = _OpenTransaction()
        self._pool.join()
        self._closed = False
        try:
            self._migrate(allowed=create)
        except StreamsError:
            self.close()
            raise

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        """This thread's transaction's connection, or else any."""
        if (connection := self._transaction.connection) is None:
            with self._pool.connection() as connection:
                yield connection
            return
        try:
            yield connection
        except psycopg.Error as error:
            raise self._pool.explained(error, connection) from None

    def query(self, sql: str, *parameters: Any) -> list[Row]:
        with self._connected() as connection:
            return connection.execute(_marked(sql), parameters).fetchall()

    def execute(self, sql: str, *parameters: Any) -> int:
        with self._connected() as connection:
            return connection.execute(_marked(sql), parameters).rowcount

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self._connected() as connection:
            connection.cursor().executemany(_marked(sql), rows)

    def append(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        sql = f"COPY {table} ({', '.join(columns)}) FROM STDIN"
        with self._connected() as connection, connection.cursor().copy(sql) as copy:
            for row in rows:
                copy.write_row(row)

    @contextmanager
    def transaction(self, lock: str) -> Iterator[None]:
        number, outer, blocked = _lock_number(lock), self._transaction.connection, False
        try:
            with self._connected() as connection, connection.transaction():
                self._transaction.connection = connection
                try:
                    connection.execute("SELECT pg_advisory_xact_lock(%s)", [number])
                except psycopg.errors.LockNotAvailable:
                    blocked = True
                    raise
                yield
                self.query("SELECT 1")  # psycopg leaves the block in silence if it is cut off
        finally:
            self._transaction.connection = outer
            if blocked:
                with suppress(StreamsError):
                    self.query(_END_ABANDONED, number)

    def lease(self, name: str, seconds: float) -> AbstractContextManager[bool]:
        return self._leases.hold(name, seconds)

    def is_leased(self, name: str) -> bool:
        return self._leases.is_held(name)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._pool.leave()

    def may_erase(self) -> bool:
        sql = "SELECT has_column_privilege('streams.stored_entries', 'after', 'UPDATE')"
        return bool(self.query(sql)[0][0])

    def _is_in_use(self) -> bool:
        sql = """SELECT 1 FROM pg_stat_activity WHERE datname = current_database()
            AND application_name = 'snapshot-streams'
            AND backend_start < clock_timestamp() - interval '5s' AND pid <> pg_backend_pid()"""
        return bool(self.query(sql))

    def _version(self) -> int:
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = 'streams' AND tablename = 'migrations'"
        if not self.query(sql):
            return 0
        return int(self.query("SELECT max(version) FROM streams.migrations")[0][0])

    def _apply(self, script: str, version: int) -> None:
        with self._connected() as connection:
            if version == 1:
                if not self.query("SELECT 1 FROM pg_namespace WHERE nspname = 'streams'"):
                    connection.execute("CREATE SCHEMA streams")
                connection.execute("CREATE TABLE streams.migrations (version INTEGER PRIMARY KEY)")
            connection.execute(script)
        self.execute("INSERT INTO migrations VALUES (?)", version)


def _marked(sql: str) -> str:
    return sql.replace("?", "%s")


def _lock_number(name: str) -> int:
    return int.from_bytes(sha256(f"streams {name}".encode()).digest()[:8], signed=True)
