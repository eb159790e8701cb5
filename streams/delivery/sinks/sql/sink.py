"""The `sql` sink. Each batch and the position after it are written in one transaction."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from decimal import Decimal
from hashlib import sha256
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from streams.core.errors import SettingsError, StreamsError, Unavailable
from streams.core.protocol.position import SinkPosition
from streams.core.protocol.records import DeltaRecord
from streams.core.rows.canonical import SCOPE_FIELD, decode_exact
from streams.core.rows.keys import KEYLESS, encode_key
from streams.delivery.sinks.sink import Refused, Sink, SinkContext
from streams.delivery.sinks.sql.columns import RowMaker, check_key_types, hinted_types
from streams.delivery.sinks.sql.dialect import Columns, Dialect, Rows
from streams.delivery.sinks.sql.reload import Reload, RowCounter
from streams.delivery.sinks.sql.tables import Column, Layout, Tables
from streams.feed.secrets import Secrets, shown
from streams.feed.sink_settings import ColumnType, SqlSettings
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, lineage
from streams.store.ledger.epochs import Epoch
from streams.store.tables import sink_states

KeysByEpoch = dict[int, list[dict[str, str]]]
"""The keys that one row has had in each epoch, whose key fields may differ."""
_DIALECTS = {
    **dict.fromkeys(("postgresql", "postgres"), "postgres"),
    **dict.fromkeys(("mariadb", "mysql"), "mariadb"),
    "sqlite": "sqlite",
    "duckdb": "duckdb",
}
_ROWS_AT_ONCE = 2000


class SqlSink(Sink):
    batch_deltas = 25_000
    _epochs: list[int]
    """Those in which a key names the same row as in the one that is being delivered."""
    _reload: Reload
    _tables: Tables
    """Those that are being written: the sink's own, or during a reload their drafts."""
    _layout: Layout
    _maker: RowMaker
    _target: Dialect

    def __init__(self, settings: SqlSettings, context: SinkContext) -> None:
        check_key_types(context.feed, settings)
        self.needs_every_delta = settings.history_table is not None
        self._settings = settings
        self._context = context
        self._feed = context.feed
        self._secrets = Secrets(context.feed.folder)
        self._hints = hinted_types(context.feed)
        self._counter = RowCounter()
        self._connected = False
        self._width = 0
        self._address()

    def open(self, ledger: Database, epoch: Epoch, noted: SinkPosition) -> SinkPosition:
        self._epochs = [each.number for each in lineage.of(ledger, epoch)]
        with self._explaining():
            self._connect(ledger)
            names, url = (self._feed.name, self._settings.name), shown(self._settings.url)
            sink_states.note_database(ledger, *names, self._address_hash(), url)
            self._reload = Reload(self._target, self._settings, self._context, ledger, epoch)
            self._tables, self._layout = self._reload.resume(noted, self._counter)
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

    def caught_up(self, position: SinkPosition) -> None:
        with self._explaining():
            if self._tables is self._reload.drafts:
                if layout := self._reload.finish(position):
                    self._tables, self._layout = self._reload.tables, layout
            elif self._layout.rows is None:
                with self._target.transaction():
                    self._layout.rows, self._layout.versions = self._tables.counts(self._layout)
                    self._tables.save(self._layout)

    def looks_whole(self) -> bool:
        with self._connection():
            tables, layout = self._tables, self._tables.load()
            return bool(layout and tables.are_made(layout) and self._counter.agrees(tables, layout))

    def check(self) -> str:
        address = self._address()[1]
        if isinstance(address, Path) and not address.exists():
            return "its database will be made"
        try:
            with self._connection():
                self._tables.claim(self._feed.name)
        except Unavailable as error:
            return f"its settings are in order, but it could not connect: {error}"
        return "its database answers"

    def compare(self, ledger: Database) -> list[tuple[bytes, str]]:
        address = self._address()[1]
        if isinstance(address, Path) and not address.exists():
            return [(KEYLESS, "has no database")]
        with self._connection():
            maker = RowMaker(self._target, self._settings, self._feed, self._hints)
            return [*differences(self._target, self._tables, maker, ledger, self._feed.name)]

    def erase(self, scope: str, keys: KeysByEpoch, epochs: list[Epoch]) -> bool:
        """Delete a key from every table that these epochs were written to in this database.

        It needs no `open`. Returns whether the key's bytes are gone too.
        """
        beginnings = {epoch.began_at for epoch in epochs}
        with self._connection():
            own, had_any = self._tables.load(), False
            for tables in Tables.of_every_sink(self._target):
                layout = tables.load()
                if not layout or layout.feed != self._feed.name:
                    continue
                if layout.position.began_at in (*beginnings, own and own.position.began_at):
                    with self._target.transaction():
                        self._tables, self._layout = tables, tables.load(locking=True) or layout
                        self._layout.erasures += 1
                        self._remove(scope, keys)
                        tables.save(self._layout)
                    had_any = True
            return not had_any or self._target.purge()

    def earlier_databases(self, ledger: Database) -> list[str]:
        """List the databases that it has written to, and that `url` no longer names."""
        known = sink_states.databases(ledger, self._feed.name, self._settings.name)
        return [url for address_hash, url in known.items() if address_hash != self._address_hash()]

    def _address_hash(self) -> str:
        """It leaves out the driver, the login and the options, which name no other database."""
        url = self._secrets.fill(self._settings.url, is_address=True)
        return _hash(shown(url).partition("://")[2].encode())

    def _remove(self, scope: str, keys: KeysByEpoch) -> None:
        """The target may have epochs that a restored ledger lacks. They go by the latest key."""
        layout, tables, last = self._layout, self._tables, max(keys)
        for epoch, of_epoch in keys.items():
            condition = f"_key_hash = ? AND _epoch {'>=' if epoch == last else '='} ?"
            for key in of_epoch:
                key_hash = _hash(encode_key(scope, key.values()))
                layout.versions -= tables.delete(layout.history_table, condition, key_hash, epoch)
                for former in layout.former_histories:
                    tables.delete(former, condition, key_hash, epoch)
        if layout.has_key and self._target.exists(tables.name):
            named = [{SCOPE_FIELD: scope} | key for key in keys[min(layout.position.epoch, last)]]
            self._delete([key for key in named if key.keys() >= set(layout.key)])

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

    def _connect(self, ledger: Database | None) -> None:
        target, address = self._address()
        self._target, self._connected = target(address), True
        self._tables = Tables(self._target, self._settings.table)

        def stored(field: str) -> list[Any]:
            return self._tables.distinct(self._layout, field)

        given = self._target, self._settings, self._feed, self._hints, ledger
        self._maker = RowMaker(*given, stored)

    @contextmanager
    def _connection(self) -> Iterator[None]:
        """Connect for one task, apart from the delivery."""
        with self._explaining(), closing(self):
            self._connect(None)
            yield

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Each driver has errors of its own, with no common base."""
        try:
            yield
        except StreamsError:
            raise
        except Exception as error:
            target = getattr(self, "_target", None)
            if target and target.is_too_wide(error):
                raise Refused(
                    f"a row of {self._width:,} columns is too wide for this database: `drop` some "
                    "fields under [transform], or use another type of sink"
                ) from None
            if target and target.is_refusal(error):
                # Not the driver's words, which may quote the row.
                raise Refused(f"the database refused a row: {type(error).__name__}") from None
            cause = self._secrets.scrub(str(error).partition("\n")[0] or type(error).__name__)
            raise Unavailable(f"{shown(self._settings.url)}: {cause[:500]}") from None

    def _write(self, deltas: list[DeltaRecord], position: SinkPosition) -> None:
        live = [delta for delta in deltas if delta.after is not None and not delta.erased]
        rows, changes = self._maker.rows(self._layout, live)
        self._width = len(self._layout.columns | changes)
        if changes:
            self._reshape(changes)
        layout = self._layout
        with self._target.transaction():
            if sum(position.seqs) - sum(layout.position.seqs) != len(deltas):
                layout.rows = None  # some were passed over, so the ops do not tell what is new
            layout.position = position
            self._tables.save(layout)  # first, since it also keeps a second writer out
            if deltas and layout.has_key:
                self._apply(deltas, live, rows)
                if layout.history_table:
                    self._record(layout.history_table, deltas, live, rows)
                layout.polled_at = max(layout.polled_at, deltas[-1].polled_at)
                self._tables.save(layout)

    def _reshape(self, changes: dict[str, Column]) -> None:
        """Widen columns, then store the layout, and only then add columns: see `Tables`."""
        old, tables = self._layout, self._tables
        self._layout = new = replace(old, columns=old.columns | changes)
        try:
            with self._target.transaction():
                with tables.retyping(old, changes, tables.name, old.history_table):
                    tables.save(new)
                tables.make(new)
        except Exception as error:
            if self._target.is_too_wide(error) and tables.load() == new:
                tables.save(old)
            raise

    def _apply(self, deltas: list[DeltaRecord], live: list[DeltaRecord], rows: Rows) -> None:
        """Bring the table to each key's last delta."""
        target, layout, table = self._target, self._layout, self._tables.name
        if len(live) == len(deltas) and all(delta.version == 1 for delta in deltas):
            target.insert(table, layout.table_columns(), rows)
            return layout.count(len(rows))
        row_at = {delta.seq: row for delta, row in zip(live, rows, strict=True)}
        keys = [delta.key_bytes for delta in deltas]
        last, first = (
            dict(zip(keys, deltas, strict=True)),
            dict(zip(keys[::-1], deltas[::-1], strict=True)),
        )
        self._delete([{SCOPE_FIELD: d.scope} | d.key for d in last.values() if d.seq not in row_at])
        if kept := {key: row_at[delta.seq] for key, delta in last.items() if delta.seq in row_at}:
            target.upsert(table, layout.table_columns(), [*layout.key_columns()], [*kept.values()])
            layout.count(sum(first[key].op == "new" for key in kept))

    def _delete(self, keys: list[dict[str, str]]) -> None:
        layout = self._layout
        if rows := self._maker.keys(layout, keys):
            layout.count(-self._target.delete(self._tables.name, layout.key_columns(), rows))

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
                numbers = delta.version, delta.epoch, delta.partition, delta.seq
                versions.append((*row_at[delta.seq], at, next_at.get(key), *numbers, key))
            next_at[key] = at
            ended[key] = delta.version > 1
        if erased:
            pairs = [[key, epoch] for key in erased for epoch in self._epochs]
            columns: Columns = {"_key_hash": "text", "_epoch": "integer"}
            self._layout.versions -= target.delete(history, columns, pairs)
        if closing := [(next_at[key], key) for key, had_one in ended.items() if had_one]:
            target.close_versions(history, closing)
        if versions:
            target.insert(history, self._layout.history_columns(), versions[::-1])
            self._layout.versions += len(versions)


