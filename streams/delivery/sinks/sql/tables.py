"""A SQL sink's tables: which column holds which field, their making, and their changes of shape."""

from typing import Literal

import msgspec

from streams.core.errors import SettingsError, Unavailable
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import identity
from streams.core.rows.canonical import decode_exact
from streams.delivery.sinks.sql.dialect import Columns, Dialect
from streams.feed.file import Feed
from streams.feed.sink_settings import ColumnType, SqlSettings
from streams.stages.poller.validator import open_validator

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
_NAME_BYTES_MAX = 63
_POSTGRES_OWN = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
_SCHEMA_TYPES: dict[str, ColumnType] = {
    "string": "text",
    "integer": "integer",
    "number": "decimal",
    "boolean": "boolean",
    "array": "json",
    "object": "json",
}
_SCHEMA_FORMATS: dict[str, ColumnType] = {"date": "date", "date-time": "timestamp"}
RECORDS = "streams_sinks"
"""One row for each table that a sink keeps: its `Layout`, with the position."""


class Column(msgspec.Struct):
    name: str
    type: ColumnType | None
    """None while every value has been null. Until then it is a text column."""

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

    def add(self, field: str, kind: ColumnType | None) -> None:
        """Add a column with the field's name, unless some database would cut or confuse that."""
        taken = {column.name.casefold() for column in self.columns.values()}
        fits = 0 < len(field.encode()) <= _NAME_BYTES_MAX and field == _plain(field)
        usable = fits and field.casefold() not in taken and field not in _POSTGRES_OWN
        self.columns[field] = Column(field if usable else _renamed(field), kind)

    def table_columns(self) -> Columns:
        return {column.name: column.type or "text" for column in self.columns.values()}

    def history_columns(self) -> Columns:
        ours: Columns = {c.history_name: c.type or "text" for c in self.columns.values()}
        return ours | HISTORY_COLUMNS

    def key_columns(self) -> Columns:
        return {self.columns[field].name: self.columns[field].type or "text" for field in self.key}


def _plain(name: str) -> str:
    return "".join("_" if c == "\0" or c > "\uffff" else c for c in name).rstrip()


def _renamed(name: str) -> str:
    start = _plain(name).encode()[: _NAME_BYTES_MAX - 9].decode(errors="ignore")
    return f"{start}_{identity(name)[:8]}"


def hinted_types(feed: Feed) -> Columns:
    """Return the types that the policy and the feed's JSON Schema suggest."""
    hints: Columns = {}
    if feed.schema and open_validator(feed):
        schema = decode_exact((feed.folder / feed.schema).read_text(encoding="utf-8-sig"))
        for name, rule in (schema.get("properties", {}) if type(schema) is dict else {}).items():
            given = rule.get("type", []) if type(rule) is dict else []
            kinds = {given} if type(given) is str else set(given) - {"null"}
            if len(kinds) == 1 and (kind := _SCHEMA_TYPES.get(kinds.pop())):
                hints[name] = _SCHEMA_FORMATS.get(rule.get("format"), kind)
    pairs: tuple[tuple[tuple[str, ...], ColumnType], ...] = (
        (feed.policy.numbers, "decimal"),
        (feed.policy.timestamps, "timestamp"),
    )
    for names, kind in pairs:
        hints |= {name: kind for name in names if hints.get(name, "text") == "text"}
    return hints


def check_key_types(feed: Feed, settings: SqlSettings) -> None:
    for field in feed.key:
        if settings.types.get(field, "text") not in KEY_TYPES:
            raise SettingsError(
                f"`types`: the key field {field!r} can be {', '.join(KEY_TYPES)}. "
                "In any other type, two keys could become one"
            )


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
