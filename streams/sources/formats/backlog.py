"""Items that must wait for the rest of their document, in bounded memory."""

import pickle
from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import IO, Generic, Self, TypeVar

MEMORY_BYTES = 8 << 20
_OVERHEAD_BYTES = 400
T = TypeVar("T")


class Backlog(Generic[T]):
    """Gives its items back in order. Past `MEMORY_BYTES` they wait in a nameless temporary file."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._size = 0
        self._file: IO[bytes] | None = None
        self._spills = 0

    def add(self, item: T, size: int) -> None:
        self._items.append(item)
        self._size += size + _OVERHEAD_BYTES
        if self._size > MEMORY_BYTES:
            self._file = self._file or TemporaryFile()  # noqa: SIM115
            pickle.dump(self._items, self._file, pickle.HIGHEST_PROTOCOL)
            self._items, self._size, self._spills = [], 0, self._spills + 1

    def __iter__(self) -> Iterator[T]:
        if self._file:
            self._file.seek(0)
            for _ in range(self._spills):
                yield from pickle.load(self._file)
        yield from self._items

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()
