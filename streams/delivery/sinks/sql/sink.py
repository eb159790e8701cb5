"""The `sql` sink. Each batch and the position after it are written in one transaction."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from importlib import import_module
from typing import Any

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord
from streams.core.rows.canonical import SCOPE_FIELD, decode_exact
from streams.core.rows.keys import encode_key
from streams.core.rows.paths import lookup
from streams.delivery.sinks.sink import Refused, Sink, SinkContext
from streams.delivery.sinks.sql.dialect import Dialect, Rows
from streams.delivery.sinks.sql.resume import Resumption
from streams.delivery.sinks.sql.tables import (
    KEY_TYPES,
    Layout,
    Tables,
    check_key_types,
    hinted_types,
)
from streams.delivery.sinks.sql.values import Converter, Misfit, is_plainly
from streams.feed.secrets import Secrets, shown
from streams.feed.sink_settings import ColumnType, SqlSettings
from streams.store.db.database import Database
from streams.store.ledger import lineage
from streams.store.ledger.epochs import Epoch

KeysByEpoch = dict[int, list[dict[str, str]]]
"""The keys that one row has had in each epoch, whose key fields may differ."""
COLUMNS_MAX = 1000
_DIALECTS = {
    **dict.fromkeys(("postgresql", "postgres"), "postgres"),
    **dict.fromkeys(("mariadb", "mysql"), "mariadb"),
    "sqlite": "sqlite",
    "duckdb": "duckdb",
}


class SqlSink(Sink):
    batch_deltas = 10_000
    _epochs: list[int]
    """Those in which a key names the same row as in the one that is being delivered."""
    _tables: Tables
    _layout: Layout
    _converter: Converter
    _target: Dialect

    def __init__(self, settings: SqlSettings, context: SinkContext) -> None:
        check_key_types(context.feed, settings)
        self.needs_every_delta = settings.history_table is not None
        self._settings = settings
        self._feed = context.feed
        self._secrets = Secrets(context.feed.folder)
        self._hints = hinted_types(context.feed)
        self._connected = False
        self._address()

    def open(self, ledger: Database, epoch: Epoch, noted: SinkPosition) -> SinkPosition:
        self._epochs = [each.number for each in lineage.of(ledger, epoch)]
        with self._explaining():
            self._connect()
            resumption = Resumption(self._target, self._tables, self._feed, self._settings, epoch)
            self._layout = resumption.layout(ledger, noted)
        return self._layout.position

    def deliver(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        with self._explaining():
            try:
                self._write(deltas, position)
            except Exception:
                erasures = self._layout.erasures
                with suppress(Exception):  # what was rolled back must be forgotten too
                    self._layout = self._tables.load() or self._layout
                if self._layout.erasures != erasures:
                    raise Unavailable("a key was erased, so its deltas are read again") from None
                raise

    def erase(self, scope: str, keys: KeysByEpoch) -> bool:
        """Delete a key from both tables, without `open`. Returns whether its bytes are gone too."""
        with self._explaining():
            self._connect()
            with self._target.transaction():
                layout = self._tables.load(locking=True)
                if layout is None or layout.feed != self._feed.name:
                    return True
                self._layout = layout
                layout.erasures += 1
                self._tables.save(layout)
                self._remove(scope, keys)
            return self._target.purge()

    def _remove(self, scope: str, keys: KeysByEpoch) -> None:
        """The target may have epochs that a restored ledger lacks. They go by the latest key."""
        layout, tables, last = self._layout, self._tables, max(keys)
        for epoch, its in keys.items():
            condition = f"_key_hash = ? AND _epoch {'>=' if epoch == last else '='} ?"
            for key in its:
                key_hash = _hash(encode_key(scope, key.values()))
                tables.delete(layout.history_table, condition, key_hash, epoch)
        if self._target.exists(tables.name):
            its = [{SCOPE_FIELD: scope} | key for key in keys[min(layout.position.epoch, last)]]
            self._delete([key for key in its if key.keys() >= set(layout.key)])

    def close(self) -> None:
        if self._connected:
            self._connected = False
            with suppress(Exception):
                self._target.connection.close()

    def _address(self) -> tuple[Any, Any]:
        """Return the dialect's class, and what it connects to."""
        url = self._secrets.fill(self._settings.url, is_address=True)
        scheme, _, rest = url.partition("://")
        name = _DIALECTS.get(scheme.partition("+")[0].lower())
        is_file = name in ("sqlite", "duckdb")
        if not name or (is_file and (rest == "/:memory:" or not re.fullmatch(r"/[^?]+", rest))):
            raise SettingsError(
                "`url` must be like postgresql://user:${PASSWORD}@host/name, mariadb://…, "
                "sqlite:///file.db or duckdb:///file.duckdb"
            )
        target = import_module(f"streams.delivery.sinks.sql.{name}").Target
        return target, self._feed.folder / rest[1:] if is_file else url

    def _connect(self) -> None:
        target, address = self._address()
        self._target, self._connected = target(address), True
        self._tables = Tables(self._target, self._settings.table)
        self._converter = Converter(self._feed.policy, self._target)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Each driver has errors of its own, with no common base."""
        try:
            yield
        except StreamsError:
            raise
        except Exception as error:
            if self._connected and self._target.is_refusal(error):
                # Not the driver's words, which may quote the row.
                raise Refused(f"the database refused a row: {type(error).__name__}") from None
            cause = self._secrets.scrub(str(error).partition("\n")[0] or type(error).__name__)
            raise Unavailable(f"{shown(self._settings.url)}: {cause[:500]}") from None

    def _write(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        target, layout = self._target, self._layout
        live = [delta for delta in deltas if delta.after is not None and not delta.erased]
        rows = self._rows(live)
        with target.transaction():
            layout.position = position
            self._tables.save(layout)  # first, since it also keeps a second writer out
            if deltas and layout.columns.keys() >= set(layout.key):  # else no table is made yet
                self._apply(deltas, live, rows)
                if layout.history_table:
                    self._record(layout.history_table, deltas, live, rows)

    def _rows(self, deltas: list[DeltaRecord]) -> Rows:
        """Return a row of the table for each delta, having added the columns that they need."""
        if not deltas:
            return []
        layout = self._layout
        parsed = decode_exact(f"[{','.join([delta.after or '' for delta in deltas])}]")
        fields = dict.fromkeys([*layout.key, *layout.columns, *parsed[0]])
        if not set().union(*parsed) <= fields.keys():
            fields |= {name: None for row in parsed for name in row}
        if len(fields) > COLUMNS_MAX:
            raise Refused(f"the table would have more than {COLUMNS_MAX:,} columns")
        values: dict[str, Sequence[Any]] = {}
        changes: dict[str, ColumnType | None] = {}
        kind: ColumnType | None
        for field in fields:
            if field in layout.key:
                kind, values[field] = self._key_values(field, deltas, parsed)
            else:
                kind, values[field] = self._values(field, [row.get(field) for row in parsed])
            if field not in layout.columns or layout.columns[field].type != kind:
                changes[field] = kind
        if changes:
            self._reshape(changes)
        return list(zip(*(values[field] for field in layout.columns), strict=True))

    def _values(self, field: str, values: list[Any]) -> tuple[ColumnType | None, Sequence[Any]]:
        column, declared = self._layout.columns.get(field), self._settings.types.get(field)
        kind = declared or (column.type if column else None)
        kind = kind or self._converter.type_for(values, self._hints.get(field))
        if kind is None:
            return None, values
        widens = kind == "integer" and not declared
        options: list[ColumnType] = [kind, "decimal"] if widens else [kind]
        if declared or field in self._hints or is_plainly(kind, values):
            for option in options:
                with suppress(Misfit):
                    return option, self._converter.column(option, values)
        raise self._misfit(field, kind)

    def _key_values(
        self, field: str, deltas: list[DeltaRecord], parsed: list[dict[str, Any]]
    ) -> tuple[ColumnType, Sequence[Any]]:
        parts = [delta.key.get(field, delta.scope) for delta in deltas]
        column = self._layout.columns.get(field)
        kind = self._settings.types.get(field) or (column.type if column else None)
        if kind is None:
            given = [lookup(row, field) for row in parsed]
            guess = self._converter.type_for(given, self._hints.get(field))
            with suppress(Misfit):
                if guess and guess in KEY_TYPES:
                    return guess, self._key_column(guess, parts)
        try:
            return kind or "text", self._key_column(kind or "text", parts)
        except Misfit:
            raise self._misfit(field, kind or "text") from None

    def _key_column(self, kind: ColumnType, parts: list[str]) -> Sequence[Any]:
        limit = self._target.key_chars(len(self._layout.key))
        if limit and max(map(len, parts)) > limit:
            raise Misfit
        return self._converter.key_column(kind, parts)

    def _misfit(self, field: str, kind: ColumnType) -> Refused:
        advice = "under `types`, give the field one that holds it, such as text"
        if kind == "text":
            advice = "it holds a NUL, or is too long for a key in this database"
        return Refused(f"a value of {field!r} does not fit its {kind} column: {advice}")

    def _reshape(self, changes: dict[str, ColumnType | None]) -> None:
        """Widen columns, then store the layout, and only then add columns: see `Tables`."""
        layout, tables = self._layout, self._tables
        with self._target.transaction():
            for field, kind in changes.items():
                if field not in layout.columns:
                    layout.add(field, kind)
                elif kind == "text":  # it has held only nulls, and is a text column already
                    layout.columns[field].type = kind
                elif kind:
                    tables.retype(layout, field, kind, keep=layout.columns[field].type is not None)
        with self._target.transaction():
            tables.save(layout)
            tables.make(layout)

    def _apply(self, deltas: list[DeltaRecord], live: list[DeltaRecord], rows: Rows) -> None:
        """Bring the table to each key's last delta."""
        target, layout, table = self._target, self._layout, self._tables.name
        replaying = layout.position.replay_to or (0,) * len(layout.position.seqs)
        all_new = len(live) == len(deltas) and all(delta.version == 1 for delta in deltas)
        if all_new and deltas[0].seq > replaying[deltas[0].partition]:
            return target.insert(table, layout.table_columns(), rows)
        row_at = {delta.seq: row for delta, row in zip(live, rows, strict=True)}
        last = {delta.key_bytes: delta for delta in deltas}.values()
        self._delete([{SCOPE_FIELD: d.scope} | d.key for d in last if d.seq not in row_at])
        if kept := [row_at[delta.seq] for delta in last if delta.seq in row_at]:
            target.upsert(table, layout.table_columns(), list(layout.key_columns()), kept)

    def _delete(self, keys: list[dict[str, str]]) -> None:
        columns, rows = self._layout.key_columns(), []
        for key in keys:
            with suppress(Misfit):  # a key that does not fit was never there
                pairs = zip(self._layout.key, columns.values(), strict=True)
                rows.append([self._key_column(kind, [key[field]])[0] for field, kind in pairs])
        if rows:
            self._target.delete(self._tables.name, columns, rows)

    def _record(
        self, history: str, deltas: list[DeltaRecord], live: list[DeltaRecord], rows: Rows
    ) -> None:
        """End each key's open version, and add the new ones. An erased key loses all of them."""
        target = self._target
        row_at = {delta.seq: row for delta, row in zip(live, rows, strict=True)}
        next_at: dict[str, str] = {}
        erased: set[str] = set()
        versions, ended = [], {}
        for delta in reversed(deltas):
            key, at = _hash(delta.key_bytes), target.timestamp(delta.polled_at)
            if delta.erased and delta.op == "deleted":
                erased.add(key)
            if delta.seq in row_at and key not in erased:
                place = delta.version, delta.epoch, delta.partition, delta.seq
                versions.append((*row_at[delta.seq], at, next_at.get(key), *place, key))
            next_at[key] = at
            ended[key] = delta.version > 1
        if erased:
            pairs = [[key, epoch] for key in erased for epoch in self._epochs]
            target.delete(history, {"_key_hash": "text", "_epoch": "integer"}, pairs)
        if closing := [(next_at[key], key) for key, had_one in ended.items() if had_one]:
            target.close_versions(history, closing)
        if versions:
            target.insert(history, self._layout.history_columns(), versions[::-1])


def _hash(key: bytes) -> str:
    return sha256(key).hexdigest()[:32]
