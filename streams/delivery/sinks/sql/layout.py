"""Which column holds which field, and of which type. It is stored beside the sink's position."""

from typing import Literal

import msgspec

from streams.core.errors import SettingsError
from streams.core.protocol.records import identity
from streams.core.protocol.sink_position import SinkPosition
from streams.core.rows.canonical import decode_exact
from streams.delivery.sinks.sql.dialect import Columns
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
