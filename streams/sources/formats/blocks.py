"""The unit in which rows leave a source: a block of records that nobody has parsed yet."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol, TypeVar

import msgspec

from streams.service.processes import Packed

BLOCK_ROWS = 1000
BLOCK_BYTES = 1 << 20
_BLOCK_SECONDS = 0.25
ENCODING_HINT = 'set `encoding` under [source] to its charset, such as "windows-1252" or "utf-16"'
_Other = TypeVar("_Other")


@dataclass(frozen=True)
class Unreadable:
    """A record that could not be decoded or parsed."""

    raw: bytes
    reason: str
    line: int | None = None

    @classmethod
    def recoded(cls, utf8: bytes, reason: object, line: int | None, encoding: str) -> "Unreadable":
        """Give the record in the source's own bytes. A wrong charset is the likelier reason."""
        try:
            utf8.decode()
        except UnicodeDecodeError:
            reason = f"the row is not {encoding}: {ENCODING_HINT}"
        if encoding not in ("utf-8", "utf-8-sig"):
            utf8 = utf8.decode("utf-8", "surrogatepass").encode(encoding, "surrogateescape")
        return cls(utf8, str(reason), line)


class Table(Protocol):
    """What turns the lines of a CSV or TSV file into rows."""

    @property
    def id(self) -> bytes:
        """Equal records give equal rows under tables with equal ids."""

    def to_json(self, records: list[bytes]) -> list[bytes]:
        """Give one row for each record. It never fails: the reader has checked the records."""


@dataclass(frozen=True, slots=True)
class RowBlock:
    """A run of a source's records, in its order."""

    records: list[bytes]
    """In UTF-8, unchecked. Without a `table`, each should be a JSON object, on one line."""
    lines: Sequence[int] = ()
    """The line, or else the row number, at which each record starts. Empty if unknown."""
    table: Table | None = None
    encoding: str = "utf-8"
    """The source's own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return RowBlock, (Packed(self.records), self.lines, self.table, self.encoding)

    def rows(self) -> list[bytes]:
        """Give each record as JSON text."""
        return self.table.to_json(self.records) if self.table else self.records

    def line(self, index: int) -> int | None:
        return self.lines[index] if self.lines else None

    def unreadable(self, index: int, reason: object) -> Unreadable:
        return Unreadable.recoded(self.records[index], reason, self.line(index), self.encoding)

    def split(self, size: int) -> Iterator["RowBlock"]:
        """Give the same records in blocks of at most `size`."""
        if len(self.records) <= size:
            yield self
            return
        for at in range(0, len(self.records), size):
            part = slice(at, at + size)
            yield replace(self, records=self.records[part], lines=self.lines[part])


@lru_cache(maxsize=64)
def row_maker(names: tuple[str, ...]) -> Callable[..., object]:
    """Give what turns a row's values into an object that msgspec writes with these names."""
    fields = {f"field{at}": name for at, name in enumerate(names)}
    try:
        return msgspec.defstruct("Row", list(fields), rename=fields, gc=False)
    except ValueError:  # a struct is faster, but takes no name with a quote or a line break
        return lambda *values: dict(zip(names, values, strict=True))


def record_count(item: object) -> int:
    """Count the source's records in one of its items."""
    return len(item.records) if isinstance(item, RowBlock) else int(isinstance(item, Unreadable))


def in_blocks(
    items: Iterable[tuple[int, bytes] | _Other],
) -> Generator[RowBlock | _Other, None, None]:
    """Gather (line, JSON row) pairs into blocks, and pass on any other item in its place.

    A slow source's block does not wait to be full. The rows before a failure still come out.
    """
    rows: list[bytes] = []
    lines: list[int] = []
    size, due = 0, 0.0
    try:
        for item in items:
            if isinstance(item, tuple):
                due = due if rows else time.monotonic() + _BLOCK_SECONDS
                lines.append(item[0])
                rows.append(item[1])
                size += len(item[1])
                if len(rows) < BLOCK_ROWS and size < BLOCK_BYTES and time.monotonic() < due:
                    continue
            if rows:
                yield RowBlock(rows, lines)
                rows, lines, size = [], [], 0
            if not isinstance(item, tuple):
                yield item
    except Exception:
        if rows:
            yield RowBlock(rows, lines)
        raise
    if rows:
        yield RowBlock(rows, lines)
