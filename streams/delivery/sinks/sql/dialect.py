"""What the SQL sink needs of a database, in the SQL that most of them take."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, ClassVar

from streams.feed.sink_settings import ColumnType

Columns = dict[str, ColumnType]
Rows = Sequence[Sequence[Any]]
_KEYS_A_QUERY = 200


class Dialect(ABC):
    """One connection. Values are always parameters, and names are always quoted."""

    types: ClassVar[dict[ColumnType, str]]
    mark = "?"
    begin = "BEGIN"
    locking = " FOR UPDATE"
    takes_nul = True
    alters_in_transactions = True
    integers_as_decimals = False
    """Whether a column that has had only integers so far is best made a decimal one."""
    decimal_digits = (1000, 1000)
    """How many digits a decimal column holds before its point, and after it."""
    second_digits = 6
    table_options = ""
    connection: Any

    @abstractmethod
    def is_refusal(self, error: Exception) -> bool:
        """Whether an error of the driver is about the data, rather than the database."""

    def is_too_wide(self, error: Exception) -> bool:
        """Whether an error of the driver says that a row has too many columns for the database."""
        return False

    @abstractmethod
    def exists(self, table: str) -> bool: ...

    def tables_named(self, name: str) -> list[str]:
        """List the tables that have a name, each with its schema."""
        sql = f"SELECT table_schema FROM information_schema.tables WHERE table_name = {self.mark}"
        return [f"{schema}.{name}" for (schema,) in self.execute(sql, name).fetchall()]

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

    def execute_many(self, sql: str, rows: Rows) -> int:
        """Run a statement for each row of parameters. Returns how many rows that has changed."""
        cursor = self.connection.cursor()
        cursor.executemany(sql, rows)
        return int(cursor.rowcount)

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

    def changed(self, sql: str, *parameters: Any) -> int:
        """Run a statement, and return how many rows it has changed."""
        return int(self.execute(sql, *parameters).rowcount)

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

    @contextmanager
    def dependents_aside(self, table: str, columns: list[str] | None) -> Iterator[None]:
        """Drop what is in the way of a change to these columns, or to all, and make it again."""
        yield

    def replace(self, table: str, other: str | None) -> None:
        """Drop a table, and give its name to another."""
        self.execute(f"DROP TABLE IF EXISTS {self.table(table)}")
        if other:
            self.execute(f"ALTER TABLE {self.table(other)} RENAME TO {self._unqualified(table)}")

    def select(self, table: str, columns: Columns, key: Columns, keys: Rows) -> Iterator[Any]:
        """Yield the rows that have these keys, with JSON as text."""
        sql = f"SELECT {', '.join(map(self._selected, columns.items()))} FROM {self.table(table)}"
        for start in range(0, len(keys), _KEYS_A_QUERY):
            some = keys[start : start + _KEYS_A_QUERY]
            condition = " OR ".join([f"({self._at_key(key)})"] * len(some))
            yield from self.execute(f"{sql} WHERE {condition}", *chain(*some)).fetchall()

    def insert(self, table: str, columns: Columns, rows: Rows) -> None:
        """Add rows whose keys are known to be new."""
        self.execute_many(self._insert(table, columns), rows)

    def upsert(self, table: str, columns: Columns, key: Sequence[str], rows: Rows) -> None:
        self.execute_many(f"{self._insert(table, columns)} {self._on_conflict(columns, key)}", rows)

    def delete(self, table: str, key: Columns, rows: Rows) -> int:
        """Delete the rows with these keys, and count them."""
        return self.execute_many(f"DELETE FROM {self.table(table)} WHERE {self._at_key(key)}", rows)

    def close_versions(self, table: str, rows: Rows) -> None:
        """End each key's open version. A row is the time, then the key's hash."""
        condition = f"_key_hash = {self.mark} AND valid_to IS NULL"
        sql = f"UPDATE {self.table(table)} SET valid_to = {self.mark} WHERE {condition}"
        self.execute_many(sql, rows)

    def purge(self) -> bool:
        """Remove deleted rows' bytes from the files. Returns False if a client cannot."""
        return False

    def listed(self, names: Sequence[str] | Columns) -> str:
        return ", ".join(map(self.quote, names))

    def _unqualified(self, table: str) -> str:
        return self.quote(table.rpartition(".")[2])

    def _selected(self, column: tuple[str, ColumnType]) -> str:
        return self.quote(column[0])

    def _at_key(self, key: Columns) -> str:
        return " AND ".join(f"{self.quote(name)} = {self.mark}" for name in key)

    def _insert(self, table: str, columns: Columns) -> str:
        marks = ", ".join([self.mark] * len(columns))
        return f"INSERT INTO {self.table(table)} ({self.listed(columns)}) VALUES ({marks})"

    def _on_conflict(self, columns: Columns, key: Sequence[str]) -> str:
        names = [self.quote(name) for name in columns if name not in key]
        changes = ", ".join(f"{name} = excluded.{name}" for name in names)
        action = f"UPDATE SET {changes}" if changes else "NOTHING"
        return f"ON CONFLICT ({self.listed(key)}) DO {action}"
