"""A SQL sink's tables: which column holds which field, their making, and their changes of shape."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import msgspec

from streams.core.errors import SettingsError, Unavailable
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import identity
from streams.delivery.sinks.sql.dialect import Columns, Dialect
from streams.feed.sink_settings import ColumnType

RECORDS = "streams_sinks"
"""One row for each table that a sink keeps: its `Layout`, with the position."""
KEY_TYPES = ("text", "integer", "date")
HISTORY_KEY = ("_epoch", "_partition", "_seq")
HISTORY_COLUMNS: Columns = {
    "valid_from": "timestamp",
    "valid_to": "timestamp",
    "_version": "integer",
    "_epoch": "integer",
    "_partition": "integer",
    "_seq": "integer",
    "_key_hash": "text",
}
_TO_FLOAT = (("integer", "float"), ("decimal", "float"))
_NAME_BYTES_MAX = 63
_POSTGRES_OWN = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
_MARIADB_OWN = ("db_row_id", "db_trx_id", "db_roll_ptr", "fts_doc_id")


class Column(msgspec.Struct, omit_defaults=True):
    name: str
    type: ColumnType | None
    """None while every value has been null. Until then it is a text column."""
    wide: bool = False
    """Whether its integers are in a decimal column, which a fraction then need not change."""

    @property
    def stored(self) -> ColumnType:
        return "decimal" if self.wide else self.type or "text"

    def casts_to(self, other: "Column") -> bool:
        """Whether the database can turn any value of this column into one of the other."""
        kinds = self.type, other.stored
        return (
            kinds[0] in (None, other.type) or kinds == ("integer", "decimal") or kinds[1] == "text"
        )

    @property
    def history_name(self) -> str:
        return _renamed(self.name) if self.name.lower() in HISTORY_COLUMNS else self.name


class Layout(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    feed: str
    position: SinkPosition
    key: list[str]
    """The fields of the primary key."""
    history_table: str | None = None
    columns: dict[str, Column] = {}
    """By field."""
    erasures: int = 0
    """Each erasure adds one, so that a batch which was read before it cannot be stored."""
    rows: int | None = None
    versions: int = 0
    """How many rows the table and its history must have. `rows` is None until they are counted."""
    polled_at: str = ""
    """The time of the latest poll that has reached the tables."""
    former_histories: list[str] = []
    """The history tables that the sink has left behind, which an erasure must still reach."""

    @property
    def has_key(self) -> bool:
        """Whether the tables can be made. The key's types come with the first rows."""
        return self.columns.keys() >= set(self.key)

    def count(self, added: int) -> None:
        self.rows = None if self.rows is None else self.rows + added

    def use_history(self, table: str | None) -> None:
        names = dict.fromkeys([*self.former_histories, self.history_table])
        self.former_histories = [name for name in names if name and name != table]
        self.versions = self.versions if table == self.history_table else 0
        self.history_table = table

    def free_name(self, field: str, others: dict[str, Column]) -> str:
        """Return a new column's name: its field's, unless a database would cut or confuse that."""
        taken = {_folded(column.name) for column in (self.columns | others).values()}
        fits = 0 < len(field.encode()) <= _NAME_BYTES_MAX and field == _plain(field)
        is_free = _folded(field) not in (*taken, *_MARIADB_OWN) and field not in _POSTGRES_OWN
        return field if fits and is_free else _renamed(field)

    def table_columns(self) -> Columns:
        return {column.name: column.stored for column in self.columns.values()}

    def history_columns(self) -> Columns:
        ours: Columns = {column.history_name: column.stored for column in self.columns.values()}
        return ours | HISTORY_COLUMNS

    def key_columns(self) -> Columns:
        return {self.columns[field].name: self.columns[field].stored for field in self.key}


def _folded(name: str) -> str:
    """MariaDB takes İ for a capital i, which Python lowers to i and a dot."""
    return name.replace("İ", "i").casefold()


def _plain(name: str) -> str:
    return "".join("_" if c == "\0" or c > "\uffff" else c for c in name).rstrip()


def _renamed(name: str) -> str:
    start = _plain(name).encode()[: _NAME_BYTES_MAX - 9].decode(errors="ignore")
    return f"{start}_{identity(name)[:8]}"


