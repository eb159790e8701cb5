"""SQLite, as a SQL sink's target."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

from streams.delivery.sinks.sql.dialect import Dialect
from streams.feed.sink_settings import ColumnType

_BUSY_SECONDS = 5
_CACHE_KIB = 32_768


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
        self.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")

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

    def tables_named(self, name: str) -> list[str]:
        sql = "SELECT name FROM sqlite_master WHERE name = ? OR name GLOB '*.' || ?"
        return [table for (table,) in self.execute(sql, name, name).fetchall()]

    def _unqualified(self, table: str) -> str:
        return self.quote(table)

    @contextmanager
    def dependents_aside(self, table: str, columns: list[str] | None) -> Iterator[None]:
        sql = """SELECT type, name, sql FROM sqlite_master WHERE type IN ('view', 'trigger')
            OR (type = 'index' AND sql IS NOT NULL AND tbl_name = ? COLLATE NOCASE)
            ORDER BY type = 'trigger', rowid"""
        dependents = self.execute(sql, table).fetchall()
        for kind, name, _ in reversed(dependents):
            self.execute(f"DROP {kind} {self.quote(name)}")
        yield
        for _, name, definition in dependents:
            if not self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", name).fetchall():
                self.execute(definition)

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
