"""The ledger for those who only look."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from streams.core.errors import StreamsError
from streams.store.db.database import Column, Database, Row


class ReadOnlyDatabase(Database):
    """Reads from a ledger, or from none, and drops every write."""

    def __init__(self, database: Database | None) -> None:
        self.dialect = database.dialect if database else "sqlite"
        self._database = database

    def query(self, sql: str, *parameters: Any) -> list[Row]:
        if not sql.lstrip().startswith("SELECT"):
            raise StreamsError("a dry run may only read the ledger")
        return self._database.query(sql, *parameters) if self._database else []

    def execute(self, sql: str, *parameters: Any) -> int:
        return 1

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Dropped."""

    def append(self, table: str, columns: Mapping[str, Column]) -> None:
        """Dropped."""

    def transaction(self, lock: str) -> AbstractContextManager[None]:
        return nullcontext()

    def lease(self, name: str, seconds: float) -> AbstractContextManager[bool]:
        return nullcontext(True)

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _version(self) -> int:
        raise StreamsError("a dry run migrates nothing")

    def _apply(self, script: str, version: int) -> None:
        raise StreamsError("a dry run migrates nothing")