def _hash(key: bytes) -> str:
    return sha256(key).hexdigest()[:32]


def differences(
    target: Dialect, tables: Tables, maker: RowMaker, ledger: Database, feed: str
) -> Iterator[tuple[bytes, str]]:
    """Yield each key whose row is not as of the table's position, and what is wrong with it.

    `KEYLESS` stands for the whole table. A key that has had a later delta is not judged.
    """
    with target.transaction():
        layout = tables.claim(feed, locking=True)
        is_made = layout is not None and tables.are_made(layout)
        rows, versions = tables.counts(layout) if layout and is_made else (0, 0)
    latest = epochs.required(ledger, feed)
    line = {epoch.began_at: epoch for epoch in lineage.of(ledger, latest)}
    epoch = line.get(layout.position.began_at) if layout else None
    if not (layout and epoch and sink_states.is_in_ledger(ledger, epoch, layout.position)):
        yield KEYLESS, "has not been loaded from this ledger's epoch"
        return
    if not is_made:
        yield KEYLESS, "was dropped, or lacks a column"
        return
    wrong: dict[bytes, str] = {}
    deltas = (d for d in lineage.last_deltas(ledger, epoch, layout.position.seqs) if not d.erased)
    while some := list(islice(deltas, _ROWS_AT_ONCE)):
        rows -= len(some)
        wrong |= _wrong_rows(target, tables, maker, layout, some)
    for later in (one for one in line.values() if one.number >= epoch.number):
        seqs = layout.position.seqs if later == epoch else [0] * later.partitions
        for partition, seq in zip(later.partition_ids, seqs, strict=True):
            for page in entries.deltas_after(ledger, partition, seq):
                for delta in page:
                    wrong.pop(delta.key_bytes, None)
    yield from wrong.items()
    if (extra := rows + list(wrong.values()).count(_LACKS)) > 0:
        yield KEYLESS, f"has {extra:,} rows that the ledger lacks"
    if layout.rows is not None and versions != layout.versions:
        yield KEYLESS, f"has {versions:,} versions in its history, not {layout.versions:,}"


