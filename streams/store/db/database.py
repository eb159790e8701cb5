"""What the ledger needs of a database."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, Self

import msgspec

from streams.core.errors import StreamsError

Row = tuple[Any, ...]
AT_PARTITION = "feed = ? AND epoch = ? AND partition = ?"
AT_SCOPE = "feed = ? AND epoch = ? AND scope = ?"


class Column(NamedTuple):
    """One column of many rows. Text is given in UTF-8."""

    kind: Literal["int4", "int8", "text", "bytes"]
    values: Sequence[Any]


class NoLedger(StreamsError):
    """Nothing has set the ledger up yet."""


class Database(ABC):
    """A ledger that threads may share. Parameters are `?`. An outage raises `Unavailable`."""

    dialect: str

    @abstractmethod
    def query(self, sql: str, *parameters: Any) -> list[Row]: ...

    def values(self, sql: str, *parameters: Any) -> list[Any]:
        """Give the first column of a query's rows."""
        return [row[0] for row in self.query(sql, *parameters)]

    def value(self, sql: str, *parameters: Any) -> Any:
        """Give the first column of a query's first row, or None if there is no row."""
        return next(iter(self.values(sql, *parameters)), None)

    def pages(self, sql: str, *parameters: Any, after: Any) -> Iterator[list[Row]]:
        """Repeat a query that has a LIMIT, each time beyond the last row's first column.

        That value, which is `after` at first, is the query's last parameter.
        """
        while rows := self.query(sql, *parameters, after):
            after = rows[-1][0]
            yield rows

    @abstractmethod
    def execute(self, sql: str, *parameters: Any) -> int:
        """How many rows it changed."""

    @abstractmethod
    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    @abstractmethod
    def append(self, table: str, columns: Mapping[str, Column]) -> None:
        """The fastest way to add rows that are known to be new."""

    @abstractmethod
    def transaction(self, lock: str) -> AbstractContextManager[None]:
        """No other transaction with this `lock` runs at the same time. They may be nested."""

    @abstractmethod
    def lease(self, name: str, seconds: float) -> AbstractContextManager[bool]:
        """Whether we got it, without waiting. It is freed if its holder dies."""

    def is_leased(self, name: str) -> bool:
        """Whether someone holds that lease now."""
        with self.lease(name, 1) as ours:
            return not ours

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def version(self) -> int:
        """How many migrations it has had."""

    @abstractmethod
    def apply_migration(self, script: str, version: int) -> None: ...

    def may_erase(self) -> bool:
        """Whether our role may blank entries."""
        return True

    def compact(self) -> None:  # noqa: B027
        """Make what was deleted leave the files, where the database lets us."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def marks(count: int) -> str:
    return ",".join("?" * count)


def json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


class OpenDatabase(Protocol):
    def __call__(self, *, create: bool = False) -> Database:
        """Open the ledger. With `create`, what is missing is created or migrated."""