class Tables:
    """MariaDB commits each change of shape by itself, so every step here is safe to repeat."""

    def __init__(self, target: Dialect, name: str) -> None:
        self.name = name
        self._target = target
        schema, dot, self._short_name = name.rpartition(".")
        self._records = f"{schema}{dot}{RECORDS}"
        self._stored: str | None = None

    def load(self, *, locking: bool = False) -> Layout | None:
        """Read the layout. With `locking`, nobody else stores one until our transaction ends."""
        target = self._target
        if not target.exists(self._records):
            return None
        sql = f"SELECT record FROM {target.table(self._records)} WHERE name = {target.mark}"
        rows = target.execute(sql + target.locking * locking, self._short_name).fetchall()
        self._stored = rows[0][0] if rows else None
        try:
            return msgspec.json.decode(self._stored, type=Layout) if self._stored else None
        except msgspec.DecodeError:
            raise SettingsError(
                f"{RECORDS} describes {self.name} in a format that this release does not know"
            ) from None

    def claim(self, feed: str, *, locking: bool = False) -> Layout | None:
        """As `load`, but refuse a table that is another feed's, or that no sink has made."""
        layout = self.load(locking=locking)
        if layout is None:
            self.refuse_foreign(self.name)
        elif layout.feed != feed:
            raise SettingsError(
                f"the table {self.name} belongs to the feed {layout.feed}: give this sink another "
                "`table`"
            )
        return layout

    @classmethod
    def of_every_sink(cls, target: Dialect) -> Iterator["Tables"]:
        """Yield all that the database has a record of, drafts included."""
        for records in sorted(target.tables_named(RECORDS)):
            names = target.execute(f"SELECT name FROM {target.table(records)}").fetchall()
            yield from (cls(target, records.removesuffix(RECORDS) + n) for (n,) in sorted(names))

    def save(self, layout: Layout) -> None:
        """Store the layout, unless another process has stored one since we last did."""
        target, text = self._target, msgspec.json.encode(layout).decode()
        table, mark = target.table(self._records), target.mark
        if self._stored is None:
            if not target.exists(self._records):
                target.create(self._records, {"name": "text", "record": "text"}, ["name"])
            target.execute(f"INSERT INTO {table} VALUES ({mark}, {mark})", self._short_name, text)
        else:
            sql = f"UPDATE {table} SET record = {mark} WHERE name = {mark} AND record = {mark}"
            if target.changed(sql, text, self._short_name, self._stored) != 1:
                raise Unavailable(f"another process writes to {self.name}: run only one")
        self._stored = text

    def refuse_foreign(self, table: str) -> None:
        if self._target.exists(table):
            raise SettingsError(
                f"the table {table} exists, and this sink did not make it: drop it, or choose "
                "another name"
            )

    def are_made(self, layout: Layout) -> bool:
        """Whether the database has every table and column of the layout."""
        return all(
            self._target.exists(table) and columns.keys() <= set(self._target.column_names(table))
            for table, columns, _ in self._shapes(layout)
        )

    def make(self, layout: Layout) -> None:
        """Create the tables and the columns that the layout has and the database lacks."""
        target, history = self._target, layout.history_table
        for table, columns, key in self._shapes(layout):
            if not target.exists(table):
                target.create(table, columns, key)
            present = set(target.column_names(table))
            for name in (name for name in columns if name not in present):
                target.add_column(table, name, columns[name])
        if history and layout.has_key:
            target.index(history, f"streams_{identity(history)[:16]}", "_key_hash")

    def counts(self, layout: Layout) -> tuple[int, int]:
        """Count the rows of the table, and of its history."""
        target, counts = self._target, [0, 0]
        for at, (table, _, _) in enumerate(self._shapes(layout)):
            counts[at] = target.execute(f"SELECT count(*) FROM {target.table(table)}").fetchone()[0]
        return counts[0], counts[1]

    def distinct(self, layout: Layout, field: str) -> list[Any]:
        """Return the values that a field has in the tables."""
        target, column = self._target, layout.columns[field]
        selects = [
            f"SELECT DISTINCT {target.quote(name)} FROM {target.table(table)}"
            for table, name in self._holding(column, self.name, layout.history_table)
        ]
        return [value for sql in selects for (value,) in target.execute(sql).fetchall()]

    @contextmanager
    def retyping(
        self, layout: Layout, changes: dict[str, Column], table: str | None, history: str | None
    ) -> Iterator[None]:
        """Change the types of columns. The block must replace the values that cannot be cast."""
        target = self._target
        steps = [
            (*where, new.stored, old.casts_to(new) or (old.stored, new.stored) in _TO_FLOAT)
            for field, new in changes.items()
            if (old := layout.columns.get(field)) and old.stored != new.stored
            for where in self._holding(old, table, history)
        ]
        with ExitStack() as stack:
            for altered in dict.fromkeys(step[0] for step in steps):
                names = [name for of, name, _, _ in steps if of == altered]
                stack.enter_context(target.dependents_aside(altered, names))
            for altered, name, kind, casts in steps:
                if casts or target.alters_in_transactions:
                    target.retype(altered, name, kind, keep=casts)
                else:  # readers would see the nulls, so it is text until it has its new values
                    target.retype(altered, name, "text", keep=True)
            yield
            for altered, name, kind, casts in steps:
                if not (casts or target.alters_in_transactions):
                    target.retype(altered, name, kind, keep=True)

    def copy(self, source: str, table: str, columns: Columns) -> None:
        """Add all rows of `source`, if that is there."""
        target, names = self._target, self._target.listed(columns)
        if target.exists(source):
            rows = f"SELECT {names} FROM {target.table(source)}"
            target.execute(f"INSERT INTO {target.table(table)} ({names}) {rows}")

    def discard(self, layout: Layout | None) -> None:
        """Drop the tables of a stored layout, and then its record."""
        if layout:
            for table in filter(None, (self.name, layout.history_table)):
                self._target.replace(table, None)
            self.delete(self._records, "name = ?", self._short_name)
            self._stored = None

    def delete(self, table: str | None, condition: str = "1 = 1", *parameters: object) -> int:
        """Delete rows, if the table is there, and count them. `?` stands for each parameter."""
        target = self._target
        if not (table and target.exists(table)):
            return 0
        condition = condition.replace("?", target.mark)
        return target.changed(f"DELETE FROM {target.table(table)} WHERE {condition}", *parameters)

    def _shapes(self, layout: Layout) -> Iterator[tuple[str, Columns, list[str]]]:
        """Yield each table that the layout has, with its columns and its key."""
        if layout.has_key:
            yield self.name, layout.table_columns(), list(layout.key_columns())
            if layout.history_table:
                yield layout.history_table, layout.history_columns(), list(HISTORY_KEY)

    def _holding(
        self, column: Column, table: str | None, history: str | None
    ) -> Iterator[tuple[str, str]]:
        """Yield those of the two tables that have a column, each with its name there."""
        target = self._target
        for holder, name in (table, column.name), (history, column.history_name):
            if holder and target.exists(holder) and name in target.column_names(holder):
                yield holder, name
