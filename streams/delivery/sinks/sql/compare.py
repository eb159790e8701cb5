"""A SQL sink's table, held in full against the ledger, for `streams reconcile`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from itertools import islice
from typing import Any

from streams.core.protocol.records import DeltaRecord
from streams.core.rows.canonical import decode_exact
from streams.core.rows.keys import KEYLESS
from streams.delivery.sinks.sink import Refused
from streams.delivery.sinks.sql.columns import RowMaker
from streams.delivery.sinks.sql.dialect import Dialect
from streams.delivery.sinks.sql.tables import Layout, Tables
from streams.feed.sink_settings import ColumnType
from streams.store.db.database import Database
from streams.store.ledger import entries, epochs, lineage
from streams.store.tables import sink_states

_ROWS_AT_ONCE = 2000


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
