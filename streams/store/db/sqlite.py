"""The embedded mode's one file."""

import re
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.protocol.delta_batch import is_uniform
from streams.store.db.database import Column, Database, NoLedger, Row

FILE_NAME = "streams.db"
_BUSY_SECONDS = 30
_CACHE_KIB, _WRITER_CACHE_KIB = 4 << 10, 56 << 10
"""A reader seldom comes back to a page, and fresh memory costs more than reading it again."""
_MANY_ROWS = 2000
_STATEMENT_ROWS = 1024, 256, 64, 16, 4, 1
"""Few sizes, since each statement is compiled, and then kept."""


class Sqlite(Database):
    dialect = "sqlite"

    def __init__(self, home: Path, *, create: bool) -> None:
        self.path = home / FILE_NAME
        self._locks = home / "locks"
        self._mutex = threading.RLock()
        self._has_large_cache = False
        if not create and not self.path.exists():
            raise NoLedger(
                f"there is no ledger in {home}: run the feed first, or set STREAMS_HOME "
                "(embedded mode) or STREAMS_KAFKA"
            )
        with self._guarded():
            if create:
                self._make_home()
            self._connection = sqlite3.connect(
                self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connection.execute("PRAGMA synchronous = FULL")
            self._connection.execute("PRAGMA fullfsync = ON")  # macOS's fsync stops at the drive
            self._connection.execute("PRAGMA wal_autocheckpoint = 4000")
            if create:
                # Switching to WAL does not wait for another process that is doing the same.
                with FileLock(self._locks / "create", timeout=_BUSY_SECONDS):
                    self._connection.execute("PRAGMA page_size = 16384")
                    self._connection.execute("PRAGMA journal_mode = WAL")
            # Last, since SQLite turns it into a number of pages and keeps that if they grow.
            self._connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")

    def _make_home(self) -> None:
        """A new home is its owner's alone. So is a new file, in a folder that has other uses."""
        home = self.path.parent
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.path.exists():
            if not any(home.iterdir()):
                with suppress(PermissionError):  # such as a volume that another user owns
                    home.chmod(0o700)
            with suppress(FileExistsError):
                self.path.touch(0o600, exist_ok=False)  # SQLite gives its log the same mode
        self._locks.mkdir(exist_ok=True)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._mutex:
            try:
                yield
            except sqlite3.OperationalError as error:
                raise Unavailable(f"{self.path}: {error}") from None
            except sqlite3.DatabaseError as error:
                raise StreamsError(f"{self.path}: {error}") from None
            except (PermissionError, NotADirectoryError, FileExistsError) as error:
                raise SettingsError(f"STREAMS_HOME: {self.path.parent}: {error.strerror}") from None
            except OSError as error:
                raise Unavailable(f"{self.path.parent}: {error.strerror or error}") from None

    def query(self, sql: str, *parameters: Any) -> list[Row]:
        with self._guarded():
            return self._connection.execute(sql, parameters).fetchall()

    def execute(self, sql: str, *parameters: Any) -> int:
        with self._guarded():
            return self._connection.execute(sql, parameters).rowcount

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self._guarded():
            self._connection.executemany(sql, rows)

    def append(self, table: str, columns: Mapping[str, Column]) -> None:
        """Insert by long statements, which SQLite runs while other threads have the GIL.

        Binding a value costs more than storing it, so one that all rows share is bound once.
        """
        start, count = 0, len(next(iter(columns.values())).values)
        if count >= _MANY_ROWS and not self._has_large_cache:
            self._has_large_cache = True
            self.execute(f"PRAGMA cache_size = -{_WRITER_CACHE_KIB}")  # for the index of keys
        shared = {name: column for name, column in columns.items() if is_uniform(column.values)}
        varying = {name: column for name, column in columns.items() if name not in shared}
        bound = [_bound(column, f"?{n}") for n, column in enumerate(shared.values(), 1)]
        row = f"({','.join([*bound, *(_bound(column, '?') for column in varying.values())])})"
        lead = f"INSERT INTO {table} ({', '.join([*shared, *varying])}) VALUES"
        once = [column.values[0] for column in shared.values()]
        for size in _STATEMENT_ROWS:
            while start + size <= count:
                values = once + [None] * (size * len(varying))
                for at, column in enumerate(varying.values(), len(once)):
                    values[at :: len(varying)] = _quick_to_bind(column.values[start : start + size])
                with self._guarded():
                    self._connection.execute(lead + ",".join([row] * size), values)
                start += size

    @contextmanager
    def transaction(self, lock: str) -> Iterator[None]:
        with self._mutex:
            if self._connection.in_transaction:
                yield
                return
            self.execute("BEGIN IMMEDIATE")
            try:
                yield
                self.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self.execute("ROLLBACK")

    @contextmanager
    def lease(self, name: str, seconds: float) -> Iterator[bool]:
        lock = FileLock(self._locks / sha256(name.encode()).hexdigest()[:32], timeout=0)
        with self._guarded():
            try:
                self._locks.mkdir(exist_ok=True)
                lock.acquire()
            except Timeout:
                pass
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def close(self) -> None:
        with self._guarded():
            self._connection.close()

    def compact(self) -> None:
        """Write the file anew, since old rows may lie in any free space, and empty its log."""
        self.execute("VACUUM")
        if self.value("PRAGMA wal_checkpoint(TRUNCATE)"):
            raise Unavailable(
                f"{self.path}: another program is reading it, so its log still holds old rows. "
                "Close that program, and run this again"
            )

    def version(self) -> int:
        return int(self.value("PRAGMA user_version"))

    def apply_migration(self, script: str, version: int) -> None:
        self._connection.create_function("hash_bytes", 1, _hash_bytes, deterministic=True)
        # One statement at a time, because `executescript` would end the transaction.
        statement = ""
        for line in script.splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                self.execute(statement)
                statement = ""
        self.execute(f"PRAGMA user_version = {version}")


def _quick_to_bind(values: Sequence[Any]) -> Iterable[Any]:
    """sqlite3 searches for an adapter for each `bytes`, which takes longer than to copy it."""
    return map(bytearray, values) if type(values[0]) is bytes and all(values) else values


def _bound(column: Column, parameter: str) -> str:
    return f"CAST({parameter} AS TEXT)" if column.kind == "text" else parameter


def _hash_bytes(text: Any) -> bytes | None:
    """A hash in hex, as bytes. What is no hash is kept as it is, so that `verify` finds it."""
    if isinstance(text, str) and re.fullmatch("[0-9a-f]{64}", text):
        return bytes.fromhex(text)
    return None if text is None else str(text).encode()
