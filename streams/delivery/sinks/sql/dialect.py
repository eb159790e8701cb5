"""What the SQL sink needs of a database, in the SQL that most of them take."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

from streams.feed.sink_settings import ColumnType

Columns = dict[str, ColumnType]
Rows = Sequence[Sequence[Any]]


class Dialect(ABC):
    """One connection. Values are always parameters, and names are always quoted."""

    types: ClassVar[dict[ColumnType, str]]
    mark = "?"
    begin = "BEGIN"
    locking = " FOR UPDATE"
    takes_nul = True
    decimal_digits = (1000, 1000)
    """How many digits a decimal column holds before its point, and after it."""
    second_digits = 6
    table_options = ""
    connection: Any

    @abstractmethod
    def is_refusal(self, error: Exception) -> bool:
        """Whether an error of the driver is about the data, rather than the database."""

    @abstractmethod
    def exists(self, table: str) -> bool: ...

    def decimal(self, text: str) -> Any:
        return text

    def timestamp(self, instant: str) -> str:
        return instant

    def key_type(self, kind: ColumnType, parts: int) -> str:
        """Return the type of a column that is one of `parts` in an index."""
        return self.types[kind]

    def key_chars(self, parts: int) -> int | None:
        """Return the most characters that a key's text column holds, if there is a limit."""
        return None

    def quote(self, name: str) -> str:
        quoted = '"' + name.replace('"', '""') + '"'
        return quoted.replace("%", "%%") if self.mark == "%s" else quoted

    def table(self, name: str) -> str:
        return ".".join(map(self.quote, name.split(".")))

    def execute(self, sql: str, *parameters: Any) -> Any:
        """Run a statement, and return its cursor."""
        return self.connection.execute(sql, parameters)

    def execute_many(self, sql: str, rows: Rows) -> None:
        self.connection.cursor().executemany(sql, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute(self.begin)
        try:
            yield
            self.execute("COMMIT")
        except BaseException:
            with suppress(Exception):
                self.execute("ROLLBACK")
            raise

    def changed_one(self, sql: str, *parameters: Any) -> bool:
        return bool(self.execute(sql, *parameters).rowcount == 1)

    def column_names(self, table: str) -> list[str]:
        cursor = self.execute(f"SELECT * FROM {self.table(table)} WHERE 1 = 0")
        return [column[0] for column in cursor.description]

    def create(self, table: str, columns: Columns, key: Sequence[str]) -> None:
        parts = [
            f"{self.quote(name)} {self.key_type(kind, len(key))} NOT NULL"
            if name in key
            else f"{self.quote(name)} {self.types[kind]}"
            for name, kind in columns.items()
        ]
        body = f"{', '.join(parts)}, PRIMARY KEY ({self.listed(key)})"
        self.execute(f"CREATE TABLE IF NOT EXISTS {self.table(table)} ({body}){self.table_options}")

    def index(self, table: str, name: str, column: str) -> None:
        on = f"{self.table(table)} ({self.quote(column)})"
        self.execute(f"CREATE INDEX IF NOT EXISTS {self.quote(name)} ON {on}")

    def add_column(self, table: str, name: str, kind: ColumnType) -> None:
        column = f"{self.quote(name)} {self.types[kind]}"
        self.execute(f"ALTER TABLE {self.table(table)} ADD COLUMN {column}")

    def retype(self, table: str, name: str, kind: ColumnType, *, keep: bool) -> None:
        """Change a column's type. Its values are cast if `keep`, and else become null."""
        column, to = self.quote(name), self.types[kind]
        using = f"CAST({column if keep else 'NULL'} AS {to})"
        self.execute(f"ALTER TABLE {self.table(table)} ALTER {column} TYPE {to} USING {using}")

    def insert(self, table: str, columns: Columns, rows: Rows) -> None:
        """Add rows whose keys are known to be new."""
        self.execute_many(self._insert(table, columns), rows)

    def upsert(self, table: str, columns: Columns, key: Sequence[str], rows: Rows) -> None:
        self.execute_many(f"{self._insert(table, columns)} {self._on_conflict(columns, key)}", rows)

    def delete(self, table: str, key: Columns, rows: Rows) -> None:
        condition = " AND ".join(f"{self.quote(name)} = {self.mark}" for name in key)
        self.execute_many(f"DELETE FROM {self.table(table)} WHERE {condition}", rows)

    def close_versions(self, table: str, rows: Rows) -> None:
        """End each key's version that runs past a time. A row is that time, then a key's hash.

        That version is open, unless a dead letter has been sent again in the middle of it.
        """
        sql = """ SET valid_to = ? WHERE _key_hash = ?
            AND (valid_to IS NULL OR (valid_to > ? AND valid_from < ?))"""
        self.execute_many(
            f"UPDATE {self.table(table)}{sql.replace('?', self.mark)}",
            [(at, key, at, at) for at, key in rows],
        )

    def purge(self) -> bool:
        """Remove deleted rows' bytes from the files. Returns False if a client cannot."""
        return False

    def listed(self, names: Sequence[str] | Columns) -> str:
        return ", ".join(map(self.quote, names))

    def _insert(self, table: str, columns: Columns) -> str:
        marks = ", ".join([self.mark] * len(columns))
        return f"INSERT INTO {self.table(table)} ({self.listed(columns)}) VALUES ({marks})"

    def _on_conflict(self, columns: Columns, key: Sequence[str]) -> str:
        names = [self.quote(name) for name in columns if name not in key]
        changes = ", ".join(f"{name} = excluded.{name}" for name in names)
        action = f"UPDATE SET {changes}" if changes else "NOTHING"
        return f"ON CONFLICT ({self.listed(key)}) DO {action}"
