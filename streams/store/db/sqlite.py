"""The embedded mode's one file."""

import re
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.store.db.database import Database, NoLedger, Row, marks

FILE_NAME = "streams.db"
_BUSY_SECONDS = 30
_IN_USE_MS = 500
_CACHE_KIB = 64 << 10
_ROWS_AT_ONCE = 100


class Sqlite(Database):
    dialect = "sqlite"

    def __init__(self, home: Path, *, create: bool) -> None:
        self.path = home / FILE_NAME
        self._locks = home / "locks"
        self._mutex = threading.RLock()
        if not create and not self.path.exists():
            raise NoLedger(
                f"there is no ledger in {home}: run the feed first, or set STREAMS_HOME "
                "(embedded mode) or STREAMS_KAFKA"
            )
        with self._guarded():
            if create:
                self._locks.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(
                self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connection.execute("PRAGMA synchronous = FULL")
            self._connection.execute("PRAGMA wal_autocheckpoint = 4000")
            if create:
                # Switching to WAL does not wait for another process that is doing the same.
                with FileLock(self._locks / "create", timeout=_BUSY_SECONDS):
                    self._connection.execute("PRAGMA page_size = 16384")
                    self._connection.execute("PRAGMA journal_mode = WAL")
            # Last, since SQLite turns it into a number of pages and keeps that if they grow.
            self._connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        try:
            self._migrate(allowed=create)
        except BaseException:
            self.close()
            raise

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

    def append(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Many rows to a statement, which is a fifth faster than `execute_many`."""
        lead, one = f"INSERT INTO {table} ({', '.join(columns)}) VALUES", f"({marks(len(columns))})"
        remaining = iter(rows)
        with self._guarded():
            while len(some := list(islice(remaining, _ROWS_AT_ONCE))) == _ROWS_AT_ONCE:
                sql = lead + ",".join([one] * _ROWS_AT_ONCE)
                self._connection.execute(sql, list(chain.from_iterable(some)))
            self._connection.executemany(lead + one, some)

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
        if self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            raise Unavailable(
                f"{self.path}: another program is reading it, so its log still holds old rows. "
                "Close that program, and run this again"
            )

    def _is_in_use(self) -> bool:
        """Any other connection to the file keeps us from locking it for ourselves."""
        self.query(f"PRAGMA busy_timeout = {_IN_USE_MS}")
        self.query("PRAGMA locking_mode = EXCLUSIVE")
        try:
            with self.transaction("migrate"):
                return False
        except Unavailable:
            return True
        finally:
            self.query("PRAGMA locking_mode = NORMAL")
            self.query(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")

    def _version(self) -> int:
        return int(self.query("PRAGMA user_version")[0][0])

    def _apply(self, script: str, version: int) -> None:
        self._connection.create_function("hash_bytes", 1, _hash_bytes, deterministic=True)
        # One statement at a time, because `executescript` would end the transaction.
        statement = ""
        for line in script.splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                self.execute(statement)
                statement = ""
        self.execute(f"PRAGMA user_version = {version}")


def _hash_bytes(text: Any) -> bytes | None:
    """A hash in hex, as bytes. What is no hash is kept as it is, so that `verify` finds it."""
    if isinstance(text, str) and re.fullmatch("[0-9a-f]{64}", text):
        return bytes.fromhex(text)
    return None if text is None else str(text).encode()
