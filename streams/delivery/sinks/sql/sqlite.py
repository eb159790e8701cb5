"""SQLite, as a SQL sink's target."""

import sqlite3
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

from streams.delivery.sinks.sql.dialect import Dialect
from streams.feed.sink_settings import ColumnType

_BUSY_SECONDS = 5


class Target(Dialect):
    # A decimal's column has no type, since any numeric one would round what is stored as text.
    types: ClassVar[dict[ColumnType, str]] = {
        **dict.fromkeys(("text", "timestamp", "date", "json"), "TEXT"),
        "integer": "INTEGER",
        "decimal": "",
        "float": "REAL",
        "boolean": "BOOLEAN",
    }
    second_digits = 1000
    begin = "BEGIN IMMEDIATE"
    locking = ""

    def __init__(self, path: Path) -> None:
        self.connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, sqlite3.DataError | sqlite3.IntegrityError)

    def exists(self, table: str) -> bool:
        return bool(self.execute("SELECT 1 FROM pragma_table_info(?)", table).fetchall())

    def table(self, name: str) -> str:
        return self.quote(name)

    def decimal(self, text: str) -> Any:
        """Return a number if it reads back with the same digits, and else the text."""
        if "." not in text and len(text) < 19:
            return int(text)
        return (
            float(text) if len(text) < 16 or Decimal(repr(float(text))) == Decimal(text) else text
        )

    def retype(self, table: str, name: str, kind: ColumnType, *, keep: bool) -> None:
        table, column, draft = self.table(table), self.quote(name), '"_streams_draft"'
        self.execute(f"ALTER TABLE {table} ADD COLUMN {draft} {self.types[kind]}")
        if keep:
            self.execute(f"UPDATE {table} SET {draft} = {column}")
        self.execute(f"ALTER TABLE {table} DROP COLUMN {column}")
        self.execute(f"ALTER TABLE {table} RENAME COLUMN {draft} TO {column}")

    def purge(self) -> bool:
        self.execute("VACUUM")
        return not self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
