"""A queue and a map that spill to a temporary file, for work on millions of rows."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from tempfile import TemporaryFile
from typing import IO, Generic, Self, TypeVar
from weakref import finalize

from streams.core.errors import PollFailed, StreamsError

MEMORY_BYTES = 8 << 20
_OVERHEAD_BYTES = 400
T = TypeVar("T")
_MEMORY_KIB = 16 << 10
_PAGE_KEYS = 5000


@contextmanager
def _explained(
    caught: type[Exception] = OSError, kind: type[StreamsError] = PollFailed
) -> Iterator[None]:
    try:
        yield
    except caught as error:
        cause = getattr(error, "strerror", error)
        raise kind(
            f"rows could not be kept in a temporary file: {cause}. Set TMPDIR to a folder "
            "with room for a whole snapshot"
        ) from None


class DiskQueue(Generic[T]):
    """Gives its items back in order, as often as it is asked.

    Past `MEMORY_BYTES` they wait in a file without a name, which goes with the process however
    that ends.
    """

    def __init__(self) -> None:
        self._items: list[T] = []
        self._size = 0
        self._file: IO[bytes] | None = None
        self._ends = [0]

    def add(self, item: T, size: int) -> None:
        """Add an item that can be pickled, and that holds about `size` bytes."""
        self._items.append(item)
        self._size += size + _OVERHEAD_BYTES
        if self._size > MEMORY_BYTES:
            with _explained():
                self._file = self._file or TemporaryFile(prefix="streams-")  # noqa: SIM115
                self._file.seek(self._ends[-1])
                pickle.dump(self._items, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
            self._ends.append(self._file.tell())
            self._items, self._size = [], 0

    def __iter__(self) -> Iterator[T]:
        for start in self._ends[:-1]:
            assert self._file is not None
            with _explained():
                self._file.seek(start)
                items = pickle.load(self._file)
            yield from items
        yield from self._items

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # it would write what a full disk has refused already
                self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class DiskMap:
    """Maps keys to bytes. SQLite makes the file only when it needs one, and unlinks it at once."""

    def __init__(self) -> None:
        import sqlite3  # which a process that needs only a queue should not wait for

        self._explained = partial(_explained, sqlite3.OperationalError, StreamsError)
        self._connection = connection = sqlite3.connect("", check_same_thread=False)
        finalize(self, connection.close)
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute(f"PRAGMA cache_size = -{_MEMORY_KIB}")
        connection.execute("CREATE TABLE map (key BLOB NOT NULL UNIQUE, value BLOB NOT NULL)")
        self._is_empty = True

    def update(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        with self._explained():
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
            with self._explained():
                values.update(self._connection.execute(sql, chunk))
        return values

    def pages(self) -> Iterator[dict[bytes, bytes]]:
        """Yield all keys and values, in key order."""
        sql = f"SELECT key, value FROM map WHERE key > ? ORDER BY key LIMIT {_PAGE_KEYS}"
        after = b""
        with self._explained():
            while page := dict(self._connection.execute(sql, (after,))):
                after = next(reversed(page))
                yield page
