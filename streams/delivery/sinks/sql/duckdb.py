"""DuckDB, as a SQL sink's target."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from streams.delivery.sinks.sql.dialect import Columns, Dialect, Rows
from streams.feed.sink_settings import ColumnType
from streams.feed.tables import needing_extra

with needing_extra("duckdb"):
    import duckdb

# It takes a millisecond for each row of parameters, so a batch travels as one JSON text.
_BATCH = """(SELECT unnest(from_json(?, '[["VARCHAR"]]')) AS cells) AS batch"""


class Target(Dialect):
    types: ClassVar[dict[ColumnType, str]] = {
        "text": "VARCHAR",
        "integer": "BIGINT",
        "decimal": "DECIMAL(38, 18)",
        "float": "DOUBLE",
        "boolean": "BOOLEAN",
        "timestamp": "TIMESTAMP",
        "date": "DATE",
        "json": "JSON",
    }
    locking = ""
    decimal_digits = (20, 18)

    def __init__(self, path: Path) -> None:
        self.connection = duckdb.connect(path)

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, duckdb.DataError | duckdb.IntegrityError)

    def exists(self, table: str) -> bool:
        schema, _, name = table.lower().rpartition(".")
        sql = """SELECT 1 FROM information_schema.tables
            WHERE lower(table_schema) = ? AND lower(table_name) = ?"""
        return bool(self.execute(sql, schema or "main", name).fetchall())

    def changed_one(self, sql: str, *parameters: Any) -> bool:
        return bool(self.execute(sql, *parameters).fetchall() == [(1,)])

    def index(self, table: str, name: str, column: str) -> None:
        """It joins without an index, and alters no table that has one."""

    def insert(self, table: str, columns: Columns, rows: Rows) -> None:
        self.upsert(table, columns, (), rows)

    def upsert(self, table: str, columns: Columns, key: Sequence[str], rows: Rows) -> None:
        into = f"INSERT INTO {self.table(table)} ({self.listed(columns)})"
        conflict = self._on_conflict(columns, key) if key else ""
        self._with_batch(f"{into} SELECT {self._cells(columns)} FROM {_BATCH} {conflict}", rows)

    def delete(self, table: str, key: Columns, rows: Rows) -> None:
        keys = f"({self.listed(key)}) IN (SELECT {self._cells(key)} FROM {_BATCH})"
        self._with_batch(f"DELETE FROM {self.table(table)} WHERE {keys}", rows)

    def close_versions(self, table: str, rows: Rows) -> None:
        at = "CAST(batch.cells[1] AS TIMESTAMP)"
        self._with_batch(
            f"UPDATE {self.table(table)} SET valid_to = {at} FROM {_BATCH} "
            f"WHERE _key_hash = batch.cells[2] "
            f"AND (valid_to IS NULL OR (valid_to > {at} AND valid_from < {at}))",
            rows,
        )

    def _cells(self, columns: Columns) -> str:
        kinds = enumerate(columns.values(), 1)
        return ", ".join(f"CAST(batch.cells[{n}] AS {self.types[kind]})" for n, kind in kinds)

    def _with_batch(self, sql: str, rows: Rows) -> None:
        self.execute(sql, msgspec.json.encode(rows).decode())
