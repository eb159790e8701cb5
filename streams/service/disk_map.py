"""A mapping of bytes to bytes that spills to a temporary file, for work on millions of keys."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from weakref import finalize

from streams.core.errors import StreamsError

_MEMORY_KIB = 16 << 10
_PAGE_KEYS = 5000


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StreamsError(f"a temporary file: {error}. Set TMPDIR to a folder with room") from None


class DiskMap:
    """Maps keys to bytes. SQLite makes the file only when it needs one, and unlinks it at once."""

    def __init__(self) -> None:
        self._connection = connection = sqlite3.connect("", check_same_thread=False)
        finalize(self, connection.close)
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute(f"PRAGMA cache_size = -{_MEMORY_KIB}")
        connection.execute("CREATE TABLE map (key BLOB NOT NULL UNIQUE, value BLOB NOT NULL)")
        self._is_empty = True

    def update(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        with _explained():
            written = self._connection.executemany(
                "INSERT OR REPLACE INTO map VALUES (?, ?)", pairs
            )
        self._is_empty = self._is_empty and not written.rowcount

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those keys that have one."""
        values: dict[bytes, bytes] = {}
        remaining = iter(keys)
        while not self._is_empty and (chunk := list(islice(remaining, _PAGE_KEYS))):
            sql = f"SELECT key, value FROM map WHERE key IN ({', '.join('?' * len(chunk))})"
            with _explained():
                values.update(self._connection.execute(sql, chunk))
        return values

    def pages(self) -> Iterator[dict[bytes, bytes]]:
        """Yield all keys and values, in key order."""
        sql = f"SELECT key, value FROM map WHERE key > ? ORDER BY key LIMIT {_PAGE_KEYS}"
        after = b""
        with _explained():
            while page := dict(self._connection.execute(sql, (after,))):
                after = next(reversed(page))
                yield page
