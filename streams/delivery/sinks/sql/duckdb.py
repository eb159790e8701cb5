"""DuckDB, as a SQL sink's target."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from streams.core.errors import needing_extra
from streams.delivery.sinks.sql.dialect import Columns, Dialect, Rows
from streams.feed.sink_settings import ColumnType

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
        (self._file,) = self.execute("SELECT current_database()").fetchone()
        schemas = self.execute("SELECT lower(schema_name) FROM duckdb_schemas()").fetchall()
        self._dropped_indexes: list[str] = []
        self._schemas = {name for (name,) in schemas}

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, duckdb.DataError | duckdb.IntegrityError)

    def exists(self, table: str) -> bool:
        schema, name = self._schema_and_name(table)
        sql = """SELECT 1 FROM duckdb_tables() WHERE database_name = current_database()
            AND lower(schema_name) = lower(?) AND lower(table_name) = lower(?)"""
        return bool(self.execute(sql, schema, name).fetchall())

    def table(self, name: str) -> str:
        return ".".join(map(self.quote, [self._file, *self._schema_and_name(name)]))

    def _schema_and_name(self, table: str) -> tuple[str, str]:
        """Before the dot may stand the file's own name, unless a schema has that name too."""
        schema, _, name = table.rpartition(".")
        is_file = schema.lower() == self._file.lower() and schema.lower() not in self._schemas
        return "main" if is_file or not schema else schema, name

    def changed(self, sql: str, *parameters: Any) -> int:
        return int(self.execute(sql, *parameters).fetchone()[0])

    @contextmanager
    def dependents_aside(self, table: str, columns: list[str] | None) -> Iterator[None]:
        sql = """SELECT schema_name, index_name, sql FROM duckdb_indexes()
            WHERE lower(schema_name) = lower(?) AND lower(table_name) = lower(?)"""
        indexes = self.execute(sql, *self._schema_and_name(table)).fetchall()
        if indexes:  # it alters a column only once the drop of its index is committed
            for *names, definition in indexes:
                self.execute(f"DROP INDEX {'.'.join(map(self.quote, [self._file, *names]))}")
                self._dropped_indexes.append(definition.replace("INDEX", "INDEX IF NOT EXISTS", 1))
            self.execute("COMMIT")
            self.execute(self.begin)
        yield

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with super().transaction():
                yield
        finally:
            while self._dropped_indexes:
                self.execute(self._dropped_indexes.pop())

    def retype(self, table: str, name: str, kind: ColumnType, *, keep: bool) -> None:
        """Cast by way of text: its cast from a decimal to a double can miss the nearest one."""
        column, to = self.quote(name), self.types[kind]
        using = f"CAST(CAST({column if keep else 'NULL'} AS VARCHAR) AS {to})"
        self.execute(f"ALTER TABLE {self.table(table)} ALTER {column} TYPE {to} USING {using}")

    def select(self, table: str, columns: Columns, key: Columns, keys: Rows) -> Iterator[Any]:
        sql = f"SELECT {self.listed(columns)} FROM {self.table(table)} WHERE {self._in_batch(key)}"
        yield from self._with_batch(sql, keys).fetchall()

    def index(self, table: str, name: str, column: str) -> None:
        """Make none: DuckDB joins without an index, and alters no table that has one."""

    def insert(self, table: str, columns: Columns, rows: Rows) -> None:
        self.upsert(table, columns, (), rows)

    def upsert(self, table: str, columns: Columns, key: Sequence[str], rows: Rows) -> None:
        into = f"INSERT INTO {self.table(table)} ({self.listed(columns)})"
        conflict = self._on_conflict(columns, key) if key else ""
        self._with_batch(f"{into} SELECT {self._cells(columns)} FROM {_BATCH} {conflict}", rows)

    def delete(self, table: str, key: Columns, rows: Rows) -> int:
        sql = f"DELETE FROM {self.table(table)} WHERE {self._in_batch(key)}"
        return int(self._with_batch(sql, rows).fetchone()[0])

    def close_versions(self, table: str, rows: Rows) -> None:
        self._with_batch(
            f"UPDATE {self.table(table)} SET valid_to = CAST(batch.cells[1] AS TIMESTAMP) "
            f"FROM {_BATCH} WHERE _key_hash = batch.cells[2] AND valid_to IS NULL",
            rows,
        )

    def _in_batch(self, key: Columns) -> str:
        return f"({self.listed(key)}) IN (SELECT {self._cells(key)} FROM {_BATCH})"

    def _cells(self, columns: Columns) -> str:
        kinds = enumerate(columns.values(), 1)
        return ", ".join(f"CAST(batch.cells[{n}] AS {self.types[kind]})" for n, kind in kinds)

    def _with_batch(self, sql: str, rows: Rows) -> Any:
        return self.execute(sql, msgspec.json.encode(rows).decode())
