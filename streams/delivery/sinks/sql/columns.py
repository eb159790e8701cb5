"""Which type each of a SQL sink's columns gets, and the deltas' rows as its table takes them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

from streams.core.errors import SettingsError
from streams.core.protocol.records import DeltaRecord
from streams.core.rows.canonical import decode_exact
from streams.core.rows.paths import lookup
from streams.delivery.sinks.sink import Refused
from streams.delivery.sinks.sql.dialect import Columns, Dialect, Rows
from streams.delivery.sinks.sql.tables import KEY_TYPES, Column, Layout
from streams.delivery.sinks.sql.values import Converter, Misfit, is_plainly
from streams.feed.file import Feed
from streams.feed.sink_settings import ColumnType, SqlSettings
from streams.stages.poller.validator import declared_fields
from streams.store.db.database import Database
from streams.store.ledger.epochs import Epoch
from streams.store.tables.scopes import ScopeRecord

COLUMNS_MAX = 1000
_CACHED_ROWS = 250
_WIDER: dict[ColumnType, tuple[ColumnType, ...]] = {
    "integer": ("decimal", "float"),
    "decimal": ("float",),
}
_SCHEMA_TYPES: Columns = {
    "string": "text",
    "integer": "integer",
    "number": "decimal",
    "boolean": "boolean",
    "array": "json",
    "object": "json",
}
_SCHEMA_FORMATS: Columns = {"date": "date", "date-time": "timestamp"}
_SOURCE_TYPES: Columns = {
    **{kind: kind for kind in ("boolean", "integer", "decimal", "float", "date", "timestamp")},
    "timestamptz": "timestamp",
}


class RowMaker:
    """Turns deltas into a table's rows, and says which columns must be added or changed for them.

    `stored` gives the distinct values that the table has for a field.
    """

    def __init__(
        self,
        target: Dialect,
        settings: SqlSettings,
        feed: Feed,
        hints: Columns,
        ledger: Database | None = None,
        stored: Callable[[str], Sequence[Any]] = lambda _: (),
    ) -> None:
        self._target = target
        self._declared = settings.types
        self._feed = feed
        self._hints = hints
        self._ledger = ledger
        self._stored = stored
        self._converter = Converter(feed.policy, target)

    def rows(self, layout: Layout, deltas: list[DeltaRecord]) -> tuple[Rows, dict[str, Column]]:
        """Return a row for each delta, and by field each column that the layout must get."""
        if not deltas:
            return [], {}
        fields, hints = _by_field(deltas, [*layout.columns, *layout.key]), self._hints
        if any(field not in layout.columns or not layout.columns[field].type for field in fields):
            hints = self._source_types(deltas[0], layout.key) | hints
        values = []
        changes: dict[str, Column] = {}
        for field, given in fields.items():
            column = layout.columns.get(field)
            kind = self._declared.get(field) or (column.type if column else None)
            if field in layout.key:
                kind, cells = self._key_cells(layout, field, kind, hints.get(field), deltas, given)
            else:
                kind, cells = self._cells(field, kind, hints.get(field), given)
            values.append(cells)
            if column is None or column.type != kind:
                is_guess = field not in (*self._declared, *hints, *layout.key)
                wide = kind == "integer" and is_guess and self._target.integers_as_decimals
                name = column.name if column else layout.free_name(field, changes)
                changes[field] = Column(name, kind, wide)
        return list(zip(*values, strict=True)), changes

    def keys(self, layout: Layout, keys: list[dict[str, str]]) -> Rows:
        """Return keys as the table has them. One that does not fit was never there."""
        kinds, rows = {field: layout.columns[field].type or "text" for field in layout.key}, []
        for key in keys:
            with suppress(Misfit):
                parts = ((kind, [key[field]]) for field, kind in kinds.items())
                rows.append([self._key_column(layout, *part)[0] for part in parts])
        return rows

    def _source_types(self, delta: DeltaRecord, key: list[str]) -> Columns:
        """Return the types that the source has declared, under the names that the rows have."""
        epoch = Epoch(feed=delta.feed, number=delta.epoch, key_fields=())
        memory = self._ledger and ScopeRecord(self._ledger, epoch, delta.scope).read()
        transform = self._feed.transform
        renames, masked = (transform.rename, transform.mask) if transform else ({}, ())
        types = {}
        for name, declared in memory.source.types.items() if memory else ():
            field, kind = renames.get(name, name), _SOURCE_TYPES.get(declared)
            if kind and type(field) is str and field not in masked:
                types[field] = kind
        return {f: kind for f, kind in types.items() if f not in key or kind in KEY_TYPES}

    def _cells(
        self, field: str, kind: ColumnType | None, hint: ColumnType | None, values: list[Any]
    ) -> tuple[ColumnType | None, Sequence[Any]]:
        converter, is_declared = self._converter, field in self._declared
        if kind is None:
            with suppress(Misfit):
                return converter.guess(values, hint)
            raise _misfit(field, "text", values)
        if is_declared or hint or is_plainly(kind, values):
            for option in (kind, *(() if is_declared else _WIDER.get(kind, ()))):
                with suppress(Misfit):
                    cells = converter.column(option, values, rounding=is_declared)
                    if option == "float" != kind:
                        converter.column(option, self._stored(field))
                    return option, cells
        raise _misfit(field, kind, values)

    def _key_cells(
        self,
        layout: Layout,
        field: str,
        kind: ColumnType | None,
        hint: ColumnType | None,
        deltas: list[DeltaRecord],
        given: list[Any],
    ) -> tuple[ColumnType, Sequence[Any]]:
        parts = [delta.key.get(field, delta.scope) for delta in deltas]
        if kind is None:
            if "." in field:
                given = [lookup(decode_exact(delta.after or "{}"), field) for delta in deltas]
            with suppress(Misfit):
                guess, _ = self._converter.guess(given, hint)
                if guess and guess in KEY_TYPES:
                    return guess, self._key_column(layout, guess, parts)
        try:
            return kind or "text", self._key_column(layout, kind or "text", parts)
        except Misfit:
            raise _misfit(field, kind or "text", parts) from None

    def _key_column(self, layout: Layout, kind: ColumnType, parts: list[str]) -> Sequence[Any]:
        limit = self._target.key_chars(len(layout.key))
        if limit and max(map(len, parts)) > limit:
            raise Misfit
        return self._converter.key_column(kind, parts)


def _by_field(deltas: list[DeltaRecord], known: list[str]) -> dict[str, list[Any]]:
    """Give each field's values. Few rows are parsed at a time, so that they stay in the cache."""
    fields: dict[str, list[Any]] = {name: [] for name in known}
    for start in range(0, len(deltas), _CACHED_ROWS):
        rows = [decode_exact(delta.after or "{}") for delta in deltas[start : start + _CACHED_ROWS]]
        if not set().union(*rows) <= fields.keys():
            names = dict.fromkeys(chain(fields, *rows))
            if len(names) > COLUMNS_MAX:
                raise Refused(
                    f"the table would have {len(names):,} columns, and takes {COLUMNS_MAX:,}"
                )
            fields = {name: fields.get(name) or [None] * start for name in names}
        for name, values in fields.items():
            values += map(dict.get, rows, repeat(name))
    return fields


def _misfit(field: str, kind: ColumnType, values: list[Any]) -> Refused:
    advice = "under `types`, give the field one that holds it, such as text"
    if kind in ("text", "json") and "\\x00" in repr(values):
        advice = "it holds a NUL (\\u0000), which this database does not store"
    elif kind == "text":
        advice = "it is too long for a key in this database"
    return Refused(f"a value of {field!r} does not fit its {kind} column: {advice}")


def hinted_types(feed: Feed) -> Columns:
    """Return the types that the policy and the feed's JSON Schema suggest."""
    hints: Columns = {
        name: _SCHEMA_FORMATS.get(form, _SCHEMA_TYPES[kind])
        for name, (kind, form) in declared_fields(feed).items()
        if kind in _SCHEMA_TYPES
    }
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
