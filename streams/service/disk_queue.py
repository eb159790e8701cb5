"""Items that must wait their turn, in bounded memory."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO, Generic, Self, TypeVar

from streams.core.errors import PollFailed

MEMORY_BYTES = 8 << 20
_OVERHEAD_BYTES = 400
T = TypeVar("T")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PollFailed(
            f"rows could not be kept in a temporary file: {error.strerror}. Set TMPDIR to a folder "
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