_LACKS = "lacks the row"


def _wrong_rows(
    target: Dialect, tables: Tables, maker: RowMaker, layout: Layout, deltas: list[DeltaRecord]
) -> dict[bytes, str]:
    try:
        rows, changes = maker.rows(layout, deltas)
    except Refused:
        rows, changes = [], {}
    if (changes or not rows) and len(deltas) == 1:
        return {deltas[0].key_bytes: "cannot hold the row"}
    if changes or not rows:
        halves = deltas[: len(deltas) // 2], deltas[len(deltas) // 2 :]
        first, second = (_wrong_rows(target, tables, maker, layout, half) for half in halves)
        return first | second
    fields, kinds = list(layout.columns), list(layout.table_columns().values())
    at_key = [fields.index(field) for field in layout.key]
    keys = [[row[at] for at in at_key] for row in rows]
    stored = {}
    for row in target.select(tables.name, layout.table_columns(), layout.key_columns(), keys):
        cells = list(map(_comparable, kinds, row))
        stored[tuple(cells[at] for at in at_key)] = cells
    wrong = {}
    for delta, row in zip(deltas, rows, strict=True):
        cells = list(map(_comparable, kinds, row))
        theirs = stored.get(tuple(cells[at] for at in at_key))
        if theirs is None:
            wrong[delta.key_bytes] = _LACKS
        elif theirs != cells:
            differing = (name for name, a, b in zip(fields, cells, theirs, strict=True) if a != b)
            wrong[delta.key_bytes] = f"differs in {', '.join(islice(differing, 10))}"
    return wrong


def _comparable(kind: ColumnType, value: Any) -> Any:
    """Return one spelling of a cell, whether it is as we write it or as a driver reads it."""
    if value is None or kind in ("text", "float", "boolean"):
        return value
    try:
        if kind in ("integer", "decimal"):
            return Decimal(str(value))
        if kind == "json":
            return decode_exact(value)
        moment = datetime.fromisoformat(str(value))
        return moment.replace(tzinfo=moment.tzinfo or UTC)
    except (ValueError, ArithmeticError, TypeError):  # SQLite stores anything anywhere
        return value
