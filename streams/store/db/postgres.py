"""Kafka mode's ledger database, with the leases on scopes. Our tables are in the schema
`streams`.

One thread renews all of a process's leases. A lease is free at once when its process has no
connection left, and after `LIFE_SECONDS` when that process is frozen or cut off.
"""

import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from hashlib import sha256
from struct import Struct
from typing import Any

import psycopg

from streams.core.errors import SettingsError, StreamsError
from streams.core.protocol.delta_batch import Piece, is_uniform, joined, optional, spelled
from streams.service.deadline import Deadline
from streams.store.db.database import Column, Database, Row
from streams.store.db.postgres_connection import READ_ONLY, Connection, Pool

LIFE_SECONDS = 20.0
_OVERTIME_SECONDS = 30
# A lease that a crash of the server loses is only free sooner, so nothing waits for the disk.
_NO_FLUSH = "RETURNING set_config('synchronous_commit', 'off', true)"
_UNTIL = "clock_timestamp() + make_interval(secs => %(life)s)"
_IS_FREE = """(leases.expires_at < clock_timestamp()
    OR coalesce(leases.process <> %(token)s AND pg_try_advisory_xact_lock(leases.process), false))
"""
_TAKE = f"""
    INSERT INTO leases VALUES (%(name)s, %(holder)s, %(process)s, {_UNTIL})
    ON CONFLICT (name_sha256) DO UPDATE
    SET holder = excluded.holder, process = excluded.process, expires_at = excluded.expires_at
    WHERE {_IS_FREE} {_NO_FLUSH}
"""
_IS_HELD = f"SELECT 1 FROM leases WHERE name_sha256 = %(name)s AND NOT {_IS_FREE}"
_RENEW = f"UPDATE leases SET expires_at = {_UNTIL} WHERE holder = ANY(%(holders)s) {_NO_FLUSH}"
_FREE = f"DELETE FROM leases WHERE name_sha256 = %(name)s AND holder = %(holder)s {_NO_FLUSH}"
# No timeout of the server's ends a COPY whose client has frozen or was cut off.
_END_ABANDONED = """
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND datname = current_database()
        AND (classid::bigint << 32 | objid::bigint) = ? AND objsubid = 1
        AND wait_event_type = 'Client' AND query_start < clock_timestamp() - interval '30s'
"""
_COPY_HEADER, _COPY_TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_INTEGERS = {"int4": Struct("!i"), "int8": Struct("!q")}
_LENGTH = _INTEGERS["int4"].pack
_WRITABLE = """
    SELECT current_setting('transaction_read_only') = 'off',
        has_database_privilege(current_database(), 'CREATE')
        OR EXISTS (SELECT FROM pg_namespace WHERE nspname = 'streams')
"""


class Leases:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._lock = threading.Lock()
        self._held: dict[str, Deadline] = {}
        self._unfreed: dict[str, str] = {}
        """By name, the holders that ended during an outage, and may still be in the table."""
        self._renewer: threading.Thread | None = None

    @contextmanager
    def hold(self, name: str, seconds: float) -> Iterator[bool]:
        """Whether we got the lease. It is not renewed much beyond `seconds`."""
        name = _hashed(name)
        if earlier := self._unfreed.pop(name, None):
            self._change(_FREE, name, earlier)
        holder = uuid.uuid4().hex
        if not self._change(_TAKE, name, holder):
            yield False
            return
        with self._lock:
            self._held[holder] = Deadline.after(seconds + _OVERTIME_SECONDS)
            if self._renewer is None:
                self._renewer = threading.Thread(target=self._renew, name="leases", daemon=True)
                self._renewer.start()
        try:
            yield True
        finally:
            with self._lock:
                del self._held[holder]
            with suppress(StreamsError):
                self._change(_FREE, name, holder)

    def is_held(self, name: str) -> bool:
        return self._run(_IS_HELD, name=_hashed(name))

    def _change(self, sql: str, name: str, holder: str) -> bool:
        try:
            return self._run(sql, name=name, holder=holder)
        except StreamsError:
            self._unfreed[name] = holder
            raise

    def _renew(self) -> None:
        while Deadline().sleep(LIFE_SECONDS / 4):
            with self._lock:
                if not self._held:
                    self._renewer = None
                    return
                holders = [holder for holder, end in self._held.items() if not end.expired]
            with suppress(StreamsError):  # each holder meets the outage in its own work
                self._run(_RENEW, holders=holders)

    def _run(self, sql: str, **given: object) -> bool:
        """Whether the statement met a row."""
        with self.pool.connection() as connection:
            token = self.pool.token
            process = token if connection.is_direct else None
            given |= {"life": LIFE_SECONDS, "token": token, "process": process}
            return bool(connection.execute(sql, given).fetchall())


def _hashed(name: str) -> str:
    return sha256(name.encode()).hexdigest()


class PostgresServer:
    """What the feeds of one process share: a pool of connections, and the renewal of leases."""

    def __init__(self, url: str | None) -> None:
        self._leases = Leases(Pool(url))

    def open(self) -> "Postgres":
        return Postgres(self._leases)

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

    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._pool = leases.pool
        self._transaction = _OpenTransaction()
        self._pool.idle.join()
        self._closed = False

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

    def append(self, table: str, columns: Mapping[str, Column]) -> None:
        """Send the rows as one COPY in PostgreSQL's binary format."""
        count = len(next(iter(columns.values())).values)
        fields = [piece for column in columns.values() for piece in _copied(column)]
        rows = joined(count, len(columns).to_bytes(2), *fields)
        data = b"".join([_COPY_HEADER, *rows, _COPY_TRAILER])
        sql = f"COPY {table} ({', '.join(columns)}) FROM STDIN (FORMAT BINARY)"
        with self._connected() as connection, connection.cursor().copy(sql) as copy:
            copy.write(data)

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
            self._pool.idle.leave()

    def may_erase(self) -> bool:
        sql = "SELECT has_column_privilege('streams.stored_entries', 'after', 'UPDATE')"
        return bool(self.value(sql))

    def version(self) -> int:
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = 'streams' AND tablename = 'migrations'"
        if not self.query(sql):
            return 0
        return int(self.value("SELECT max(version) FROM streams.migrations"))

    def apply_migration(self, script: str, version: int) -> None:
        with self._connected() as connection:
            if version == 1:
                if not self.query("SELECT 1 FROM pg_namespace WHERE nspname = 'streams'"):
                    connection.execute("CREATE SCHEMA streams")
                connection.execute("CREATE TABLE streams.migrations (version INTEGER PRIMARY KEY)")
            connection.execute(script)
        self.execute("INSERT INTO migrations VALUES (?)", version)


def _copied(column: Column) -> list[Piece]:
    """A column's fields in a binary COPY: each is its length and then its bytes."""

    def present(values: Sequence[Any]) -> list[Piece]:
        if column.kind in _INTEGERS:
            number = _INTEGERS[column.kind]
            return [_LENGTH(number.size), spelled(values, number.pack)]
        lengths = spelled(list(map(len, values)), _LENGTH)
        return [lengths, values[0] if is_uniform(values) else values]

    return optional(column.values, present, _LENGTH(-1))


def _marked(sql: str) -> str:
    return sql.replace("?", "%s")


def _lock_number(name: str) -> int:
    return int.from_bytes(sha256(f"streams {name}".encode()).digest()[:8], signed=True)
