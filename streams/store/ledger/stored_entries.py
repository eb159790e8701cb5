"""Writes the tables behind the `entries` view, which hold each row once and hashes as bytes."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any
from zlib import crc32

import msgspec

from streams.core.protocol.chain import DeltaHashes, LedgerEntry
from streams.core.protocol.records import DeltaRecord, PartitionId
from streams.store.db.database import Database

_MARKS = "\x01\x02\x03\x04"
"""Stand for the first key fields' names. JSON text never holds them unescaped."""
_RUN_COLUMNS = (
    *("feed", "epoch", "partition", "run", "policy_id", "poll_id", "polled_at"),
    *("name_1", "name_2", "name_3", "name_4"),
)
_LOOKUPS_MAX = 2000
_poll_of = attrgetter("policy_id", "poll_id", "polled_at")
_encode = msgspec.json.Encoder().encode
_encode_lines = msgspec.json.Encoder().encode_lines


def insert(
    database: Database,
    place: PartitionId,
    entries: Sequence[LedgerEntry],
    hashes: DeltaHashes | None = None,
) -> None:
    """Store the entries that follow a chain's head."""
    deltas = [entry.delta for entry in entries]
    names = [_encode(name).decode() + ":" for name in deltas[0].key][: len(_MARKS)]
    padded = names + [""] * (len(_MARKS) - len(names))
    runs, run_of = [], []
    for poll, its in groupby(deltas, _poll_of):
        run = list(its)
        runs.append((*place.columns, run[0].seq, *poll, *padded))
        run_of += [run[0].seq] * len(run)
    keys = _encode_lines([delta.key for delta in deltas]).decode()
    for name, mark in zip(names, _MARKS, strict=False):
        keys = keys.replace(name, mark)
    crcs = list(map(crc32, hashes.keys if hashes else [delta.key_bytes for delta in deltas]))
    count = len(deltas)
    columns: dict[str, Sequence[Any]] = {
        "feed": [place.feed] * count,
        "epoch": [place.epoch] * count,
        "partition": [place.partition] * count,
        "seq": range(deltas[0].seq, deltas[0].seq + count),
        "run": run_of,
        "key": keys.split("\n")[:-1],
        "key_crc": crcs,
        "scope": [delta.scope for delta in deltas],
        "op": [delta.op for delta in deltas],
        "version": [delta.version for delta in deltas],
        "source_offset": [delta.source_offset for delta in deltas],
        "changed_fields": _encode_lines([d.changed_fields for d in deltas])
        .decode()
        .split("\n")[:-1],
        "order_value": [delta.order for delta in deltas],
        "document": [delta.document and _encode(delta.document).decode() for delta in deltas],
        "after": [None if delta.content_erased else delta.after for delta in deltas],
        "id": _as_bytes([delta.id for delta in deltas]),
        "hash": _as_bytes([entry.hash for entry in entries]),
        "fingerprint": _as_bytes([delta.fingerprint for delta in deltas]),
        "after_sha256": _as_bytes([entry.after_sha256 for entry in entries]),
    }
    befores = [bool(it.before_sha256 or it.delta.previous_fingerprint) for it in entries]
    if hashes and befores == list(map(bool, hashes.before_seqs)):
        columns["before_seq"] = hashes.before_seqs
    elif any(befores):
        columns |= _before_columns(database, place, entries, crcs)
    # Nulls are slow to bind.
    filled = {name: its for name, its in columns.items() if its[0] or its.count(None) < count}
    database.append("entry_runs", _RUN_COLUMNS, runs)
    database.append("stored_entries", list(filled), zip(*filled.values(), strict=True))


def _as_bytes(hashes: list[str | None] | list[str]) -> list[bytearray | None]:
    """sqlite3 binds a bytearray at once, but first looks for an adapter for bytes."""
    from_hex = bytearray.fromhex
    return [None if text is None else from_hex(text) for text in hashes]


def _before_columns(
    database: Database, place: PartitionId, entries: Sequence[LedgerEntry], crcs: list[int]
) -> dict[str, list[Any]]:
    """Point each `before` at the entry that holds that very text. If none does, keep the text."""
    pairs = zip(crcs, entries, strict=True)
    wanted = [f"({crc:d},{it.delta.version - 1:d})" for crc, it in pairs if it.before_sha256]
    holders = _stored_rows(database, place, wanted)
    seqs: list[int | None] = []
    for crc, entry in zip(crcs, entries, strict=True):
        delta = entry.delta
        seqs.append(holders.get((crc, entry.before_sha256, delta.previous_fingerprint)))
        if entry.after_sha256:
            holders[crc, entry.after_sha256, delta.fingerprint] = delta.seq
    own = [None if seq else entry for seq, entry in zip(seqs, entries, strict=True)]
    return {
        "before_seq": seqs,
        "before": [it and _before(it.delta) for it in own],
        "before_sha256": _as_bytes([it.before_sha256 if it else None for it in own]),
        "previous_fingerprint": _as_bytes(
            [it.delta.previous_fingerprint if it else None for it in own]
        ),
    }


def _before(delta: DeltaRecord) -> str | None:
    return None if delta.content_erased else delta.before


def _stored_rows(
    database: Database, place: PartitionId, wanted: list[str]
) -> dict[tuple[int, str | None, str | None], int]:
    """The `seq` of some (key_crc, version) pairs, by key_crc, row hash and fingerprint."""
    found: dict[tuple[int, str | None, str | None], int] = {}
    # The sums keep the planner off the primary key, which would have it read the whole chain.
    rows = """stored_entries WHERE key_crc = column1 AND version = column2
        AND feed || '' = ? AND epoch + 0 = ? AND partition + 0 = ?"""
    join = f"CROSS JOIN {rows}"
    if database.dialect == "postgres":  # one index lookup for each pair, whatever the statistics
        join = f"CROSS JOIN LATERAL (SELECT * FROM {rows} OFFSET 0) AS found"
    for start in range(0, len(wanted), _LOOKUPS_MAX):
        pairs = ",".join(wanted[start : start + _LOOKUPS_MAX])
        sql = f"SELECT key_crc, after_sha256, fingerprint, seq FROM (VALUES {pairs}) AS it {join}"
        for crc, row_hash, fingerprint, seq in database.query(sql, *place.columns):
            if row_hash and fingerprint:
                found[crc, row_hash.hex(), fingerprint.hex()] = seq
    return found
