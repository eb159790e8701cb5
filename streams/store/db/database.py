"""What the ledger needs of a database, and its migrations."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.resources import files
from typing import Any, Literal, NamedTuple, Protocol, Self

from streams.core.errors import StreamsError
from streams.service.log import log

Row = tuple[Any, ...]


class Column(NamedTuple):
    """One column of many rows. Text is given in UTF-8."""

    kind: Literal["int4", "int8", "text", "bytes"]
    values: Sequence[Any]


class NoLedger(StreamsError):
    """Nothing has set the ledger up yet."""


class Database(ABC):
    """Safe to share between threads. Parameters are `?`. An outage raises `Unavailable`."""

    dialect: str

    @abstractmethod
    def query(self, sql: str, *parameters: Any) -> list[Row]: ...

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
    def _version(self) -> int: ...

    @abstractmethod
    def _apply(self, script: str, version: int) -> None: ...

    def may_erase(self) -> bool:
        """Whether our role may blank entries."""
        return True

    def compact(self) -> None:  # noqa: B027
        """Make what was deleted leave the files, where the database lets us."""

    def _migrate(self, *, allowed: bool) -> None:
        folder = files("streams.schemas") / self.dialect
        scripts = sorted(folder.iterdir(), key=lambda script: script.name)
        found = self._version()
        if found > len(scripts):
            raise StreamsError(
                f"the ledger has format {found}, and this release knows {len(scripts)}: upgrade it"
            )
        if found == len(scripts):
            return
        if not (allowed or found):
            raise NoLedger(
                "the ledger is not there yet: `streams run` or `ledger migrate` sets it up"
            )
        with self.transaction("migrate"):
            found = self._version()
            for version in range(found, len(scripts)):
                self._apply(scripts[version].read_text(encoding="utf-8"), version + 1)
            if found == 1:
                from streams.store.ledger.chained_tables import adopt

                adopt(self)
        if 0 < found < len(scripts):
            log.warning("ledger.migrated", reason="an earlier release can no longer open it")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def marks(count: int) -> str:
    return ",".join("?" * count)


class OpenDatabase(Protocol):
    def __call__(self, *, create: bool = False) -> Database:
        """Open the ledger. With `create`, what is missing is created or migrated."""
