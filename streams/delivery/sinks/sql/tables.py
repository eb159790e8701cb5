"""A SQL sink's tables: their making, their changes of shape, and the record that describes them."""

import msgspec

from streams.core.errors import SettingsError, Unavailable
from streams.core.protocol.records import identity
from streams.delivery.sinks.sql.dialect import Dialect
from streams.delivery.sinks.sql.layout import HISTORY_KEY, Layout
from streams.feed.sink_settings import ColumnType

RECORDS = "streams_sinks"
"""One row for each table that a sink keeps: its `Layout`, with the position."""


class Tables:
    """MariaDB commits each change of shape by itself, so every step here is safe to repeat."""

    def __init__(self, target: Dialect, name: str) -> None:
        self.name = name
        self._target = target
        schema, dot, self._short_name = name.rpartition(".")
        self._records = f"{schema}{dot}{RECORDS}"
        self._stored: str | None = None

    def load(self, *, locking: bool = False) -> Layout | None:
        """With `locking`, nobody else stores a layout until our transaction ends."""
        target = self._target
        if not target.exists(self._records):
            return None
        sql = f"SELECT record FROM {target.table(self._records)} WHERE name = {target.mark}"
        found = target.execute(sql + target.locking * locking, self._short_name).fetchall()
        self._stored = found[0][0] if found else None
        try:
            return msgspec.json.decode(self._stored, type=Layout) if self._stored else None
        except msgspec.DecodeError:
            raise SettingsError(
                f"{RECORDS} describes {self.name} in a format that this release does not know"
            ) from None

    def save(self, layout: Layout) -> None:
        """Store the layout, unless another process has stored one since we last did."""
        target, text = self._target, msgspec.json.encode(layout).decode()
        table, mark = target.table(self._records), target.mark
        if self._stored is None:
            target.create(self._records, {"name": "text", "record": "text"}, ["name"])
            target.execute(f"INSERT INTO {table} VALUES ({mark}, {mark})", self._short_name, text)
        else:
            sql = f"UPDATE {table} SET record = {mark} WHERE name = {mark} AND record = {mark}"
            if not target.changed_one(sql, text, self._short_name, self._stored):
                raise Unavailable(f"another process writes to {self.name}: run only one")
        self._stored = text

    def refuse_foreign(self, table: str) -> None:
        if self._target.exists(table):
            raise SettingsError(
                f"the table {table} exists, and this sink did not make it: drop it, or choose "
                "another name"
            )

    def make(self, layout: Layout) -> None:
        """Create the tables and the columns that the layout has and the database lacks."""
        target, history = self._target, layout.history_table
        if not layout.columns.keys() >= set(layout.key):
            return  # the key's types come with the first rows
        wanted = [(self.name, layout.table_columns(), list(layout.key_columns()))]
        wanted += [(history, layout.history_columns(), list(HISTORY_KEY))] if history else []
        for table, columns, key in wanted:
            if not target.exists(table):
                target.create(table, columns, key)
            present = set(target.column_names(table))
            for name in (name for name in columns if name not in present):
                target.add_column(table, name, columns[name])
        if history:
            target.index(history, f"streams_{identity(history)[:16]}", "_key_hash")

    def retype(self, layout: Layout, field: str, kind: ColumnType, *, keep: bool) -> None:
        column = layout.columns[field]
        for table, name in (self.name, column.name), (layout.history_table, column.history_name):
            if table and self._target.exists(table) and name in self._target.column_names(table):
                self._target.retype(table, name, kind, keep=keep)
        column.type = kind

    def drop(self) -> None:
        self._target.execute(f"DROP TABLE IF EXISTS {self._target.table(self.name)}")

    def delete(self, table: str | None, condition: str = "1 = 1", *parameters: object) -> None:
        """Delete rows, if the table is there. `?` stands for each parameter."""
        target = self._target
        if table and target.exists(table):
            condition = condition.replace("?", target.mark)
            target.execute(f"DELETE FROM {target.table(table)} WHERE {condition}", *parameters)
