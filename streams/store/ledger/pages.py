"""Reads entries in pages that are bounded by their bytes, however the rows' sizes vary.

Deltas are read from the tables behind the `entries` view and built a column at a time, since the
view's spelling of each key and hash costs more than all the rest.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, repeat
from typing import Any

import msgspec

from streams.core.errors import StreamsError
from streams.core.protocol.messages import Document
from streams.core.protocol.records import DeltaRecord, ErasedDelta, PartitionId
from streams.service.progress import progress
from streams.store.db.database import AT_PARTITION, Database, Row
from streams.store.ledger.stored_entries import MARKS

PAGE_BYTES = 4 << 20
PAGE_ENTRIES = 1024
_FIRST_ENTRIES = 256
_SIZE = {
    "sqlite": "coalesce(length(CAST({} AS BLOB)), 0)",
    "postgres": "coalesce(octet_length({}), 0)",
}
_STORED = """SELECT run, seq, scope, key, op, version, id, before_seq, before, after,
    changed_fields, fingerprint, previous_fingerprint, source_offset, order_value, document
    FROM stored_entries"""
_decode_keys = msgspec.json.Decoder(dict[str, str]).decode_lines
_decode_fields = msgspec.json.Decoder(list[str]).decode_lines
_decode_document = msgspec.json.Decoder(Document).decode


def beyond(database: Database, partition: PartitionId, seq: int, among: str = "") -> Iterator[str]:
    """For each page of the entries after `seq`, in order, the condition in SQL that selects it."""
    size = " + ".join(map(_SIZE[database.dialect].format, ("before", "after")))
    # Beside a list, the sum keeps the planner from reading every entry between its ends.
    bounded = "seq + 0" if " IN " in among else "seq"
    sql = f"""SELECT count(*), max(seq), sum(size) FROM (
        SELECT seq, {size} AS size FROM entries WHERE {AT_PARTITION} AND {bounded} > ? {among}
        ORDER BY seq LIMIT ?) AS page"""
    limit = PAGE_ENTRIES if among else _FIRST_ENTRIES
    while True:
        rows = database.query(sql, *partition.columns, seq, limit)
        count, last, page_bytes = rows[0] if rows else (0, 0, 0)
        if not count:
            return
        fitting = max(count * PAGE_BYTES // max(int(page_bytes), 1), 1)
        if fitting < count:
            limit = min(fitting, count // 2)
            continue
        if not isinstance(last, int):  # SQLite takes any type in any column
            raise damaged(partition, seq + 1)
        progress.advance(count)
        yield f"{bounded} > {seq:d} AND {bounded} <= {last:d} {among}"
        if count < limit:
            return
        seq, limit = last, min(fitting, 4 * limit, PAGE_ENTRIES)


def holding(database: Database, partition: PartitionId, seqs: Iterable[int]) -> Iterator[str]:
    """The same for some entries."""
    remaining = iter(seqs)
    while some := list(islice(remaining, PAGE_ENTRIES - 1)):
        first, last = min(some), max(some)
        has_gaps = len(set(some)) <= last - first
        among = f"AND seq IN ({listed(some)})" if has_gaps else f"AND seq <= {last:d}"
        if first == last:
            yield f"seq = {first:d}"
        else:
            yield from beyond(database, partition, first - 1, among)


def listed(numbers: Iterable[int]) -> str:
    return ",".join(map("{:d}".format, numbers))


def deltas_in(database: Database, partition: PartitionId, page: str) -> list[DeltaRecord]:
    """A page's deltas, as they are stored. They have not passed the erasure gate."""
    rows = database.query(
        f"{_STORED} WHERE {AT_PARTITION} AND {page} ORDER BY seq", *partition.columns
    )
    if not rows:
        return []
    columns = list(zip(*rows, strict=True))
    try:
        sql = f"""SELECT run, policy_id, poll_id, polled_at, name_1, name_2, name_3, name_4
            FROM entry_runs WHERE {AT_PARTITION} AND run IN ({listed(set(columns[0]))})"""
        runs = {run[0]: run[1:] for run in database.query(sql, *partition.columns)}
        earlier = _earlier_rows(database, partition, set(columns[7]) - {None})
        deltas: list[DeltaRecord] = []
        for run, same_run in groupby(columns[0]):
            part = slice(len(deltas), len(deltas) + len(list(same_run)))
            deltas += _deltas(partition, runs[run], [column[part] for column in columns], earlier)
        return deltas
    except (msgspec.DecodeError, ValueError, TypeError, AttributeError, KeyError):
        if len(rows) == 1:
            raise damaged(partition, rows[0][1]) from None
    return [delta for row in rows for delta in deltas_in(database, partition, f"seq = {row[1]:d}")]


def _earlier_rows(database: Database, partition: PartitionId, seqs: set[int]) -> dict[int, Row]:
    """The row and the fingerprint of each entry that a later one names as its `before`."""
    sql = f"SELECT seq, after, fingerprint FROM stored_entries WHERE {AT_PARTITION} AND seq IN "
    rows = database.query(f"{sql}({listed(seqs)})", *partition.columns) if seqs else []
    return {row[0]: row[1:] for row in rows}


def _deltas(
    partition: PartitionId, run: Row, columns: list[Sequence[Any]], earlier: dict[int, Row]
) -> list[DeltaRecord]:
    """Make the deltas of one run from the columns of `_STORED`."""
    _, seqs, scopes, keys, ops, versions, ids, before_seqs, befores, afters = columns[:10]
    fields, fingerprints, previous, offsets, orders, documents = columns[10:]
    key_lines = "\n".join(keys)
    for mark, name in zip(MARKS, run[3:], strict=True):
        key_lines = key_lines.replace(mark.decode(), name)
    named, changed = _decode_keys(key_lines), _decode_fields("\n".join(fields))
    if not len(named) == len(changed) == len(seqs):
        raise ValueError("a key or a list of fields is not one JSON value")
    if earlier:
        held = [earlier.get(seq, (None, None)) for seq in before_seqs]
        befores = [own or row for own, (row, _) in zip(befores, held, strict=True)]
        previous = [own or digest for own, (_, digest) in zip(previous, held, strict=True)]
    # fmt: off
    deltas = list(map(
        DeltaRecord, repeat(partition.feed), repeat(partition.epoch), scopes, named, ops, versions,
        repeat(partition.number), seqs, map(bytes.hex, ids), befores, afters, changed,
        _hex(fingerprints), _hex(previous), *map(repeat, run[:3]), offsets, orders,
        [text and _decode_document(text) for text in documents],
    ))
    # fmt: on
    if afters.count(None) > ops.count("deleted") or befores.count(None) > ops.count("new"):
        return [ErasedDelta.of(delta) if _is_blank(delta) else delta for delta in deltas]
    return deltas


def _hex(hashes: Sequence[bytes | None]) -> list[str | None]:
    return [None if digest is None else digest.hex() for digest in hashes]


def _is_blank(delta: DeltaRecord) -> bool:
    lacks_after = delta.after is None and delta.op != "deleted"
    return lacks_after or (delta.before is None and delta.op != "new")


def damaged(partition: PartitionId, seq: int) -> StreamsError:
    return StreamsError(
        f"{partition.feed}: the ledger entry with seq {seq} on partition {partition.number} "
        "is damaged: run `streams ledger verify`"
    )
